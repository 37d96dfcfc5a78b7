//! Changing the drives of a running node.

use std::fs::{self, File};

use headrace::Right;
use headrace_integration_tests::{Cli, Content, MIB, Node, assert_mentions};

use crate::{put, refused, start};

const DRIVE_BYTES: usize = 256 * MIB;

pub fn blank_drive(node: &Node, name: &str) -> String {
    let path = node.home().join(name);
    File::create(&path).unwrap().set_len(DRIVE_BYTES as u64).unwrap();
    path.into_os_string().into_string().unwrap()
}

/// The `field` of each drive.
fn drives(cli: &Cli, field: &str) -> Vec<serde_json::Value> {
    cli.ok(&["drive", "ls", "--json"]).json().as_array().unwrap().iter().map(|drive| drive[field].clone()).collect()
}

#[test]
fn an_added_drive_outlasts_a_restart_and_a_removed_one_hands_its_data_on() {
    let (mut node, cli) = start();
    let mut contents = vec![put(&cli, "b/0", Content::new(0, 9 * MIB))];
    let path = blank_drive(&node, "added");
    let id = cli.ok(&["drive", "add", &path, "--json"]).json()["added"].as_str().unwrap().to_owned();
    assert_eq!(cli.ok(&["node", "ls", "--json"]).json()[0]["capacity_bytes"], 2 * DRIVE_BYTES);
    contents.extend((1..6).map(|number| put(&cli, &format!("b/{number}"), Content::new(number, 9 * MIB))));
    let all_are_there =
        || contents.iter().for_each(|content| content.check(&cli.ok(&["get", &format!("b/{}", content.seed)]).stdout));

    node.restart();
    assert_mentions(cli.ok(&["drive", "ls"]).text(), &[&id[..8], &path]);
    assert_eq!(drives(&cli, "state"), ["serving", "serving"]);
    assert!(drives(&cli, "used_bytes").iter().all(|used| used.as_u64() > Some(MIB as u64)));
    all_are_there();

    cli.ok(&["drive", "remove", &id[..8]]);
    all_are_there();
    node.restart();
    assert_eq!(drives(&cli, "state"), ["serving"]);
    all_are_there();
    // It is blank, so any node may have it.
    Node::spec().drive(&path).start();
}

#[test]
fn an_object_may_need_the_room_of_an_added_drive() {
    let node = Node::spec().flag("--capacity", "64MiB").start();
    let cli = node.cli();
    cli.ok(&["bucket", "create", "b"]);
    cli.ok(&["drive", "add", &blank_drive(&node, "added")]);
    put(&cli, "b/a", Content::new(1, 80 * MIB)).check(&cli.ok(&["get", "b/a"]).stdout);
}

#[tokio::test]
async fn a_refused_change_loses_nothing() {
    let (node, cli) = start();
    let content = put(&cli, "b/a", Content::new(1, MIB));
    let own = drives(&cli, "path")[0].as_str().unwrap().to_owned();
    let (foreign, blank) = (blank_drive(&node, "foreign"), blank_drive(&node, "blank"));
    std::os::unix::fs::FileExt::write_all_at(&File::options().write(true).open(&foreign).unwrap(), b"mine", 0).unwrap();
    let writer = node.client().create_token("writer", &[("*", Right::Write)]).await.unwrap();

    refused(&cli, &["drive", "add", &foreign], &[&foreign]);
    refused(&cli, &["drive", "add", &own], &["already"]);
    refused(&cli, &["drive", "add", "blank"], &["full path"]);
    refused(&cli, &["drive", "add", &blank, "--node", "other"], &["node ls"]);
    refused(&cli, &["drive", "add", &blank, "--token", &writer], &["admin"]);
    refused(&cli, &["drive", "remove", &own, "--token", &writer], &["admin"]);
    refused(&cli, &["drive", "remove", &own], &["last drive"]);
    refused(&cli, &["drive", "remove", ""], &["drive ls"]);
    assert!(fs::read(foreign).unwrap().starts_with(b"mine\0"));
    assert_eq!(drives(&cli, "state"), ["serving"]);
    content.check(&cli.ok(&["get", "b/a"]).stdout);
}
