//! What a get costs each side, in counts that do not need a real NIC. With `--nocapture` this prints them as a table.
//!
//! The NICs' counters give work requests and doorbells. The kernel counts system calls, and calls of Rust's allocator.

use std::{collections::BTreeMap, fs, io::Write, path::Path};

use headrace::{Bucket, Buffer, Client, NicStatus, Transport};
use headrace_integration_tests::{Content, KIB, MIB, Node, binary, create_bucket};

use crate::{Afterwards, DRIVES, client_over, shell, spec_on};

const TRACING: &str = "/sys/kernel/tracing";
const SYSTEM_CALLS: &str = "raw_syscalls/sys_enter";
const ALLOCATIONS: &str = "uprobes/allocation";
/// Each event, and what it is counted by.
const EVENTS: [(&str, &str); 2] = [(ALLOCATIONS, "common_pid"), (SYSTEM_CALLS, "common_pid,id.syscall")];

/// One side's counts, by name. Those of system calls start with `sys_`.
#[derive(Default)]
struct Counts(BTreeMap<String, f64>);

impl Counts {
    fn of(pid: u32, nic: &NicStatus) -> Self {
        let counts = [
            ("requests", nic.posted),
            ("doorbells", nic.doorbells),
            ("completions", nic.completions),
            ("wakeups", nic.wakeups),
        ];
        let mut counts = Self(counts.map(|(name, count)| (name.into(), count as f64)).into());
        for (event, _) in EVENTS {
            // Lines read `{ common_pid: 198, id: sys_read [  0] } hitcount: 1`, or the same without the id.
            for line in fs::read_to_string(format!("{TRACING}/events/{event}/hist")).unwrap().lines() {
                let words: Vec<_> = line.split([' ', ',']).filter(|word| !word.is_empty()).collect();
                if let ["{", _, thread, rest @ .., hits] = &words[..]
                    && Path::new(&format!("/proc/{pid}/task/{thread}")).exists()
                {
                    let name = if event == SYSTEM_CALLS { rest[1] } else { "allocations" };
                    *counts.0.entry(name.into()).or_default() += hits.parse::<f64>().unwrap();
                }
            }
        }
        counts
    }

    fn per_get_since(mut self, before: &Self, gets: usize) -> Self {
        self.0
            .iter_mut()
            .for_each(|(name, count)| *count = (*count - before.0.get(name).unwrap_or(&0.0)) / gets as f64);
        self
    }

    fn sum(&self, prefix: &str) -> f64 {
        self.0.iter().filter(|(name, _)| name.starts_with(prefix)).map(|(_, count)| count).sum()
    }

    fn row(&self) -> String {
        let columns = ["requests", "doorbells", "completions", "wakeups", "sys_", "allocations"];
        let calls = self.0.iter().filter_map(|(name, count)| Some((name.strip_prefix("sys_")?, count)));
        let calls = calls.filter(|(_, count)| **count >= 0.05).map(|(name, count)| format!("{name} {count:.2}"));
        let columns = columns.map(|name| format!("{:.2}", self.sum(name))).join(" | ");
        format!("{columns} | {}", calls.collect::<Vec<_>>().join(", "))
    }
}

/// Sets up a count for each thread and event, which stands still until [`Switch`] starts it.
fn trace() -> Afterwards {
    let programs = [binary("headrace-node"), std::env::current_exe().unwrap()];
    shell(&format!(
        r#"mount -t tracefs tracefs {TRACING}; cd {TRACING}
        for program in {:?} {:?}; do
            # A probe's place is an offset in the file.
            shift=$(objdump -h -j .text "$program" | awk '/\.text/ {{ print "0x" $4 " - 0x" $6 }}')
            for address in $(nm -p "$program" | grep -E '___rust_(alloc|alloc_zeroed|realloc)$' | cut -d' ' -f1); do
                echo "p:allocation $program:$((0x$address - ($shift)))" >>uprobe_events
            done
        done"#,
        programs[0], programs[1]
    ));
    Switch::new("pause").throw();
    Afterwards(
        "cd /sys/kernel/tracing; : >events/uprobes/allocation/trigger; : >events/raw_syscalls/sys_enter/trigger
         : >uprobe_events; cd /; umount /sys/kernel/tracing",
    )
}

/// Made beforehand, so that throwing it adds next to nothing to the counts.
struct Switch([(fs::File, String); 2]);

