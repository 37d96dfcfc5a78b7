//! Runs the `headrace` command as a user with a temporary home.

use std::{
    ffi::OsStr,
    io::{Seek, Write},
    path::Path,
    process::Command,
    sync::Arc,
};

use headrace::Config;
use tempfile::TempDir;

use crate::{binary, command};

#[derive(Clone)]
pub struct Cli {
    home: Arc<TempDir>,
    env: Vec<(String, String)>,
}

impl Default for Cli {
    /// A user with no settings.
    fn default() -> Self {
        Self::at_home(Arc::new(TempDir::new().expect("make a folder")))
    }
}

impl Cli {
    pub(crate) fn at_home(home: Arc<TempDir>) -> Self {
        Self { home, env: Vec::new() }
    }

    pub fn with_config(self, config: &Config) -> Self {
        let cli = self.env("HEADRACE_ENDPOINT", &config.endpoint);
        let tls_ca = config.tls_ca.as_ref().map(|path| path.display().to_string());
        [("HEADRACE_TOKEN", &config.token), ("HEADRACE_TLS_CA", &tls_ca), ("HEADRACE_TLS_NAME", &config.tls_name)]
            .into_iter()
            .fold(cli, |cli, (name, value)| value.iter().fold(cli, |cli, value| cli.env(name, value)))
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// The user's `HOME`, where commands run.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    /// Any program, with this user's home and settings.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = command([program]);
        command.current_dir(self.home()).env("HOME", self.home()).env_remove("XDG_CONFIG_HOME");
        command.envs(self.env.iter().cloned());
        command
    }

    /// For pipes, or for [`Process::spawn`](crate::Process::spawn).
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(binary("headrace"));
        command.args(arguments);
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Output {
        self.run_with_input(arguments, &[])
    }

    pub fn run_with_input(&self, arguments: &[&str], input: &[u8]) -> Output {
        let mut stdin = tempfile::tempfile().expect("make a file");
        stdin.write_all(input).and_then(|()| stdin.rewind()).expect("write the input");
        Output::of(self.command(arguments).stdin(stdin))
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn ok(&self, arguments: &[&str]) -> Output {
        self.run(arguments).exited(0)
    }

    /// Runs `doctor`, whose exit code depends on the machine. Returns, for a check of the first node, whether it is a
    /// problem and what it says.
    pub fn doctor(&self) -> impl Fn(&str) -> (bool, String) + use<> {
        let output = self.run(&["doctor", "--json"]);
        let report = output.json();
        output.exited(if report["problems"] == 0 { 0 } else { 2 });
        move |check| {
            let findings = report["nodes"][0]["findings"].as_array().expect("a list");
            let finding = findings.iter().find(|finding| finding["check"] == check).expect(check);
            (finding["is_problem"] == true, finding["detail"].as_str().expect("text").into())
        }
    }
}

pub struct Output {
    pub code: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Output {
    /// Runs a command to its end.
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().expect("start a program");
        Self {
            code: output.status.code().unwrap_or_else(|| panic!("{command:?}: {}", output.status)),
            stdout: output.stdout,
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    /// Checks the exit code.
    #[track_caller]
    pub fn exited(self, code: i32) -> Self {
        assert_eq!(self.code, code, "wrong exit code; standard error:\n{}", self.stderr);
        self
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.stdout).unwrap_or_else(|error| panic!("{error} in: {}", self.text()))
    }
}
