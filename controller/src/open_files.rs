//! The usual soft limit on open files is too low for commands that hold a socket for each of many connections.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// If this fails, so does the first socket too many, which says why.
pub fn raise_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
