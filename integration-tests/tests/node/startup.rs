//! Settings and surroundings that a node refuses, or runs in at a cost.

use std::{fs, net::TcpListener, os::unix::fs::FileExt};

use headrace_integration_tests::{Content, MIB, Network, Node, Output, Ports, assert_mentions, block_on, command};
use tempfile::TempDir;

use crate::{expect_stock, stock};

#[tokio::test]
async fn port_zero_picks_free_ports() {
    let node = Node::spec().flag("--listen", "127.0.0.1:0").start();
    assert_eq!(node.stdout(), format!("listening on {}\n", node.endpoint()));
    stock(&node).await;
    expect_stock(&node).await;
}

#[tokio::test]
async fn flags_are_also_variables() {
    let spec = Node::spec().without("--capacity").without("--workers");
    let node = spec.env("HEADRACE_CAPACITY", "128 MiB").env("HEADRACE_WORKERS", 1).start();
    let status = node.status().await;
    assert_eq!(status.workers, 1);
    assert!((120 * MIB..=128 * MIB).contains(&(status.drives[0].capacity_bytes as usize)), "{status:?}");
}

#[test]
fn sizes_that_cannot_work_are_refused() {
    assert_mentions(Node::spec().flag("--memory", "1MiB").refused(), &["--memory", "64"]);
    assert_mentions(Node::spec().flag("--capacity", "1MiB").refused(), &["too small", "at least"]);
    assert_mentions(Node::spec().flag("--capacity", "lots").refused(), &["--capacity", "lots"]);
}

#[test]
fn a_mistyped_log_level_is_refused_and_does_not_silence_the_log() {
    for wrong in ["warning", "", "info,store=loud"] {
        assert_mentions(Node::spec().flag("--log", wrong).refused(), &["--log", "warn,"]);
    }
    assert_mentions(Node::spec().flag("--log", "WARN, headrace_node=info\n").start().log(), &["serving"]);
}

/// The kernel drops a signal to a container's first process unless that has a handler for it.
#[test]
fn a_node_that_is_still_starting_handles_sigterm() {
    let silent_etcd = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut node = Node::spec().flag("--etcd", silent_etcd.local_addr().unwrap()).flag("--lease", "10m").spawn();
    let _call = silent_etcd.accept().unwrap();
    assert_eq!(node.terminate().code(), Some(143));
}

#[test]
fn drives_that_are_foreign_small_or_missing_are_refused_untouched() {
    let folder = TempDir::new().unwrap();
    let drive = folder.path().join("disk");
    let spec = || Node::spec().drive(&drive);
    assert_mentions(spec().refused(), &[drive.to_str().unwrap()]);

    for (bytes, words) in
        [(Content::new(1, 64 * MIB).bytes(), "nothing on it is needed"), (vec![0; MIB].into(), "too small")]
    {
        fs::write(&drive, &bytes).unwrap();
        assert_mentions(spec().refused(), &[drive.to_str().unwrap(), words]);
        assert!(fs::read(&drive).unwrap() == bytes, "the drive was changed");
    }
}

#[tokio::test]
async fn a_newer_format_is_refused_and_no_file_is_touched() {
    let mut node = Node::spec().flag("--capacity", "32MiB").start();
    stock(&node).await;
    node.kill();
    let folder = node.data_dir();
    let files = || {
        let script = "find . -printf '%p %s %T@\\n' | sort; find . -type f | sort | xargs cksum";
        Output::of(command(["sh", "-ec", script]).current_dir(&folder)).exited(0).text()
    };
    // The version in `identity` covers the index and all that the node keeps in it.
    for (name, offset, [now, newer]) in [("drive", 8, [1, 2]), ("identity", 7, *b"12")] {
        let file = fs::File::options().write(true).open(folder.join(name)).unwrap();
        file.write_all_at(&[newer], offset).unwrap();
        let before = files();
        node.respawn();
        assert_mentions(node.refusal(), &["format version 2", "release that wrote it"]);
        assert_eq!(files(), before);
        file.write_all_at(&[now], offset).unwrap();
    }
    node.restart();
    expect_stock(&node).await;
}

#[tokio::test]
async fn another_nodes_folder_and_drive_are_refused() {
    let (mut owner, mut other) = (Node::start(), Node::start());
    stock(&owner).await;
    let refusal = Node::spec().flag("--data-dir", owner.data_dir().display()).refused();
    assert_mentions(refusal, &["in use", "--data-dir"]);
    let drive = owner.data_dir().join("drive");
    assert_mentions(Node::spec().drive(&drive).refused(), &["in use"]);
    expect_stock(&owner).await;

    owner.terminate();
    other.spec = Node::spec().drive(&drive);
    other.respawn();
    assert_mentions(other.refusal(), &[drive.to_str().unwrap(), "node"]);
    owner.restart();
    expect_stock(&owner).await;
}

#[test]
fn a_taken_port_is_refused() {
    let ports = Ports::reserve();
    for taken in [ports.first, ports.first + 1] {
        let _holder = TcpListener::bind(("127.0.0.1", taken)).unwrap();
        let refusal = Node::spec().flag("--listen", format!("127.0.0.1:{}", ports.first)).refused();
        assert_mentions(refusal, &[&taken.to_string(), "in use", "--listen"]);
    }
}

#[test]
fn denied_io_uring_names_the_fix() {
    // The error that a container's default seccomp profile gives.
    let deny = ["strace", "-D", "-f", "-o", "/dev/null", "-e", "inject=io_uring_setup:error=EPERM"];
    assert_mentions(Node::spec().wrapper(deny).refused(), &["io_uring is denied", "seccomp"]);
}

#[tokio::test]
async fn an_ordinary_user_with_little_locked_memory_is_served_and_told() {
    let mut spec = Node::spec().wrapper(["prlimit", "--memlock=8388608"]);
    if rustix::process::geteuid().is_root() {
        // The user `nobody`, who keeps one right: to reach the binary and the folders, which are root's.
        let user = "setpriv --reuid 65534 --regid 65534 --clear-groups --pdeathsig KILL";
        spec = spec.wrapper(user.split(' ')).wrapper(["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]);
    }
    let node = spec.start();
    let bucket = stock(&node).await;
    Content::new(1, 9 * MIB).put(&bucket, "large").await.expect_at(&bucket, "large").await;

    let (status, words) = (node.status().await, &["locked", "CPU", "ulimit -l"]);
    assert!(!status.fixed_buffers);
    assert_mentions(status.warnings.join("\n"), words);
    assert_mentions(node.log(), words);
}

#[test]
fn listening_off_loopback_needs_a_trusted_network() {
    Network::isolated(|network| {
        for address in [network.own_ip(), "0.0.0.0".into()] {
            assert_mentions(Node::spec().flag("--listen", format!("{address}:7400")).refused(), &["--trusted-network"]);
        }
        let host = network.add_host();
        let node = Node::spec().on(&host).start();
        block_on(stock(&node));
        block_on(expect_stock(&node));
    });
}
