//! For tests that run in the test VM, and may change it.

use crate::{Output, command};

pub const DRIVES: [&str; 2] = ["/dev/nvme0n1", "/dev/nvme1n1"];

pub fn is_inside() -> bool {
    std::env::var_os("HEADRACE_TEST_VM").is_some()
}

/// Runs commands that change the machine, which must therefore be the test VM.
#[track_caller]
pub fn shell(script: &str) {
    assert!(is_inside(), "run this with integration-tests/vm/test");
    Output::of(&mut command(["sh", "-ec", script])).exited(0);
}

/// Undoes a change to the machine, even if the test fails.
pub struct Afterwards(pub &'static str);

impl Drop for Afterwards {
    fn drop(&mut self) {
        shell(self.0);
    }
}
