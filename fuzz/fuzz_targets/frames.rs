#![no_main]

use headrace_fuzz::FRAMES;

libfuzzer_sys::fuzz_target!(init: FRAMES.plant_samples().unwrap(), |input: &[u8]| {
    (FRAMES.check)(input);
});
