//! `-r`, and listing.

use std::fs;

use headrace_integration_tests::{Content, MIB, Node, assert_mentions};

use crate::{listed, names, put, shell, start};

#[test]
fn a_folder_comes_back_as_it_went() {
    let (_node, cli) = start();
    // More files than one page of a listing, and three that are streamed.
    let sizes = (0..1100).chain([4 * MIB, 4 * MIB + 1, 9 * MIB, 5 * MIB]);
    for (number, len) in sizes.enumerate() {
        let folder = cli.home().join(format!("in/{}/é {}", number % 3, number % 7));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(format!(".{number}")), Content::new(number as u64, len).bytes()).unwrap();
    }
    shell(&cli, "echo linked > target; ln -s ../target in/link").exited(0);

    assert_eq!(cli.ok(&["put", "-r", "b/data", "in", "--json"]).json()["objects"], 1105);
    assert_eq!(cli.ok(&["put", "-r", "b/data/", "in/", "--if-absent", "--json"]).json()["kept"], 1105);
    assert_eq!(listed(&cli, &["-r", "b"]).len(), 1105);
    assert_eq!(cli.ok(&["get", "-r", "b/data", "-o", "new/out", "--json"]).json()["objects"], 1105);
    shell(&cli, "diff -r in new/out").exited(0);
    assert_eq!(cli.ok(&["rm", "-r", "b/data", "--json"]).json()["objects"], 1105);
    assert_eq!(cli.ok(&["ls", "b"]).text(), "");
}

#[test]
fn a_folder_does_not_take_in_its_namesakes() {
    let (_node, cli) = start();
    for key in ["logs/a", "logs/old/b", "logs2/c", "lot"] {
        put(&cli, &format!("b/{key}"), Content::new(1, 10));
    }
    assert_eq!(listed(&cli, &["b"]), ["logs/", "logs2/", "lot"]);
    assert_eq!(listed(&cli, &["b/logs"]), ["logs/a", "logs/old/"]);
    assert_eq!(listed(&cli, &["b/logs", "-r"]), ["logs/a", "logs/old/b"]);
    assert_eq!(listed(&cli, &["b/logs", "--prefix"]), ["logs/", "logs2/"]);
    assert_eq!(listed(&cli, &["b/lo", "-r", "--start-after", "logs/old/b"]), ["logs2/c", "lot"]);

    cli.ok(&["get", "-r", "--prefix", "b/log", "-o", "out"]);
    assert_eq!(names(&cli.home().join("out")), ["logs", "logs2"]);
    assert_mentions(cli.run(&["get", "-r", "b/log", "-o", "none"]).exited(1).stderr, &["--prefix"]);
    assert_mentions(cli.run(&["rm", "-r", "b/log"]).exited(1).stderr, &["--prefix"]);
    cli.ok(&["rm", "-r", "b/logs"]);
    assert_eq!(listed(&cli, &["b", "-r"]), ["logs2/c", "lot"]);
    cli.ok(&["rm", "-r", "--prefix", "b/log"]);
    assert_eq!(listed(&cli, &["b", "-r"]), ["lot"]);
}

#[test]
fn no_key_leads_out_of_the_folder() {
    let (_node, cli) = start();
    let absolute = format!("{}/absolute", cli.home().display());
    let refused = ["../up", "a/../../up", "..", &absolute, "a//b", "./c", "link/through"];
    for key in refused.iter().chain(&["good", "file-link"]) {
        put(&cli, &format!("b/dir/{key}"), Content::new(1, 10));
    }
    put(&cli, "b/dir/../large", Content::new(1, 5 * MIB));
    shell(&cli, "mkdir out outside; ln -s ../outside out/link; ln -s ../outside/file out/file-link").exited(0);

    let output = cli.run(&["get", "-r", "b/dir", "-o", "out", "--json"]).exited(2);
    assert_eq!(output.json()["failed"], refused.len() + 1);
    assert_mentions(&output.stderr, &refused);
    assert_eq!(names(cli.home()), ["out", "outside"]);
    assert_eq!(names(&cli.home().join("outside")), [""; 0]);
    assert_eq!(names(&cli.home().join("out")), ["file-link", "good", "link"]);
}

#[tokio::test]
async fn an_empty_object_that_marks_a_folder_becomes_one() {
    let (node, cli) = start();
    Content::new(1, 0).put(&node.client().bucket("b"), "empty/").await;
    cli.ok(&["get", "-r", "b", "-o", "."]);
    assert_eq!(names(&cli.home().join("empty")), [""; 0]);
}

#[test]
fn files_that_cannot_be_stored_are_named_and_the_rest_are_stored() {
    let (_node, cli) = start();
    let make = r"mkdir in; cd in; echo good > good; mkfifo pipe; ln -s nowhere broken; ln -s . loop; touch $'bad\xff'";
    shell(&cli, make).exited(0);
    let output = cli.run(&["put", "-r", "b", "in"]).exited(2);
    assert_mentions(output.stderr, &["in/pipe", "in/broken", "in/loop", "UTF-8", "stored 1 object", "3 failed"]);
    assert_eq!(listed(&cli, &["b"]), ["good"]);
}

#[test]
fn a_read_through_bucket_refuses_a_folder_once() {
    let origin = tempfile::tempdir().unwrap();
    ["a", "b"].into_iter().for_each(|name| fs::write(origin.path().join(name), name).unwrap());
    let folder = origin.path().to_str().unwrap();
    let node = Node::spec().flag("--origin-root", folder).start();
    let cli = node.cli();
    cli.ok(&["bucket", "create", "b", "--origin", &format!("file://{folder}")]);
    for arguments in [&["put", "-r", "b", folder][..], &["rm", "-r", "b"]] {
        let errors = cli.run(arguments).exited(2).stderr;
        assert!(errors.contains("reads through") && errors.lines().count() == 1, "{errors}");
    }
}
