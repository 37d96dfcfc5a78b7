//! A child process that cannot outlive its test.

use std::{
    ffi::OsStr,
    fs,
    io::{BufRead, BufReader},
    os::unix::fs::FileTypeExt,
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    sync::{LazyLock, mpsc},
    thread,
    time::Duration,
};

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use tempfile::NamedTempFile;

use crate::wait_until;

/// How much of a log a failed test prints.
const TAIL_LINES: usize = 60;
const OWN_PROCESS_VARIABLE: &str = "HEADRACE_TEST_OWN_PROCESS";

/// One of the workspace's programs, built with the same profile as this test.
pub fn binary(name: &str) -> PathBuf {
    let test = std::env::current_exe().expect("the test's own path");
    // How far below the programs Cargo puts a test is its own affair, and has changed.
    let found = test.ancestors().skip(1).map(|folder| folder.join(name)).find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("{name} is not built; run `cargo build --workspace` first"))
}

/// A command that the kernel kills when the thread that spawns it ends. It inherits no `HEADRACE_*` setting
/// and no cloud credentials.
pub fn command(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL"]).args(words).stdin(Stdio::null());
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        let is_setting = ["HEADRACE_", "AWS_", "AZURE_", "GOOGLE_"].iter().any(|prefix| text.starts_with(prefix));
        if is_setting && !text.starts_with("HEADRACE_TEST_") {
            command.env_remove(&name);
        }
    }
    command
}

/// Raises this process's limit on open files as far as it may.
pub fn allow_many_files() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).expect("the hard limit is allowed");
}

/// Runs the calling test again in a process that it has to itself, where `body`, a closure written in it, runs.
pub fn in_own_process(body: impl FnOnce()) {
    rerun(std::any::type_name_of_val(&body), &[], body);
}

/// [`in_own_process`], where it may mount what nobody else sees.
pub fn with_own_mounts(body: impl FnOnce()) {
    rerun(std::any::type_name_of_val(&body), &unshare("--mount"), body);
}

/// The words that run a program as the root of a new namespace.
pub(crate) fn unshare(namespace: &str) -> Vec<&str> {
    let as_user = ["unshare", namespace, "--user", "--map-root-user"];
    as_user[..if rustix::process::geteuid().is_root() { 2 } else { 4 }].into()
}

/// `closure` is the type name of a closure in the test, and so holds the test's name.
pub(crate) fn rerun(closure: &str, wrapper: &[&str], body: impl FnOnce()) {
    if std::env::var_os(OWN_PROCESS_VARIABLE).is_some() {
        return body();
    }
    let test = closure.split_once("::").expect("a crate's name").1.trim_end_matches("::{{closure}}");
    let mut command = command(wrapper);
    command.arg(std::env::current_exe().expect("the test's own path")).args([test, "--exact", "--nocapture"]);
    let (output, writer) = std::io::pipe().expect("make a pipe");
    command.env(OWN_PROCESS_VARIABLE, "1").stdout(writer.try_clone().expect("copy a pipe")).stderr(writer);
    let mut child = command.spawn().expect("run the test again");
    // It holds the pipe open.
    drop(command);
    let mut has_run = false;
    for line in BufReader::new(output).split(b'\n') {
        let line = String::from_utf8_lossy(&line.expect("read a pipe")).into_owned();
        has_run |= line.contains("ok. 1 passed");
        println!("{line}");
    }
    assert!(child.wait().expect("wait for the test").success() && has_run, "{test} did not pass in its own process");
}

