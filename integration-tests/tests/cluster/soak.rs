//! Three nodes under mixed traffic, random faults, joins, drains and blank returns, for as long as
//! `HEADRACE_TEST_DURATION` says. Nothing may be wrong, stale or hang, only the bucket that overfills the cache may
//! lose objects, and the clients and the node that is never restarted may not grow.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use headrace::{CHUNK_BYTES, Config, Transport};
use headrace_integration_tests::{
    Content, KIB, MIB, Mix, Network, Node, Process, Violation, Workload, block_on, eventually, http_get, seeded,
};

use crate::{
    reserves::Reserve,
    site::{Fault, Site},
};

const CAPACITY_BYTES: usize = 128 * MIB;
/// A shorter run is still warming up after its first quarter, and is allowed four times the slack in memory.
const FULL_RUN: Duration = Duration::from_secs(20 * 60);
/// The longer it runs, the more surely a shared machine stalls, and a cluster whose leases keep lapsing never rests.
const SHORT_RUN_LEASE_SECONDS: u64 = 5;
const FULL_RUN_LEASE_SECONDS: u64 = 15;
const LONGEST_CALM: Duration = Duration::from_secs(8);

/// The first node lives through the whole run. It and the second share the clients' network namespace.
const STEADY: usize = 0;
const FAULTS: [&[Fault]; 3] = [
    &[Fault::Pause],
    &[Fault::Kill, Fault::Stop, Fault::Pause],
    &[Fault::Kill, Fault::Stop, Fault::Pause, Fault::CutOff, Fault::CutOff, Fault::Unplug, Fault::CutOffFromPeers],
];

/// Stays within its share of the drives, so it may lose nothing.
const KEPT: Mix = Mix {
    bucket: "kept",
    callers: 6,
    longest_pause: Duration::from_millis(300),
    step_timeout: Duration::from_secs(3),
    ..Mix::BRISK
};
/// Holds about twice as much as fits.
const EVICTED: Mix = Mix {
    bucket: "evicted",
    keys: 256,
    len: |random| match random.u8(..64) {
        0..2 => random.usize(4 * CHUNK_BYTES..5 * CHUNK_BYTES),
        2..8 => random.usize(CHUNK_BYTES - KIB..3 * CHUNK_BYTES),
        8..32 => random.usize(..MIB),
        _ => (Mix::BRISK.len)(random),
    },
    callers: 4,
    longest_pause: Duration::from_millis(1500),
    ..KEPT
};
const IMMUTABLE: Mix = Mix { bucket: "immutable", immutable: true, callers: 2, ..KEPT };

/// RocksDB fills one write buffer of 24 MiB in about as long as a whole run takes.
const MEMORY_SLACK_BYTES: usize = 24 * MIB;
/// Clients open further flows under load, and nodes close idle links to each other.
const FILE_SLACK: usize = 16;

#[test]
fn nothing_goes_wrong_and_nothing_grows() {
    Network::isolated(|network| {
        let text = std::env::var("HEADRACE_TEST_DURATION").unwrap_or("20s".into());
        let duration = humantime::parse_duration(text.trim()).expect("a duration such as 90s or 30m");
        let hosts = vec![network.add_neighbour(), network.add_neighbour(), network.add_host()];
        let is_full = duration >= FULL_RUN;
        let lease = if is_full { FULL_RUN_LEASE_SECONDS } else { SHORT_RUN_LEASE_SECONDS };
        let spec = Node::spec().flag("--lease", format!("{lease}s")).flag("--fence", format!("{}s", lease / 5 + 2));
        let mut site = Site::start(network, hosts, 2, spec.flag("--capacity", CAPACITY_BYTES));
        // A takeover takes about two leases.
        let longest_fault = Duration::from_secs(3 * lease).min(duration / 2);
        let (mut random, clients) = (seeded(), [Transport::Auto, Transport::Tcp].map(|it| config(&site, it)));
        let workloads = [KEPT, EVICTED, IMMUTABLE].map(|mix| Workload::start_with(mix, &clients, &mut random));
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let mut reserves = runtime.block_on(Reserve::of_each_kind(&site.cluster));
        warm_up(&workloads[1]);

        let (end, mut samples) = (Instant::now() + duration, Vec::new());
        while Instant::now() < end || samples.len() < 2 {
            disturb(&mut site, &workloads[0], longest_fault, &mut random);
            site.cluster.wait_until_at_rest();
            change_members(&mut site, samples.len(), || {
                for reserve in &mut reserves {
                    runtime.block_on(reserve.check());
                    runtime.block_on(reserve.turn_over());
                }
            });
            workloads[0].read_every_key();
            workloads.iter().for_each(|workload| workload.wait_for_writes(3));
            let sample = Sample::take(&site.cluster.nodes[STEADY], &workloads, LONGEST_CALM.min(duration / 10));
            site.note(&format!("at rest: {sample}"));
            samples.push(sample);
        }

        let [kept, evicted, immutable] = workloads.map(Workload::finish);
        kept.check();
        evicted.check_but_for(|violation| matches!(violation, Violation::Lost { .. }));
        // Its puts differ, which such a bucket does not expect, so it owes only the bytes of one of them.
        immutable.check_but_for(|violation| !matches!(violation, Violation::Wrong { .. }));
        check_coverage(&site.cluster.nodes[STEADY]);
        assert_eq!(growth(&samples, is_full), [""; 0]);
    });
}

fn config(site: &Site, transport: Transport) -> Config {
    let mut config = site.cluster.config();
    (config.transport, config.flows) = (transport, 2);
    config
}

