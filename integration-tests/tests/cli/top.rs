//! `headrace top`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use headrace_integration_tests::{Content, MIB, assert_mentions};

use crate::{put, start};

#[test]
fn it_shows_the_writes_that_are_going_on() {
    let (_node, cli) = start();
    assert_mentions(cli.run(&["top", "--json"]).exited(2).stderr, &["status --json"]);
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..1000).take_while(|_| !done.load(Relaxed)).for_each(|_| _ = put(&cli, "b/key", Content::new(1, MIB)))
        });
        let shows_writes = |screens: &String| {
            screens.lines().any(|line| line.contains("/drive") && line.contains("MiB") && line.contains("µs"))
        };
        let screens =
            (0..30).map(|_| cli.ok(&["top", "--interval", "300ms", "--count", "2"]).text()).find(shows_writes);
        done.store(true, Relaxed);
        assert_mentions(screens.expect("no screen showed a write"), &["MEMORY HITS", "IOPS", "BUCKET", "█"]);
    });
}
