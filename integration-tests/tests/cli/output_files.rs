//! What `get -o` does to the place that it writes to.

use std::{
    fs,
    os::unix::{fs::PermissionsExt, process::ExitStatusExt},
};

use headrace_integration_tests::{Content, MIB, assert_mentions};
use rustix::process::Signal;

use crate::{names, put, refused, shell, start, stop_halfway};

#[test]
fn a_failed_get_keeps_the_old_file_and_leaves_no_other() {
    let (_node, cli) = start();
    put(&cli, "b/a", Content::new(1, 9 * MIB));
    fs::write(cli.home().join("out"), "old").unwrap();
    cli.run(&["get", "b/none", "-o", "out"]).exited(1);
    cli.run(&["get", "b/none", "-o", "new"]).exited(1);
    refused(&cli, &["get", "b/a", "-o", "out", "--offset", "1G"], &["past the end"]);
    refused(&cli, &["get", "b/a", "-o", "none/out"], &["none/out", "No such file"]);
    let cut_short = shell(&cli, "ulimit -f 5000; headrace get b/a -o out").exited(2);
    assert_mentions(cut_short.stderr, &["cannot write", "out", "too large"]);
    assert_eq!(names(cli.home()), ["out"]);
    assert_eq!(fs::read(cli.home().join("out")).unwrap(), b"old");
}

#[test]
fn a_signal_removes_the_unfinished_file() {
    let (node, cli) = start();
    put(&cli, "b/dir/a", Content::new(1, 128 * MIB));
    let gets = [(Signal::INT, &["get", "b/dir/a", "-o", "a"][..]), (Signal::TERM, &["get", "-r", "b/dir", "-o", "."])];
    for (signal, arguments) in gets {
        let mut get = stop_halfway(&cli, arguments);
        node.pause();
        get.signal(signal);
        get.resume();
        assert_eq!(get.wait().signal(), Some(signal.as_raw()));
        node.resume();
        assert_eq!(names(cli.home()), ["a"]);
    }
}

#[test]
fn a_large_file_is_exact_whatever_its_range() {
    let (_node, cli) = start();
    let content = put(&cli, "b/a", Content::new(1, 140 * MIB + 123));
    for range in [0..content.len, 5..133 * MIB] {
        cli.ok(&["get", "b/a", "-o", "a", "--offset", &range.start.to_string(), "--length", &range.len().to_string()]);
        content.check_range(range, &fs::read(cli.home().join("a")).unwrap());
    }
}

#[test]
fn devices_and_pipes_are_written_to_and_not_replaced() {
    let (_node, cli) = start();
    let content = put(&cli, "b/a", Content::new(1, 5 * MIB));
    let piped = shell(&cli, "mkfifo pipe; headrace get b/a -o pipe & cat pipe; wait $!; test -p pipe").exited(0);
    content.check(&piped.stdout);
    shell(&cli, "headrace get b/a -o /dev/null; test -c /dev/null").exited(0);
    shell(&cli, "echo first > log; headrace get b/a -o /dev/stdout >> log").exited(0);
    content.check(fs::read(cli.home().join("log")).unwrap().strip_prefix(b"first\n").unwrap());
    assert_mentions(shell(&cli, "headrace get b/a > /dev/full").exited(2).stderr, &["No space left"]);
}

#[test]
fn a_replaced_file_keeps_its_link_and_permissions() {
    let (_node, cli) = start();
    let content = put(&cli, "b/dir/a", Content::new(1, 100));
    let gets = "umask 027; touch real; chmod 705 real; ln -s real link
                headrace get b/dir/a -o link; test -L link; headrace get b/dir/a -o .";
    shell(&cli, gets).exited(0);
    for (name, mode) in [("real", 0o705), ("a", 0o640)] {
        content.check(&fs::read(cli.home().join(name)).unwrap());
        assert_eq!(fs::metadata(cli.home().join(name)).unwrap().permissions().mode() & 0o777, mode);
    }
}

#[test]
fn counts_stay_out_of_the_bytes_on_standard_output() {
    let (_node, cli) = start();
    let content = put(&cli, "b/a", Content::new(1, 100));
    for out in ["-", "/dev/stdout"] {
        shell(&cli, &format!("headrace get b/a -o {out} --json 2> counts | cat > bytes")).exited(0);
        content.check(&fs::read(cli.home().join("bytes")).unwrap());
        assert_mentions(fs::read_to_string(cli.home().join("counts")).unwrap(), &[r#""bytes":100"#]);
    }
}
