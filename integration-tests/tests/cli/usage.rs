//! Settings, mistakes, terminals and `status`.

use headrace_integration_tests::{Cli, Content, MIB, Node, Ports, TOKEN, assert_mentions};
use serde_json::Value;

use crate::{listed, put, refused, shell, start};

#[test]
fn mistakes_exit_2_and_name_the_fix() {
    let (_node, cli) = start();
    let long_key = format!("b/{}", "k".repeat(1025));
    let mistakes: &[(&[&str], &[&str])] = &[
        (&["get", "none/a"], &["none", "bucket create"]),
        (&["put", "-r", "none", "."], &["none", "bucket create"]),
        (&["get", "b"], &["BUCKET/KEY"]),
        (&["rm", "b"], &["BUCKET/KEY"]),
        (&["put", "b", "-"], &["BUCKET/KEY"]),
        (&["put", "./file", "b/a"], &["bucket's name first"]),
        (&["put", "b/a", "none.bin"], &["none.bin", "No such file"]),
        (&["put", "b/a", "."], &["-r"]),
        (&["put", &long_key, "-"], &["1,024"]),
        (&["put", "b/a", "-", "--ttl", "30"], &["--ttl", "30s"]),
        (&["put", "b/a", "-", "--ttl", "0s"], &["--ttl", "1ms"]),
        (&["get", "b/a", "--length", "lots"], &["--length", "4KiB"]),
        (&["get", "-r", "b"], &["--output"]),
        (&["bucket", "create", "Models"], &["lower-case"]),
        (&["ls", "--token", "wrong"], &["token"]),
        (&["ls", "--transport", "pigeon"], &["tcp"]),
        (&["bench", "--working-set", "1T"], &["--working-set"]),
        (&["bench", "--connections", "100"], &["--depth"]),
    ];
    for (arguments, words) in mistakes {
        refused(&cli, arguments, words);
    }
    let error: Value = serde_json::from_str(&cli.run(&["get", "none/a", "--json"]).exited(2).stderr).unwrap();
    assert_mentions(&error["error"], &["none"]);
}

#[test]
fn flags_win_over_variables() {
    let (node, _) = start();
    let unused = Ports::reserve();
    let nobody = format!("127.0.0.1:{}", unused.first);
    let cli = Cli::default().env("HEADRACE_ENDPOINT", &nobody).env("HEADRACE_TOKEN", "wrong");
    refused(&cli.clone().env("HEADRACE_TIMEOUT", "300ms"), &["ls"], &[&nobody]);
    assert_mentions(cli.ok(&["--endpoint", node.endpoint(), "ls", "--token", TOKEN]).text(), &["\nb "]);
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let (_node, cli) = start();
    put(&cli, "b/a", Content::new(1, 9 * MIB));
    for arguments in [&["get", "b/a"][..], &["ls", "b"], &["status"], &["completions", "bash"]] {
        let (_, closed) = std::io::pipe().unwrap();
        let output = headrace_integration_tests::Output::of(cli.command(arguments).stdout(closed));
        assert_eq!(output.exited(0).stderr, "");
    }
}

#[test]
fn only_a_terminal_gets_progress_bars_and_escaped_keys() {
    let (_node, cli) = start();
    let key = "a\u{1b}[2J\u{9b}\u{202e}b";
    put(&cli, &format!("b/{key}"), Content::new(1, 10));
    let on_terminal = |line| shell(&cli, &format!("TERM=xterm script -qec '{line}' /dev/null")).exited(0).text();
    assert!(on_terminal("headrace ls b").ends_with("  a\\u{1b}[2J\\u{9b}\\u{202e}b\r\n"));
    assert!(cli.ok(&["ls", "b"]).text().ends_with(&format!("  {key}\n")));
    assert_eq!(listed(&cli, &["b"]), [key]);

    let slow_put = "(head -c 4M /dev/zero; sleep 0.5) | headrace put b/slow -";
    assert_mentions(on_terminal(slow_put), &["4.00 MiB", "\r\u{1b}[2K"]);
    let plain = shell(&cli, slow_put).exited(0).stderr;
    assert!(plain.starts_with("stored 1 object, 4.0 MiB") && plain.lines().count() == 1, "{plain:?}");
}

#[test]
fn completions_complete_commands() {
    let line = "set +u; . <(headrace completions bash); COMP_WORDS=(headrace bucket cr) COMP_CWORD=2
                _headrace headrace cr bucket; echo ${COMPREPLY[*]}";
    assert_eq!(shell(&Cli::default(), line).exited(0).text(), "create\n");
}

#[test]
fn status_shows_the_node_its_drive_and_the_transport() {
    let node = Node::spec().without("--token").start();
    let cli = node.cli();
    cli.ok(&["bucket", "create", "b"]);
    put(&cli, "b/a", Content::new(1, MIB));
    let text = cli.ok(&["status", "--transport", "tcp"]).text();
    let drive = node.data_dir().display().to_string();
    assert_mentions(text, &[&format!("at {}: up", node.endpoint()), "tcp (asked for)", "pages", &drive, "b: 1 object"]);
    let status = &cli.ok(&["status", "--json"]).json()["nodes"][0];
    assert_eq!(status["state"], "up");
    assert!(status["status"]["drives"][0]["used_bytes"].as_u64().unwrap() >= MIB as u64, "{status}");
}
