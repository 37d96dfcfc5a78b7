//! What must hold for any input to Headrace's parsers.
//!
//! libFuzzer drives these checks through `fuzz_targets/`. The store's test `fuzz` compiles this same file in the main
//! workspace and runs each check on a few thousand seeded inputs.

mod frames;
mod index;
mod map;
mod segment;
mod superblock;

use std::{fs, path::Path};

pub struct Target {
    pub name: &'static str,
    /// Valid inputs, from which the search starts.
    samples: fn() -> Vec<Vec<u8>>,
    /// Panics on a broken property. Returns whether the parser accepted the input.
    pub check: fn(&[u8]) -> bool,
}

pub const FRAMES: Target = Target { name: "frames", samples: frames::samples, check: frames::check };
pub const INDEX: Target = Target { name: "index", samples: index::samples, check: index::check };
pub const MAP: Target = Target { name: "map", samples: map::samples, check: map::check };
pub const SEGMENT: Target = Target { name: "segment", samples: segment::samples, check: segment::check };
pub const SUPERBLOCK: Target = Target { name: "superblock", samples: superblock::samples, check: superblock::check };

impl Target {
    /// Adds the samples to the corpus. They are made anew each time, so they follow the formats.
    pub fn plant_samples(&self) -> std::io::Result<()> {
        let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(self.name);
        fs::create_dir_all(&corpus)?;
        (0..).zip((self.samples)()).try_for_each(|(number, sample)| fs::write(corpus.join(format!("{number}")), sample))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MUTANTS: usize = 3000;

    fn mutate(rng: &mut fastrand::Rng, input: &mut Vec<u8>) {
        let at = rng.usize(..input.len());
        match rng.u8(..4) {
            0 => input[at] = rng.u8(..),
            1 => input[at] = rng.u8(..4),
            2 => drop(input.splice(at..at, vec![0xff; rng.usize(1..10)])),
            _ => _ = input.remove(at),
        }
    }

    #[test]
    fn every_target_takes_its_samples_and_withstands_their_mutants() {
        for Target { name, samples, check } in [FRAMES, INDEX, MAP, SEGMENT, SUPERBLOCK] {
            let (samples, mut rng) = (samples(), fastrand::Rng::with_seed(1));
            assert!(samples.iter().all(|sample| check(sample)), "{name} refuses a sample");
            let is_accepted = |sample: &&Vec<u8>| {
                let mut mutant = sample.to_vec();
                (0..rng.usize(1..4)).for_each(|_| mutate(&mut rng, &mut mutant));
                check(&mutant)
            };
            let accepted = samples.iter().cycle().take(MUTANTS).filter(is_accepted).count();
            assert!((1..MUTANTS).contains(&accepted), "{name} accepts {accepted} of {MUTANTS} mutants");
        }
    }
}
