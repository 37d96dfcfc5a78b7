#![no_main]

use headrace_fuzz::SEGMENT;

libfuzzer_sys::fuzz_target!(init: SEGMENT.plant_samples().unwrap(), |input: &[u8]| {
    (SEGMENT.check)(input);
});
