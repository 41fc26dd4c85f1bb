//! How each dtype is loaded into the type that a fold holds, and stored back.

use std::marker::PhantomData;

use super::operators::Accumulator;

/// Converts between a dtype as it is *stored* in memory and the type in which a fold *holds* it in
/// registers, one element or `N` at a time.
pub(super) trait Lanes<const N: usize> {
    /// The type in memory. Every bit pattern must be a valid value of this type.
    type Stored: bytemuck::Pod;
    type Held: Accumulator;

    fn load(stored: Self::Stored) -> Self::Held;
    fn store(held: Self::Held) -> Self::Stored;

    /// Loads a block, in any lane order that `store_block` undoes.
    ///
    /// # Safety
    ///
    /// `from` must be readable for `N` elements, and the CPU must have the instructions used.
    #[inline(always)]
    unsafe fn load_block(from: *const u8) -> [Self::Held; N] {
        // SAFETY: the caller vouches for the memory, and any bits are valid.
        let stored = unsafe { from.cast::<[Self::Stored; N]>().read_unaligned() };
        convert(stored, Self::load)
    }

    /// # Safety
    ///
    /// The CPU must have the instructions used.
    #[inline(always)]
    unsafe fn store_block(held: [Self::Held; N]) -> [Self::Stored; N] {
        convert(held, Self::store)
    }
}

/// Does what `array::map` does, but is always inlined. So it is compiled with the caller's vector
/// instructions.
#[inline(always)]
fn convert<A: Copy, B: Copy, const N: usize>(from: [A; N], each: impl Fn(A) -> B) -> [B; N] {
    let mut to = [each(from[0]); N];
    for lane in 0..N {
        to[lane] = each(from[lane]);
    }
    to
}

/// A type that is held as it is stored.
pub(super) struct Native<T>(PhantomData<T>);

impl<T: Accumulator + bytemuck::Pod, const N: usize> Lanes<N> for Native<T> {
    type Stored = T;
    type Held = T;

    #[inline(always)]
    fn load(stored: T) -> T {
        stored
    }

    #[inline(always)]
    fn store(held: T) -> T {
        held.canonical()
    }
}

/// Bools. A peer may send any byte as a bool, so loading turns each byte into 0 or 1.
pub(super) struct Bool;

impl<const N: usize> Lanes<N> for Bool {
    type Stored = u8;
    type Held = u8;

    #[inline(always)]
    fn load(stored: u8) -> u8 {
        stored.min(1)
    }

    #[inline(always)]
    fn store(held: u8) -> u8 {
        held
    }
}

/// bf16, which is the upper half of an f32.
pub(super) struct Bf16;

impl Bf16 {
    /// Rounds to the nearest, ties to even, into the upper 16 bits.
    #[inline(always)]
    fn round(held: f32) -> u32 {
        let bits = held.canonical().to_bits();
        // The caller drops the lower 16 bits. Adding 0x7fff first rounds to the nearest, with ties
        // going down. If the lowest kept bit is odd, adding 1 more sends a tie up instead. So a tie
        // always goes to the even value.
        bits.wrapping_add(0x7fff + ((bits >> 16) & 1))
    }
}

impl Lanes<32> for Bf16 {
    type Stored = u16;
    type Held = f32;

    #[inline(always)]
    fn load(stored: u16) -> f32 {
        f32::from_bits(u32::from(stored) << 16)
    }

    #[inline(always)]
    fn store(held: f32) -> u16 {
        (Self::round(held) >> 16) as u16
    }

    // The even elements go into the first 16 lanes, and the odd ones into the rest. Splitting each
    // 32-bit word like that needs no shuffle instruction.
    #[inline(always)]
    unsafe fn load_block(from: *const u8) -> [f32; 32] {
        // SAFETY: the caller vouches for these 64 bytes.
        let pairs = unsafe { from.cast::<[u32; 16]>().read_unaligned() };
        let low = convert(pairs, |pair| pair << 16);
        let high = convert(pairs, |pair| pair & 0xffff_0000);
        bytemuck::must_cast([low, high])
    }

    #[inline(always)]
    unsafe fn store_block(held: [f32; 32]) -> [u16; 32] {
        let mut pairs = [0u32; 16];
        for lane in 0..16 {
            let high = Self::round(held[16 + lane]) & 0xffff_0000;
            pairs[lane] = high | (Self::round(held[lane]) >> 16);
        }
        bytemuck::must_cast(pairs)
    }
}

/// f16, converted with integer and f32 arithmetic that any vector unit has.
pub(super) struct Half;

/// The difference between the exponent biases of f32 and f16, shifted to where an f32 has its
/// exponent.
const REBIAS: u32 = (127 - 15) << 23;

/// How many more fraction bits an f32 has than an f16.
const HALF_DROPPED: u32 = 23 - 10;

