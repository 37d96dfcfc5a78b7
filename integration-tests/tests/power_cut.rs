//! Cuts the test VM's power while a node in it overwrites and deletes, and boots it again on the same disks.
//!
//! The test runs on the host, and runs itself in the guest, whose console tells it what was acknowledged and found.
//! Killing QEMU loses the guest's page cache and what its file systems had not committed. `HEADRACE_TEST_ROUNDS` sets
//! the number of cuts.

use std::{fs, path::Path};

use futures::future::join_all;
use headrace::Bucket;
use headrace_integration_tests::{
    Content, KIB, Node, PATIENCE, Process, command, create_bucket, runtime, seeded, setting,
    vm::{self, DRIVES, shell},
    wait_until,
};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// Each has one writer, whose puts and deletes are numbered in order.
const KEYS: usize = 16;
const WRITES_PER_BOOT: u64 = 1 << 32;
/// Put once, long before any cut.
const OLD_OBJECTS: u64 = 8;

#[test]
fn no_replaced_version_returns_after_a_power_cut() {
    if vm::is_inside() {
        return runtime().block_on(guest(setting("BOOT", 0), setting("SYNCS", 1) == 1));
    }
    let (disks, mut random) = (TempDir::new().unwrap(), seeded());
    let rounds = setting("HEADRACE_TEST_ROUNDS", 3);
    let mut newest = [0; KEYS];
    for number in 0..=rounds + 1 {
        // The last cut meets a node whose syncs do nothing, which shows that this test would notice.
        let (syncs, follows_no_syncs) = (number != rounds, number > rounds);
        let mut boot = Boot::start(disks.path(), number, syncs);
        boot.wait_for("old", 1);
        let found = boot.said("found");
        let stale: Vec<_> = found.iter().filter(|&&(key, write)| write < newest[key]).collect();
        println!("boot {number}: {} of {KEYS} keys hit, {} stale", found.len(), stale.len());
        assert_eq!(!stale.is_empty(), follows_no_syncs, "{stale:?} after {newest:?} were acknowledged");
        if follows_no_syncs {
            return;
        }
        assert_eq!(boot.said("old")[0].1, OLD_OBJECTS, "a cut may cost only the newest puts");
        // With syncs, enough to fill the drive and reuse its segments.
        boot.wait_for("wrote", if syncs { random.usize(500..900) } else { 3 * KEYS });
        boot.cut_power();
        boot.said("wrote").into_iter().for_each(|(key, write)| newest[key] = write);
    }
}

/// One run of the VM, which ends when this is dropped.
struct Boot<'a> {
    vm: Process,
    disks: &'a Path,
}

impl<'a> Boot<'a> {
    fn start(disks: &'a Path, number: u64, syncs: bool) -> Self {
        let test = std::env::current_exe().unwrap().display().to_string().replace('\'', r"'\''");
        let line = format!("BOOT={number} SYNCS={} '{test}' --nocapture", u8::from(syncs));
        let mut run = command([concat!(env!("CARGO_MANIFEST_DIR"), "/vm/run"), &line]);
        run.env("VM_DRIVE_FOLDER", disks).env("VM_DRIVE_SIZE", "256M").env("VM_MEMORY", "1G");
        Self { vm: Process::spawn("the VM", run), disks }
    }

    /// The two numbers of each whole line that the guest began with `word`.
    fn said(&self, word: &str) -> Vec<(usize, u64)> {
        let numbers = |line: &str| {
            let (first, second) = line.strip_prefix(word)?.strip_suffix('\n')?.trim().split_once(' ')?;
            Some((first.parse().ok()?, second.parse().ok()?))
        };
        self.vm.stdout().split_inclusive('\n').filter_map(numbers).collect()
    }

    fn wait_for(&mut self, word: &str, lines: usize) {
        wait_until(&format!("the guest says {word:?}"), || {
            assert!(self.vm.exit_status().is_none(), "the guest ended:\n{}", self.vm.stdout());
            (self.said(word).len() >= lines).then_some(())
        });
    }

    fn cut_power(&mut self) {
        let pid_file = self.disks.join("qemu.pid");
        let pid = fs::read_to_string(&pid_file).ok().and_then(|text| Pid::from_raw(text.trim().parse().ok()?));
        if let Some(pid) = pid.filter(|_| self.vm.exit_status().is_none()) {
            kill_process(pid, Signal::KILL).unwrap();
            self.vm.wait();
        }
        drop(fs::remove_file(pid_file));
    }
}

impl Drop for Boot<'_> {
    fn drop(&mut self) {
        self.cut_power();
    }
}

async fn guest(boot: u64, syncs: bool) {
    if boot == 0 {
        shell(&format!("mkfs.ext4 -q -L index {}; mkfs.ext4 -q -L data {}", DRIVES[0], DRIVES[1]));
    }
    // Nothing of the index reaches its disk unasked. The drive is a file on another file system, which forgets the
    // last second's first writes to a block, as a drive's cache would; so entries can outlive their data.
    shell(
        "echo 0 >/proc/sys/vm/dirty_writeback_centisecs; mkdir /run/index /run/data
         mount -L index /run/index; mount -o commit=1 -L data /run/data; truncate -s 32M /run/data/drive",
    );
    let mut spec = Node::spec().switch("--no-rdma").flag("--data-dir", "/run/index").drive("/run/data/drive");
    if !syncs {
        let skip = "strace -D -f --seccomp-bpf -o /dev/null -e trace=fdatasync -e inject=fdatasync:retval=0";
        spec = spec.wrapper(skip.split(' '));
    }
    let node = spec.start();
    let bucket = node.client().bucket("power").with_timeout(PATIENCE);
    let old = |number| (format!("old{number}"), Content::new(number, 100 << number));
    if boot == 0 {
        create_bucket(bucket.client(), bucket.name()).await;
        for (key, content) in (0..OLD_OBJECTS).map(old) {
            content.put(&bucket, &key).await;
        }
    }
    if boot == 0 || !syncs {
        shell("sync");
    }

    for key in 0..KEYS {
        let Some(bytes) = bucket.get(&key.to_string()).await.unwrap() else { continue };
        let seed = Content::identify(&bytes).expect("the bytes of one put").seed;
        assert_eq!(seed as usize % KEYS, key, "another key's bytes");
        println!("found {key} {}", seed / KEYS as u64);
    }
    let mut hits = 0;
    for (key, content) in (0..OLD_OBJECTS).map(old) {
        hits += u64::from(bucket.get(&key).await.unwrap().inspect(|bytes| content.check(bytes)).is_some());
    }
    println!("old {OLD_OBJECTS} {hits}");
    join_all((0..KEYS).map(|key| write_for_ever(&bucket, key, boot * WRITES_PER_BOOT + 1))).await;
}

async fn write_for_ever(bucket: &Bucket, key: usize, first: u64) {
    let mut random = fastrand::Rng::with_seed(first + key as u64);
    for write in first..first + WRITES_PER_BOOT {
        let len = if random.bool() { random.usize(16..8 * KIB) } else { random.usize(65 * KIB..256 * KIB) };
        match random.u8(..4) {
            0 => _ = bucket.delete(&key.to_string()).await.unwrap(),
            _ => _ = Content::new(write * KEYS as u64 + key as u64, len).put(bucket, &key.to_string()).await,
        }
        println!("wrote {key} {write}");
    }
}
