#![no_main]

use headrace_fuzz::INDEX;

libfuzzer_sys::fuzz_target!(init: INDEX.plant_samples().unwrap(), |input: &[u8]| {
    (INDEX.check)(input);
});
