//! Buckets and single objects.

use std::{fs, io::Write, process::Stdio};

use headrace::CHUNK_BYTES;
use headrace_integration_tests::{Content, MIB, Node, assert_mentions, wait_until};
use serde_json::json;

use crate::{put, refused, shell, start};

#[test]
fn buckets_keep_their_settings_and_are_not_removed_by_accident() {
    let (_node, cli) = start();
    cli.ok(&["bucket", "create", "kv", "--immutable", "--quota", "64 MiB", "--ttl", "24H"]);
    let kv = &cli.ok(&["bucket", "ls", "--json"]).json()[1];
    let settings = json!([kv["name"], kv["immutable"], kv["quota_bytes"], kv["ttl_ms"]]);
    assert_eq!(settings, json!(["kv", true, 64 * MIB, 86_400_000]));
    assert_mentions(cli.ok(&["ls"]).text(), &["kv", "64.0 MiB", "1day"]);
    refused(&cli, &["bucket", "create", "kv"], &["kv", "exists"]);

    let content = put(&cli, "kv/a", Content::new(1, 10));
    refused(&cli, &["bucket", "rm", "kv"], &["--force"]);
    content.check(&cli.ok(&["get", "kv/a"]).stdout);
    cli.ok(&["bucket", "rm", "--force", "kv"]);
    cli.ok(&["bucket", "rm", "b"]);
    assert_eq!(cli.ok(&["ls", "--json"]).json(), json!([]));
}

#[test]
fn files_and_pipes_come_back_as_they_went() {
    let (_node, cli) = start();
    for len in [0, 1, CHUNK_BYTES, 2 * CHUNK_BYTES + 1] {
        let content = Content::new(len as u64, len);
        fs::write(cli.home().join("in.bin"), content.bytes()).unwrap();
        let stored = cli.ok(&["put", "b/dir/", "in.bin", "--json"]).json();
        assert_eq!((&stored["objects"], &stored["bytes"]), (&json!(1), &json!(len)));
        assert_eq!(cli.ok(&["stat", "b/dir/in.bin", "--json"]).json()["size"], len);

        shell(&cli, "headrace get b/dir/in.bin | headrace put b/copy -").exited(0);
        cli.ok(&["get", "b/copy", "-o", "out.bin"]);
        content.check(&fs::read(cli.home().join("out.bin")).unwrap());
    }
}

#[test]
fn ranges_are_cut_at_the_end_and_refused_past_it() {
    let (_node, cli) = start();
    let content = put(&cli, "b/a", Content::new(1, 5 * MIB));
    let range = |flags: &[&str]| cli.ok(&[&["get", "b/a"], flags].concat()).stdout;
    content.check_range(4095 * 1024..4095 * 1024 + 2000, &range(&["--offset", "4095k", "--length", "2kB"]));
    content.check_range(0..7, &range(&["--length", "7"]));
    content.check_range(MIB..5 * MIB, &range(&["--offset", "1 MiB", "--length", "1T"]));
    assert_eq!(range(&["--offset", "5M"]), b"");
    refused(&cli, &["get", "b/a", "--offset", "6M"], &["past the end", "5242880"]);
}

#[test]
fn a_miss_exits_1() {
    let (_node, cli) = start();
    put(&cli, "b/a", Content::new(1, 10));
    assert_eq!(cli.ok(&["rm", "b/a", "--json"]).json()["objects"], 1);
    for command in ["get", "stat", "rm", "ls"] {
        let output = cli.run(&[command, "b/a"]).exited(1);
        assert_eq!(output.text(), "");
        assert_mentions(output.stderr, &["miss", "b/a"]);
    }
}

#[test]
fn if_absent_keeps_and_a_ttl_expires() {
    let (_node, cli) = start();
    let first = put(&cli, "b/a", Content::new(1, 10));
    for source in ["headrace put b/a - <<< small", "head -c 9M /dev/zero | headrace put b/a -"] {
        assert_eq!(shell(&cli, &format!("{source} --if-absent --json")).exited(0).json()["kept"], 1);
    }
    first.check(&cli.ok(&["get", "b/a"]).stdout);

    cli.ok(&["put", "b/later", "-", "--ttl", "1h"]);
    let head = cli.ok(&["stat", "b/later", "--json"]).json();
    assert_eq!(head["expires_ms"].as_u64().unwrap() - head["written_ms"].as_u64().unwrap(), 3_600_000);
    cli.ok(&["put", "b/soon", "-", "--ttl", "50ms"]);
    wait_until("the object expires", || (cli.run(&["get", "b/soon"]).code == 1).then_some(()));
}

#[test]
fn a_put_that_is_killed_stores_nothing() {
    let (_node, cli) = start();
    let old = put(&cli, "b/a", Content::new(1, 10));
    let mut child = cli.command(&["put", "b/a", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.as_mut().unwrap().write_all(&Content::new(2, 3 * CHUNK_BYTES).bytes()).unwrap();
    child.kill().and_then(|()| child.wait()).unwrap();
    old.check(&cli.ok(&["get", "b/a"]).stdout);
}

#[test]
fn a_large_object_streams_in_bounded_memory() {
    let node = Node::spec().flag("--capacity", "1GiB").start();
    let cli = node.cli();
    cli.ok(&["bucket", "create", "b"]);
    let measured = "command time -f %M -a -o peak_kib headrace";
    shell(&cli, &format!("head -c 600M /dev/zero | {measured} put b/a -")).exited(0);
    // A reader that starts late shows whether the get runs ahead of it.
    shell(&cli, &format!("{measured} get b/a | (sleep 1; cmp - <(head -c 600M /dev/zero))")).exited(0);
    let peaks = fs::read_to_string(cli.home().join("peak_kib")).unwrap();
    let peaks_mib: Vec<u64> = peaks.lines().map(|kib| kib.parse::<u64>().unwrap() >> 10).collect();
    assert!(matches!(peaks_mib[..], [..256, ..256]), "{peaks_mib:?}");
}
