#![no_main]

use headrace_fuzz::SUPERBLOCK;

libfuzzer_sys::fuzz_target!(init: SUPERBLOCK.plant_samples().unwrap(), |input: &[u8]| {
    (SUPERBLOCK.check)(input);
});