// The bit patterns of some special f16 values.
const HALF_LEAST_NORMAL: u32 = 0x0400;
const HALF_INFINITY: u32 = 0x7c00;
const HALF_NAN: u32 = 0x7e00;

impl Lanes<32> for Half {
    type Stored = u16;
    type Held = f32;

    #[inline(always)]
    fn load(stored: u16) -> f32 {
        let magnitude = u32::from(stored & 0x7fff);
        let normal = (magnitude << HALF_DROPPED) + REBIAS;
        // The value of an f16 subnormal is its magnitude, read as an integer, times 2^-24.
        let subnormal = (magnitude as i32 as f32 / (1 << 24) as f32).to_bits();
        let finite = if magnitude < HALF_LEAST_NORMAL { subnormal } else { normal };
        // For infinity and NaN, adding the bias again sets all the bits of the f32's exponent.
        let bits = if magnitude < HALF_INFINITY { finite } else { normal + REBIAS };
        f32::from_bits(bits | (u32::from(stored & 0x8000) << 16))
    }

    #[inline(always)]
    fn store(held: f32) -> u16 {
        let magnitude = held.abs();
        let bits = magnitude.to_bits();
        // Adding this before the shift rounds to the nearest, with ties to even.
        let to_even = (1 << (HALF_DROPPED - 1)) - 1 + ((bits >> HALF_DROPPED) & 1);
        let normal = bits.wrapping_sub(REBIAS).wrapping_add(to_even) >> HALF_DROPPED;
        // In the f32 0.5, the lowest fraction bit is worth 2^-24, which is the least f16 subnormal.
        // So adding 0.5 rounds the magnitude to a multiple of 2^-24, and subtracting the bit
        // pattern of 0.5 leaves the bit pattern of the f16 subnormal.
        let subnormal = (magnitude + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
        let finite = if magnitude < 1.0 / (1 << 14) as f32 { subnormal } else { normal };
        let signed = finite.min(HALF_INFINITY) | ((held.to_bits() >> 16) & 0x8000);
        (if held.is_nan() { HALF_NAN } else { signed }) as u16
    }
}

/// fp8 with this many bits of fraction. It rounds and overflows as torch's conversions do.
pub(super) struct Float8<const FRACTION: u32>;

/// The fp8 format with 3 bits of fraction. It has no infinity, and saturates at 448.
pub(super) type E4M3 = Float8<3>;
/// The fp8 format with 2 bits of fraction. It is the upper half of an f16, and overflows to
/// infinity.
pub(super) type E5M2 = Float8<2>;

impl<const FRACTION: u32> Float8<FRACTION> {
    const HAS_INFINITY: bool = FRACTION == 2;
    /// The bit pattern of the greatest magnitude that is not NaN.
    const GREATEST: u32 = if Self::HAS_INFINITY { 0x7c } else { 0x7e };
    /// The bit pattern that is written for every NaN.
    const NAN: u32 = if Self::HAS_INFINITY { 0x7e } else { 0x7f };
    /// How many more fraction bits an f32 has than this format.
    const DROPPED: u32 = 23 - FRACTION;
    /// The difference between the exponent biases of f32 and this format, shifted to where an f32
    /// has its exponent.
    const REBIAS: u32 = (128 - (1 << (6 - FRACTION))) << 23;
    const LEAST_NORMAL: f32 = f32::from_bits(Self::REBIAS + (1 << 23));
    const LEAST_SUBNORMAL: f32 = Self::LEAST_NORMAL / (1 << FRACTION) as f32;

    pub(super) fn widen(to: &mut [f32], from: &[u8]) {
        for (to, &from) in to.iter_mut().zip(from) {
            *to = Self::load(from);
        }
    }

    pub(super) fn narrow(to: &mut [u8], from: &[f32]) {
        for (to, &from) in to.iter_mut().zip(from) {
            *to = Self::store(from);
        }
    }
}

impl<const FRACTION: u32> Lanes<32> for Float8<FRACTION> {
    type Stored = u8;
    type Held = f32;

    #[inline(always)]
    fn load(stored: u8) -> f32 {
        if Self::HAS_INFINITY {
            return Half::load(u16::from(stored) << 8);
        }
        let magnitude = u32::from(stored & 0x7f);
        let normal = (magnitude << Self::DROPPED) + Self::REBIAS;
        let subnormal = (magnitude as i32 as f32 * Self::LEAST_SUBNORMAL).to_bits();
        let finite = if magnitude < 1 << FRACTION { subnormal } else { normal };
        let bits = if magnitude <= Self::GREATEST { finite } else { f32::NAN.to_bits() };
        f32::from_bits(bits | (u32::from(stored & 0x80) << 24))
    }

