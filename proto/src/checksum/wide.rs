//! CRC-64/NVME for CPUs that multiply 256 bits at a time but lack AVX-512, such as AMD's Milan. There `crc-fast` falls
//! back to 128 bits, at half the rate.
//!
//! This only folds a message onto its last 128 bytes, which leaves its CRC as it is. The library does the rest.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use crc_fast::{CrcAlgorithm::Crc64Nvme, Digest};

const STEP_BYTES: usize = size_of::<Step>();
/// The library is faster below this.
const LEAST_BYTES: usize = 8 * STEP_BYTES;
const REFLECTED_POLYNOMIAL: u64 = 0x9a6c_9329_ac4b_c9b5;
/// What moves the first and the second half of 16 bytes one step on. A reflected product gains one power by itself.
const FACTORS: [i64; 2] = [power_of_x(8 * STEP_BYTES + 63), power_of_x(8 * STEP_BYTES - 1)];

type Step = [__m256i; 4];

const fn power_of_x(mut exponent: usize) -> i64 {
    let mut remainder = 1 << 63;
    while exponent > 0 {
        remainder = (remainder >> 1) ^ ((remainder & 1) * REFLECTED_POLYNOMIAL);
        exponent -= 1;
    }
    remainder as i64
}

/// `None` where the library is as fast.
pub fn crc(bytes: &[u8]) -> Option<u64> {
    (bytes.len() >= LEAST_BYTES && !is_x86_feature_detected!("avx512vl")).then(|| try_fold(bytes))?
}

fn try_fold(bytes: &[u8]) -> Option<u64> {
    let (steps, rest) = bytes.as_chunks();
    let is_supported = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("vpclmulqdq");
    let (first, later) = steps.split_first().filter(|_| is_supported)?;
    let mut digest = Digest::new_with_init_state(Crc64Nvme, 0);
    // SAFETY: the CPU has both features.
    digest.update(&unsafe { fold(first, later) });
    digest.update(rest);
    Some(digest.finalize())
}

#[target_feature(enable = "avx2,vpclmulqdq")]
fn fold(first: &[u8; STEP_BYTES], later: &[[u8; STEP_BYTES]]) -> [u8; STEP_BYTES] {
    // SAFETY: both types are plain bytes of one size.
    let load = |bytes: &[u8; STEP_BYTES]| unsafe { std::mem::transmute::<[u8; STEP_BYTES], Step>(*bytes) };
    let (factors, mut sums) = (_mm256_setr_epi64x(FACTORS[0], FACTORS[1], FACTORS[0], FACTORS[1]), load(first));
    // This CRC starts with all ones.
    sums[0] = _mm256_xor_si256(sums[0], _mm256_setr_epi64x(-1, 0, 0, 0));
    for step in later {
        for (sum, next) in sums.iter_mut().zip(load(step)) {
            let halves = [_mm256_clmulepi64_epi128(*sum, factors, 0x00), _mm256_clmulepi64_epi128(*sum, factors, 0x11)];
            *sum = _mm256_xor_si256(_mm256_xor_si256(halves[0], next), halves[1]);
        }
    }
    // SAFETY: likewise.
    unsafe { std::mem::transmute::<Step, [u8; STEP_BYTES]>(sums) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folding_agrees_with_the_library_at_every_length_and_alignment() {
        let mut bytes = vec![0; crate::BLOCK_BYTES + 32];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        for len in STEP_BYTES..=crate::BLOCK_BYTES {
            let part = &bytes[len % 31..][..len];
            let expected = is_x86_feature_detected!("vpclmulqdq").then(|| crc_fast::crc64_nvme(part));
            assert_eq!(try_fold(part), expected, "{len} bytes");
        }
    }
}
