//! No wrong, stale or lost object while nodes in network namespaces crash, stall, are cut off, join and drain.
//! `HEADRACE_TEST_ROUNDS` makes the run longer, and `HEADRACE_TEST_SEED` makes it another.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use headrace_integration_tests::{
    Cluster, Etcd, Host, Network, Node, NodeSpec, Process, Workload, block_on, create_bucket, eventually, runtime,
    seeded, setting,
};
use headrace_proto::{
    Partition,
    grpc::{LookupRequest, cache_client::CacheClient},
};

use crate::stock::quick_node;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    Pause,
    /// From etcd and the other nodes. Clients still reach it, so only fencing keeps it from answering them.
    CutOff,
    Unplug,
    /// From the other nodes alone, so its lease lives on.
    CutOffFromPeers,
}

/// The faults that the other nodes must get over by themselves.
const OUTAGES: [Fault; 3] = [Fault::Kill, Fault::Pause, Fault::CutOff];
const BRIEF_FAULTS: [Fault; 5] = [Fault::Kill, Fault::Pause, Fault::CutOff, Fault::Unplug, Fault::CutOffFromPeers];

#[test]
fn every_key_stays_right_through_outages_joins_and_drains() {
    Network::isolated(|network| {
        let (mut site, mut random) = (Site::start(network, 2), seeded());
        let workload = Workload::start(&site.cluster.config(), &mut random);
        for _ in 0..setting("HEADRACE_TEST_ROUNDS", 1) {
            let mut outages = OUTAGES;
            random.shuffle(&mut outages);
            for fault in outages {
                workload.wait_for_writes(100);
                let victim = random.usize(..site.hosts.len());
                site.inflict(fault, victim);
                // The others take over, and then replace much of what the victim holds.
                workload.read_every_key();
                workload.wait_for_writes(100);
                site.heal(fault, victim);
                workload.read_every_key();
                site.cluster.wait_until_at_rest();
            }
            site.join();
            let leaver = random.usize(..site.hosts.len() - 1);
            let stayer = (leaver + random.usize(1..site.hosts.len())) % site.hosts.len();
            site.drain(leaver, |site| {
                sleep(Duration::from_millis(random.u64(..3000)));
                site.inflict(Fault::Kill, stayer);
                site.heal(Fault::Kill, stayer);
            });
            workload.read_every_key();
        }
        workload.finish().check();
    });
}

/// `HEADRACE_TEST_REPLICAS` may be 1 to 3.
#[test]
fn every_key_stays_right_through_overlapping_faults() {
    Network::isolated(|network| {
        let (mut site, mut random) = (Site::start(network, setting("HEADRACE_TEST_REPLICAS", 2) as u8), seeded());
        let workload = Workload::start(&site.cluster.config(), &mut random);
        workload.wait_for_writes(100);
        let mut faults = [None; 3];
        for _ in 0..16 * setting("HEADRACE_TEST_ROUNDS", 1) {
            let victim = random.usize(..faults.len());
            match faults[victim].take() {
                Some(fault) => site.heal(fault, victim),
                None => site.inflict(*faults[victim].insert(random.choice(BRIEF_FAULTS).unwrap()), victim),
            }
            sleep(Duration::from_millis(random.u64(..2000)));
        }
        for (victim, fault) in faults.into_iter().enumerate() {
            fault.inspect(|&fault| site.heal(fault, victim));
        }
        site.cluster.wait_until_at_rest();
        workload.read_every_key();
        workload.wait_for_writes(100);
        workload.finish().check();
    });
}