impl Switch {
    /// `action` is `continue`, `pause` or `clear`.
    fn new(action: &str) -> Self {
        Self(EVENTS.map(|(event, keys)| {
            let trigger = fs::File::options().append(true).open(format!("{TRACING}/events/{event}/trigger"));
            (trigger.unwrap(), format!("hist:keys={keys}:{action}"))
        }))
    }

    fn throw(&mut self) {
        self.0.iter_mut().for_each(|(trigger, order)| trigger.write_all(order.as_bytes()).unwrap());
    }
}

/// Gets the keys into registered memory, as many at a time as there are buffers. Returns the node's and the client's counts.
async fn measure(node: &Node, bucket: &Bucket, keys: &[&str], buffers: &mut Vec<Buffer>) -> [Counts; 2] {
    let read = async || {
        let nics = [node.status().await.nics.remove(0), bucket.client().nics().remove(0)];
        [Counts::of(node.pid(), &nics[0]), Counts::of(std::process::id(), &nics[1])]
    };
    // Or a thread that ends would take its earlier counts out of the difference.
    Switch::new("clear").throw();
    let ([node_before, client_before], len) = (read().await, buffers[0].len());
    let [mut start, mut stop] = ["continue", "pause"].map(Switch::new);
    start.throw();
    for batch in keys.chunks(buffers.len()) {
        let mut keep = |(buffer, found)| {
            assert_eq!(found, Ok(Some(len)));
            buffer
        };
        if let [key] = batch {
            let buffer = buffers.remove(0);
            buffers.push(keep(bucket.get_into(key, buffer).await));
        } else {
            let items = batch.iter().zip(buffers.drain(..)).collect();
            buffers.extend(bucket.get_many_into(items).await.into_iter().map(&mut keep));
        }
    }
    stop.throw();
    let [node_after, client_after] = read().await;
    [node_after.per_get_since(&node_before, keys.len()), client_after.per_get_since(&client_before, keys.len())]
}

#[tokio::test]
async fn a_get_takes_few_work_requests_and_a_batch_shares_its_doorbells() {
    let node = spec_on(&DRIVES).flag("--memory", "128MiB").start();
    // With one link, none is made while gets are counted.
    let mut config = client_over(&node, Transport::Rdma).config().clone();
    config.flows = 1;
    let client = Client::new(config).unwrap();
    let (bucket, mut memory) = (create_bucket(&client, "costs").await, client.allocate(17 * MIB).unwrap());
    let cells = [(4 * KIB, 1, 64), (4 * KIB, 64, 256), (MIB, 16, 32)].map(|(len, depth, objects)| {
        let keys: Vec<_> = (0..objects).map(|number| format!("{len}/{depth}/{number}")).collect();
        (len, depth, keys)
    });
    for (len, _, keys) in &cells {
        let items = keys.iter().map(|key| (key, Content::new(1, *len).bytes())).collect();
        assert!(bucket.put_many(items, Default::default()).await.iter().all(Result::is_ok));
    }

    let _stop = trace();
    println!(
        "\n| get | from | side | work requests | doorbells | completions | wake-ups | system calls | allocations | |"
    );
    for (len, depth, keys) in &cells {
        let mut buffers = (0..*depth).map(|_| memory.split_to(*len)).collect();
        let keys: Vec<_> = keys.iter().map(String::as_str).collect();
        for tier in ["drive", "memory"] {
            let hits_before = node.status().await.memory_hits;
            let [on_node, on_client] = measure(&node, &bucket, &keys, &mut buffers).await;
            for (side, counts) in [("node", &on_node), ("client", &on_client)] {
                println!("| {} KiB x{depth} | {tier} | {side} | {} |", len / KIB, counts.row());
                assert!(
                    ["requests", "sys_", "allocations"].iter().all(|name| counts.sum(name) > 0.0),
                    "nothing was counted"
                );
            }
            let hits = (node.status().await.memory_hits - hits_before) as usize;
            assert_eq!(hits, if tier == "memory" { keys.len() } else { 0 });

            // A request, a transfer and a reply. Heartbeats on a slow machine come on top.
            let both = |name| on_node.sum(name) + on_client.sum(name);
            assert!(both("requests") < if *depth == 64 { 2.0 } else { 4.0 });
            assert!(*depth != 64 || tier == "drive" || both("doorbells") < 0.5);
        }
    }
}
