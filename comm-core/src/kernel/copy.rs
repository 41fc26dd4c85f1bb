//! Copies into and out of shared memory.
//!
//! Most copies use `memcpy`, which switches to `rep movsb` above a few KiB. On most CPUs nothing is
//! faster. But on some CPUs, such as AMD's Zen 3, `rep movsb` runs at half speed when source and
//! target are aligned differently, as a heap buffer and a slot in shared memory are. So each
//! process times `memcpy` and a plain vector loop once, and uses the loop if it is clearly faster.

/// Shorter copies are left to `memcpy`, which has no set-up to pay for.
#[cfg(target_arch = "x86_64")]
const LEAST_VECTOR: usize = 1 << 10;

/// Copies `from` to the start of `to`.
#[inline]
pub fn copy(to: &mut [u8], from: &[u8]) {
    let to = &mut to[..from.len()];
    #[cfg(target_arch = "x86_64")]
    if from.len() >= LEAST_VECTOR && prefers_vectors() {
        // SAFETY: `prefers_vectors` returns true only on a CPU that has AVX.
        return unsafe { by_lines::<false>(to, from) };
    }
    to.copy_from_slice(from);
}

/// Returns true if vector stores beat `memcpy` on this CPU. Only then does a fold write its result
/// straight into shared memory.
#[cfg(target_arch = "x86_64")]
#[inline]
pub fn prefers_vectors() -> bool {
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
    const UNKNOWN: u8 = 0;
    const NO: u8 = 1;
    const YES: u8 = 2;
    // This is not a `LazyLock`, because a `fork` in another thread could leave that locked.
    static ANSWER: AtomicU8 = AtomicU8::new(UNKNOWN);
    if ANSWER.load(Relaxed) == UNKNOWN {
        ANSWER.store(if measure_vectors() { YES } else { NO }, Relaxed);
    }
    ANSWER.load(Relaxed) == YES
}

/// Times the vector loop against `memcpy`, in well under a millisecond. Each gets the best of
/// several runs, in case the thread is interrupted.
#[cfg(target_arch = "x86_64")]
#[cold]
fn measure_vectors() -> bool {
    use std::hint::black_box;
    const LEN: usize = 32 << 10;
    if !is_x86_feature_detected!("avx") {
        return false;
    }
    let mut scratch = vec![1u8; 2 * LEN + 64];
    let address = scratch.as_ptr().addr();
    let aligned_start = address.next_multiple_of(64) - address;
    let (to, from) = scratch[aligned_start..].split_at_mut(LEN);
    let mut time = |copy: &dyn Fn(&mut [u8], &[u8])| {
        let once = |_| {
            let start = std::time::Instant::now();
            // A heap buffer is aligned only to 16 bytes, and it may be the source or the target.
            copy(black_box(&mut to[..LEN - 16]), black_box(&from[16..LEN]));
            copy(black_box(&mut to[16..]), black_box(&from[..LEN - 16]));
            start.elapsed()
        };
        (0..8).map(once).min().unwrap_or_default()
    };
    // SAFETY: the CPU has AVX, as checked above.
    let vector_time = time(&|to, from| unsafe { by_lines::<false>(to, from) });
    let memcpy_time = time(&|to, from| to.copy_from_slice(from));
    // The vector loop must take less than three quarters of the time.
    4 * vector_time < 3 * memcpy_time
}

/// Copies with stores that bypass the cache, if the CPU has them. `to` and `from` have the same
/// length.
pub(super) fn copy_past_cache(to: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the CPU has AVX.
        return unsafe { by_lines::<true>(to, from) };
    }
    to.copy_from_slice(from);
}

/// Whether vector stores beat `memcpy` here.
#[cfg(not(target_arch = "x86_64"))]
pub fn prefers_vectors() -> bool {
    false
}

/// Copies one cache line at a time with AVX. If `STREAMED`, the stores bypass the cache.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn by_lines<const STREAMED: bool>(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m256i, _MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm256_stream_si256};

    // Split the copy into an unaligned head, whole cache lines of `to`, and a tail.
    let head = to.as_ptr().align_offset(64).min(to.len());
    let (to_head, to) = to.split_at_mut(head);
    let (from_head, from) = from.split_at(head);
    let (to_lines, to_tail) = to.as_chunks_mut::<64>();
    let (from_lines, from_tail) = from.as_chunks::<64>();
    to_head.copy_from_slice(from_head);
    for (to, from) in to_lines.iter_mut().zip(from_lines) {
        let to = to.as_mut_ptr().cast::<__m256i>();
        // SAFETY: each line is two vectors long, and `to` is aligned to 64 bytes. Nothing touches
        // the streamed lines before the fence below.
        unsafe {
            let [low, high] = from.as_ptr().cast::<[__m256i; 2]>().read_unaligned();
            if STREAMED {
                // Prefetch one page ahead, because the CPU's own prefetcher stops at the end of
                // each page.
                _mm_prefetch::<_MM_HINT_T1>(from.as_ptr().wrapping_add(4096).cast());
                _mm256_stream_si256(to, low);
                _mm256_stream_si256(to.add(1), high);
            } else {
                // Without `volatile`, the compiler turns this loop back into a `memcpy`.
                to.write_volatile(low);
                to.add(1).write_volatile(high);
            }
        }
    }
    if STREAMED {
        // The caller announces the data to a peer with a release store, which does not order
        // streamed stores. Without this fence, the peer could see the announcement before the data.
        _mm_sfence();
    }
    to_tail.copy_from_slice(from_tail);
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn the_vector_loop_copies_exactly_its_bytes_at_every_alignment() {
        assert!(is_x86_feature_detected!("avx"), "this test needs AVX");
        let source: Vec<u8> = (0..3000).map(|at| (at % 251) as u8 + 1).collect();
        for (skip, streamed) in (0..130).map(|skip| (skip / 2, skip % 2 == 1)) {
            for len in [0, 7, LEAST_VECTOR - 1, LEAST_VECTOR, LEAST_VECTOR + 63, 2500] {
                let (mut got, mut expected) = (vec![0; 3000], vec![0; 3000]);
                let copy = if streamed { by_lines::<true> } else { by_lines::<false> };
                // SAFETY: this CPU has AVX.
                unsafe { copy(&mut got[skip..skip + len], &source[3..3 + len]) };
                expected[skip..skip + len].copy_from_slice(&source[3..3 + len]);
                assert_eq!(got, expected);
            }
        }
    }
}