/// The SDK soon learns the new map, so this asks the old owner itself, as a client with the old map would.
#[test]
fn an_owner_that_slept_through_its_replacement_serves_no_old_head() {
    Network::isolated(|network| {
        let mut site = Site::start(network, 2);
        let (map, client) = (site.cluster.wait_until_at_rest(), site.cluster.client());
        let runtime = runtime();
        let bucket = runtime.block_on(create_bucket(&client, "fenced"));
        let info = runtime.block_on(bucket.info()).unwrap();
        let owner = map.member(map.owners(Partition::of_key(info.bucket_id(), "key"))[0].member);
        let victim = site.cluster.nodes.iter().position(|node| node.endpoint() == owner.address).unwrap();
        let size_at = |node: &Node| {
            let request = node.request(LookupRequest { epoch: map.epoch, bucket: info.id, keys: vec!["key".into()] });
            let reply = block_on(async { CacheClient::new(node.channel()).lookup(request).await });
            let result = reply.map_err(headrace::Error::from)?.into_inner().results.remove(0);
            headrace::Result::<Option<headrace::Head>>::from(result).map(|head| head.map(|head| head.size))
        };
        runtime.block_on(bucket.put("key", "old")).unwrap();
        assert_eq!(size_at(&site.cluster.nodes[victim]), Ok(Some(3)));

        site.inflict(Fault::CutOff, victim);
        site.inflict(Fault::Pause, victim);
        runtime.block_on(eventually("another node takes over", async || bucket.put("key", "newer").await.is_ok()));
        site.heal(Fault::Pause, victim);
        let answer = size_at(&site.cluster.nodes[victim]);
        assert!(answer.is_err(), "a node that cannot know the current head answered {answer:?}");
    });
}

/// Three nodes and an etcd, each on a host of its own.
struct Site<'a> {
    cluster: Cluster,
    /// In the order of the cluster's nodes.
    hosts: Vec<Host>,
    etcd_host: Host,
    network: &'a Network,
    started: Instant,
}

impl<'a> Site<'a> {
    fn start(network: &'a Network, replicas: u8) -> Self {
        let (etcd_host, hosts) = (network.add_host(), Vec::from([(); 3].map(|()| network.add_host())));
        let cluster = Cluster::start_with(Etcd::start_on(&etcd_host), replicas, hosts.iter().map(spec));
        Self { cluster, hosts, etcd_host, network, started: Instant::now() }
    }

    fn inflict(&mut self, fault: Fault, victim: usize) {
        self.note(&format!("{fault:?}"), victim);
        let (node, host, peers) =
            (&mut self.cluster.nodes[victim], &self.hosts[victim], self.hosts.iter().map(Host::ip));
        match fault {
            Fault::Kill => node.kill(),
            Fault::Pause => node.pause(),
            Fault::CutOff => host.cut_off_from(peers.chain([self.etcd_host.ip()])),
            Fault::CutOffFromPeers => host.cut_off_from(peers),
            Fault::Unplug => host.unplug(),
        }
    }

    fn heal(&mut self, fault: Fault, victim: usize) {
        self.note("heal", victim);
        match fault {
            Fault::Kill => self.cluster.nodes[victim].restart(),
            Fault::Pause => self.cluster.nodes[victim].resume(),
            Fault::CutOff | Fault::CutOffFromPeers | Fault::Unplug => self.hosts[victim].heal(),
        }
    }

    fn join(&mut self) {
        let host = self.network.add_host();
        self.cluster.join(spec(&host));
        self.hosts.push(host);
        self.note("joined", self.hosts.len() - 1);
    }

    /// Drains a node while `meanwhile` runs, and destroys it once the command says that it may go.
    fn drain(&mut self, leaver: usize, meanwhile: impl FnOnce(&mut Self)) {
        self.note("drain", leaver);
        let cli = self.cluster.cli();
        let mut drain = Process::spawn("drain", cli.command(&["node", "drain", self.hosts[leaver].ip()]));
        meanwhile(self);
        assert!(drain.wait().success());
        self.note("drained", leaver);
        drop((self.cluster.nodes.remove(leaver), self.hosts.remove(leaver)));
        self.cluster.wait_until_at_rest();
    }

    fn note(&self, event: &str, host: usize) {
        println!("{:5.1} s: {event} {}", self.started.elapsed().as_secs_f32(), self.hosts[host].ip());
    }
}

fn spec(host: &Host) -> NodeSpec {
    quick_node().on(host).flag("--name", host.ip()).flag("--capacity", "1GiB")
}