/// A running program with its output in files. Dropping it kills it.
pub struct Process {
    name: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    /// Starts a [`command`]. `name` heads its log.
    pub fn spawn(name: &str, mut command: Command) -> Self {
        // The kernel's signal follows the spawning thread, so one that never ends does the spawning.
        type Order = (Command, mpsc::Sender<std::io::Result<Child>>);
        static SPAWNER: LazyLock<mpsc::Sender<Order>> = LazyLock::new(|| {
            let (sender, orders) = mpsc::channel::<Order>();
            thread::spawn(|| orders.into_iter().for_each(|(mut command, reply)| drop(reply.send(command.spawn()))));
            sender
        });
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().expect("make a log file"));
        command.stdout(stdout.reopen().expect("open a log")).stderr(stderr.reopen().expect("open a log"));
        let (reply, spawned) = mpsc::channel();
        SPAWNER.send((command, reply)).expect("the spawner never ends");
        let child =
            spawned.recv().expect("the spawner answers").unwrap_or_else(|error| panic!("start {name}: {error}"));
        Self { name: name.into(), child, stdout, stderr }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        text(&self.stdout)
    }

    /// Its standard error so far.
    pub fn log(&self) -> String {
        text(&self.stderr)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("signal a child");
    }

    /// SIGSTOP. Returns once every thread has stopped.
    pub fn pause(&self) {
        self.signal(Signal::STOP);
        let stopped = |task: fs::DirEntry| !task_state(task).is_some_and(|state| "RSD".contains(state));
        wait_until("the process stops", || self.entries("task").all(stopped).then_some(()));
    }

    /// SIGCONT.
    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).expect("kill a child");
    }

    /// SIGTERM, and waits for the end.
    pub fn terminate(&mut self) -> ExitStatus {
        if self.exit_status().is_none() {
            self.signal(Signal::TERM);
        }
        self.wait()
    }

    pub fn wait(&mut self) -> ExitStatus {
        wait_until(&format!("{} exits", self.name), || self.exit_status())
    }

    /// `None` while it runs.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("ask after a child")
    }

    /// Resident memory now.
    pub fn rss_bytes(&self) -> usize {
        memory_bytes(self.pid(), "VmRSS:")
    }

    /// The most resident memory that it has had.
    pub fn peak_rss_bytes(&self) -> usize {
        memory_bytes(self.pid(), "VmHWM:")
    }

    /// The most resident memory that the test's own process has had. See [`in_own_process`].
    pub fn own_peak_rss_bytes() -> usize {
        memory_bytes(std::process::id(), "VmHWM:")
    }

    pub fn own_rss_bytes() -> usize {
        memory_bytes(std::process::id(), "VmRSS:")
    }

    pub fn own_open_files() -> usize {
        fs::read_dir("/proc/self/fd").expect("the process runs").count()
    }

    /// User and system time of all its threads.
    pub fn cpu_time(&self) -> Duration {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid())).expect("the process runs");
        let ticks: u64 = fields(&stat).skip(11).take(2).map(|field| field.parse::<u64>().expect("ticks")).sum();
        Duration::from_secs(ticks) / rustix::param::clock_ticks_per_second() as u32
    }

    /// How many files and sockets it has open.
    pub fn open_files(&self) -> usize {
        self.entries("fd").count()
    }

    pub fn open_sockets(&self) -> usize {
        let is_socket = |file: &fs::DirEntry| fs::metadata(file.path()).is_ok_and(|it| it.file_type().is_socket());
        self.entries("fd").filter(is_socket).count()
    }

    fn entries(&self, folder: &str) -> impl Iterator<Item = fs::DirEntry> {
        fs::read_dir(format!("/proc/{}/{folder}", self.pid())).expect("the process runs").flatten()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        let log = self.log();
        if thread::panicking() && !log.is_empty() {
            let lines: Vec<_> = log.lines().collect();
            println!("--- {} ---\n{}", self.name, lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n"));
        }
    }
}

fn text(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).expect("read a log")).into_owned()
}

/// The fields of a `stat` file from the state on.
fn fields(stat: &str) -> impl Iterator<Item = &str> {
    stat.rsplit(')').next().unwrap_or_default().split_whitespace()
}

fn task_state(task: fs::DirEntry) -> Option<char> {
    fields(&fs::read_to_string(task.path().join("stat")).ok()?).next()?.chars().next()
}

/// The kernel counts hugetlb pages apart from the rest.
fn memory_bytes(pid: u32, field: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("the process runs");
    let kib =
        |field| status.lines().find_map(|line| line.strip_prefix(field)?.trim_end_matches("kB").trim().parse().ok());
    let resident: usize = kib(field).expect("the process runs");
    (resident + kib("HugetlbPages:").unwrap_or(0)) << 10
}