    #[inline(always)]
    fn store(held: f32) -> u8 {
        let magnitude = held.abs();
        let bits = magnitude.to_bits();
        // Adding this before the shift rounds to the nearest, with ties to even.
        let to_even = (1 << (Self::DROPPED - 1)) - 1 + ((bits >> Self::DROPPED) & 1);
        let normal = bits.wrapping_sub(Self::REBIAS).wrapping_add(to_even) >> Self::DROPPED;
        // The lowest fraction bit of `base` is worth this format's least subnormal. So adding
        // `base` rounds the magnitude to a multiple of that subnormal, and subtracting the bit
        // pattern of `base` leaves the bit pattern of the fp8 subnormal.
        let base = Self::LEAST_SUBNORMAL * (1 << 23) as f32;
        let subnormal = (magnitude + base).to_bits().wrapping_sub(base.to_bits());
        let finite = if magnitude < Self::LEAST_NORMAL { subnormal } else { normal };
        let signed = finite.min(Self::GREATEST) | ((held.to_bits() >> 24) & 0x80);
        (if held.is_nan() { Self::NAN } else { signed }) as u8
    }
}

/// f16, converted by F16C's instructions or, if `WIDE`, by AVX-512's.
#[cfg(target_arch = "x86_64")]
pub(super) struct HalfX86<const WIDE: bool>;

#[cfg(target_arch = "x86_64")]
impl<const WIDE: bool> Lanes<32> for HalfX86<WIDE> {
    type Stored = u16;
    type Held = f32;

    #[inline(always)]
    fn load(stored: u16) -> f32 {
        Half::load(stored)
    }

    #[inline(always)]
    fn store(held: f32) -> u16 {
        Half::store(held)
    }

    #[inline(always)]
    unsafe fn load_block(from: *const u8) -> [f32; 32] {
        use std::arch::x86_64::{__m128i, __m256i, _mm256_cvtph_ps as to, _mm512_cvtph_ps as wide};
        // SAFETY: the caller vouches for these 64 bytes, and for the instructions.
        unsafe {
            if WIDE {
                let [a, b] = from.cast::<[__m256i; 2]>().read_unaligned();
                return bytemuck::must_cast([wide(a), wide(b)]);
            }
            let [a, b, c, d] = from.cast::<[__m128i; 4]>().read_unaligned();
            bytemuck::must_cast([to(a), to(b), to(c), to(d)])
        }
    }

    #[inline(always)]
    unsafe fn store_block(held: [f32; 32]) -> [u16; 32] {
        use std::arch::x86_64::{
            __m256, __m512, _MM_FROUND_TO_NEAREST_INT as EVEN, _mm256_cvtps_ph as to,
            _mm512_cvtps_ph as wide,
        };
        let held = convert(held, f32::canonical);
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            if WIDE {
                let [a, b]: [__m512; 2] = bytemuck::must_cast(held);
                return bytemuck::must_cast([wide::<EVEN>(a), wide::<EVEN>(b)]);
            }
            let [a, b, c, d]: [__m256; 4] = bytemuck::must_cast(held);
            bytemuck::must_cast([to::<EVEN>(a), to::<EVEN>(b), to::<EVEN>(c), to::<EVEN>(d)])
        }
    }
}

/// f16, converted by NEON's instructions.
#[cfg(target_arch = "aarch64")]
pub(super) struct HalfNeon;

#[cfg(target_arch = "aarch64")]
impl Lanes<32> for HalfNeon {
    type Stored = u16;
    type Held = f32;

    #[inline(always)]
    fn load(stored: u16) -> f32 {
        Half::load(stored)
    }

    #[inline(always)]
    fn store(held: f32) -> u16 {
        Half::store(held)
    }

    #[inline(always)]
    unsafe fn load_block(from: *const u8) -> [f32; 32] {
        use std::arch::aarch64::{float16x4_t, vcvt_f32_f16};
        // SAFETY: the caller vouches for these 64 bytes, and for the instructions.
        unsafe {
            let halves = from.cast::<[float16x4_t; 8]>().read_unaligned();
            bytemuck::must_cast(convert(halves, |four| vcvt_f32_f16(four)))
        }
    }

    #[inline(always)]
    unsafe fn store_block(held: [f32; 32]) -> [u16; 32] {
        use std::arch::aarch64::{float32x4_t, vcvt_f16_f32, vreinterpret_u16_f16};
        let floats: [float32x4_t; 8] = bytemuck::must_cast(convert(held, f32::canonical));
        // SAFETY: the caller vouches for the instructions. They round to the nearest, ties to even,
        // since Rust never changes the rounding mode.
        let halves = convert(floats, |four| unsafe { vreinterpret_u16_f16(vcvt_f16_f32(four)) });
        bytemuck::must_cast(halves)
    }
}