/// Fills the drives, so that eviction goes on from the start, and touches all of each client's pool for results.
fn warm_up(workload: &Workload) {
    let filler = Content::new(0, CHUNK_BYTES).bytes();
    workload.on_each_client(async |client, bucket| {
        let count = 3 * CAPACITY_BYTES / 4 / CHUNK_BYTES;
        let keys: Vec<_> = (0..count).map(|number| format!("filler/{client}/{number}")).collect();
        for key in &keys {
            eventually("the drives are filled", async || bucket.put(key, filler.clone()).await.is_ok()).await;
        }
        bucket.get_many(&keys).await;
    });
}

/// Inflicts one or two faults on nodes, or one on etcd, or both, and heals them.
fn disturb(site: &mut Site, workload: &Workload, longest: Duration, random: &mut fastrand::Rng) {
    let etcd_fault = random.choice([None, None, None, None, Some(Fault::Pause), Some(Fault::Kill)]).flatten();
    match etcd_fault {
        Some(Fault::Pause) => site.cluster.etcd.pause(),
        Some(_) => site.cluster.etcd.kill(),
        None => {}
    }
    etcd_fault.inspect(|fault| site.note(&format!("{fault:?} etcd")));
    let count = random.choice([1, 1, 2]).unwrap() - usize::from(etcd_fault.is_some());
    // The node with most kinds of fault is drawn most often.
    for victim in random.choose_multiple([0, 1, 2, 2], count) {
        if site.faults[victim].is_none() {
            site.inflict(*random.choice(FAULTS[victim]).unwrap(), victim);
        }
    }
    sleep(longest.mul_f64(random.f64()));
    site.ask_directly(workload);
    match etcd_fault {
        Some(Fault::Pause) => site.cluster.etcd.resume(),
        Some(_) => site.cluster.etcd.restart(),
        None => {}
    }
    site.heal_all();
    site.ask_directly(workload);
}

/// In turn, lets a fourth node come and go or erases a node. Calls `use_reserves` after each step.
fn change_members(site: &mut Site, round: usize, mut use_reserves: impl FnMut()) {
    if round.is_multiple_of(2) {
        site.join();
        use_reserves();
        site.cluster.wait_until_at_rest();
        // The overfull bucket does not fit the others, so the drain is forced.
        site.drain(3, &["--force"], |_| use_reserves());
    } else {
        site.return_blank(1 + round / 2 % 2);
    }
    use_reserves();
}

/// Fails if the run has not done what it claims to.
fn check_coverage(node: &Node) {
    let (_, metrics) = block_on(http_get(&node.address(2), "/metrics"));
    for words in [&["evicted_bytes_total"][..], &["transport=\"local\"", "sent"], &["transport=\"tcp\"", "sent"]] {
        let line = metrics.lines().find(|line| !line.starts_with('#') && words.iter().all(|word| line.contains(word)));
        println!("{}", line.filter(|line| !line.ends_with(" 0")).unwrap_or_else(|| panic!("none of {words:?}")));
    }
}

/// The name of each figure in a [`Sample`], its unit, and how much it may grow.
const FIGURES: [(&str, usize, usize); 4] = [
    ("node MiB", MIB, MEMORY_SLACK_BYTES),
    ("node files", 1, FILE_SLACK),
    ("client MiB", MIB, MEMORY_SLACK_BYTES),
    ("client files", 1, FILE_SLACK),
];

struct Sample([usize; FIGURES.len()]);

impl Sample {
    const READINGS: u32 = 16;

    /// The least of each figure over `period`, which leaves out what calls in flight hold.
    fn take(node: &Node, workloads: &[Workload], period: Duration) -> Self {
        let mut least = [usize::MAX; FIGURES.len()];
        for _ in 0..Self::READINGS {
            sleep(period / Self::READINGS);
            let (own_bytes, own_files) = (Process::own_rss_bytes(), Process::own_open_files());
            let recorded_bytes: usize = workloads.iter().map(Workload::recorded_bytes).sum();
            let figures = [node.rss_bytes(), node.open_files(), own_bytes - recorded_bytes, own_files];
            least = std::array::from_fn(|at| least[at].min(figures[at]));
        }
        Self(least)
    }
}

impl std::fmt::Display for Sample {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let figures = FIGURES.iter().zip(self.0).map(|((name, unit, _), value)| format!("{name} {}", value / unit));
        f.write_str(&figures.collect::<Vec<_>>().join(", "))
    }
}

/// The figures whose median in the last quarter of the run is too far above that in the second. The first warms up.
fn growth(samples: &[Sample], is_full_run: bool) -> Vec<&'static str> {
    let quarter = samples.len().div_ceil(4);
    let (early, late) = (&samples[samples.len() / 4..][..quarter], &samples[samples.len() - quarter..]);
    let grown = FIGURES.into_iter().enumerate().filter(|&(at, (name, unit, slack))| {
        let [early, late] = [early, late].map(|samples| {
            let mut values: Vec<_> = samples.iter().map(|sample| sample.0[at]).collect();
            *values.select_nth_unstable(quarter / 2).1
        });
        println!("{name}: from {} to {}", early / unit, late / unit);
        late > early + if unit == MIB && !is_full_run { 4 * slack } else { slack }
    });
    grown.map(|(_, (name, ..))| name).collect()
}

#[test]
fn a_leak_in_each_round_counts_as_growth_but_warming_up_and_spikes_do_not() {
    let run = |figures: fn(usize) -> [usize; 4]| growth(&Vec::from_iter((0..60).map(figures).map(Sample)), true);
    assert_eq!(run(|round| [round * MIB, 9, 9, round]), ["node MiB", "client files"]);
    assert_eq!(run(|round| [9, round, round * MIB, 9]), ["node files", "client MiB"]);
    assert_eq!(run(|round| [round.min(15) * 10 * MIB, if round % 5 == 4 { 99 } else { 9 }, 9, 9]), [""; 0]);
}
