#![no_main]

use headrace_fuzz::MAP;

libfuzzer_sys::fuzz_target!(init: MAP.plant_samples().unwrap(), |input: &[u8]| {
    (MAP.check)(input);
});
