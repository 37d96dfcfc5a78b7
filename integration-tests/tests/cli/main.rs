//! The `headrace` command against real nodes.

mod bench;
mod cluster;
mod doctor;
mod drives;
mod faults;
mod folders;
mod objects;
mod output_files;
mod top;
mod usage;

use std::{fs, path::Path};

use headrace_integration_tests::{Cli, Content, Node, Output, Process, assert_mentions, wait_until};

/// A node with the bucket `b`, and its user.
fn start() -> (Node, Cli) {
    let node = Node::start();
    let cli = Cli::default().with_config(&node.config());
    cli.ok(&["bucket", "create", "b"]);
    (node, cli)
}

fn put(cli: &Cli, place: &str, content: Content) -> Content {
    cli.run_with_input(&["put", place, "-"], &content.bytes()).exited(0);
    content
}

/// Checks that a command exits 2, prints no data, and says each of `words`.
#[track_caller]
fn refused(cli: &Cli, arguments: &[&str], words: &[&str]) {
    let output = cli.run(arguments).exited(2);
    assert_eq!(output.text(), "");
    assert_mentions(output.stderr, words);
}

/// Runs a line of `bash`, in which `headrace` is the command under test.
fn shell(cli: &Cli, line: &str) -> Output {
    let binary = headrace_integration_tests::binary("headrace");
    let path = format!("{}:{}", binary.parent().unwrap().display(), std::env::var("PATH").unwrap());
    Output::of(cli.program("bash").env("PATH", path).args(["-euo", "pipefail", "-c", line]))
}

/// Starts a get that replaces the file `a`, and stops its process while the new file is unfinished.
fn stop_halfway(cli: &Cli, arguments: &[&str]) -> Process {
    let is_unfinished = || names(cli.home()).iter().any(|name| name.starts_with('.'));
    wait_until("a get is caught halfway", || {
        fs::write(cli.home().join("a"), "old").unwrap();
        let mut get = Process::spawn("get", cli.command(arguments));
        wait_until("the get writes or ends", || (is_unfinished() || get.exit_status().is_some()).then_some(()));
        get.exit_status().is_none().then(|| get.pause())?;
        is_unfinished().then_some(get)
    })
}

/// The names in a folder, hidden ones too, in order.
fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// The keys and folders that `ls` prints.
fn listed(cli: &Cli, arguments: &[&str]) -> Vec<String> {
    let entries = cli.ok(&[&["ls", "--json"], arguments].concat()).json();
    let name = |entry: &serde_json::Value| entry["key"].as_str().or(entry["folder"].as_str()).unwrap().to_owned();
    entries.as_array().unwrap().iter().map(name).collect()
}
