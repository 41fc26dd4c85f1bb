//! Hashes that every build agrees on, and numbers that no two processes share.

use std::hash::{BuildHasher, RandomState};

/// Adds a word to a hash, with SplitMix64's finaliser. Unlike `std`'s hashers, it gives the same
/// result in every build. It is one-to-one in each argument, so two sequences that differ in a
/// single word never collide.
#[inline]
pub fn mix(hash: u64, word: u64) -> u64 {
    let x = (hash ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

#[inline]
pub(crate) fn hash_words(words: &[usize]) -> u64 {
    words.iter().fold(mix(0, words.len() as u64), |hash, &word| mix(hash, word as u64))
}

/// A hash of `bytes` and of their length.
pub fn hash_bytes(bytes: &[u8]) -> u64 {
    let mut hash = mix(0, bytes.len() as u64);
    for chunk in bytes.chunks(8) {
        let word = chunk.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
        hash = mix(hash, word);
    }
    hash
}

/// Returns a random number, which is unlikely to repeat in this process or in any other.
pub fn nonce() -> u64 {
    RandomState::new().hash_one(std::process::id())
}
