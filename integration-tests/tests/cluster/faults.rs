//! No wrong, stale or lost object while nodes in network namespaces crash, stall, are cut off, join and drain.
//! `HEADRACE_TEST_ROUNDS` makes the run longer, and `HEADRACE_TEST_SEED` makes it another.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use headrace::BucketInfo;
use headrace_integration_tests::{
    Network, Node, Workload, block_on, create_bucket, create_bucket_with, eventually, runtime, seeded, setting,
};
use headrace_proto::{
    Partition,
    grpc::{LookupRequest, cache_client::CacheClient},
};

use crate::{
    site::{Fault, Site},
    stock::quick_node,
};

/// The faults that the other nodes must get over by themselves.
const OUTAGES: [Fault; 3] = [Fault::Kill, Fault::Pause, Fault::CutOff];
const BRIEF_FAULTS: [Fault; 5] = [Fault::Kill, Fault::Pause, Fault::CutOff, Fault::Unplug, Fault::CutOffFromPeers];

#[test]
fn every_key_stays_right_through_outages_joins_and_drains() {
    Network::isolated(|network| {
        let (mut site, mut random) = (start_site(network, 2), seeded());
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
                site.ask_directly(&workload);
                site.heal(victim);
                site.ask_directly(&workload);
                workload.read_every_key();
                site.cluster.wait_until_at_rest();
            }
            site.join();
            let leaver = random.usize(..site.hosts.len() - 1);
            let stayer = (leaver + random.usize(1..site.hosts.len())) % site.hosts.len();
            site.drain(leaver, &[], |site| {
                sleep(Duration::from_millis(random.u64(..3000)));
                site.inflict(Fault::Kill, stayer);
                site.heal(stayer);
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
        let (mut site, mut random) = (start_site(network, setting("HEADRACE_TEST_REPLICAS", 2) as u8), seeded());
        let workload = Workload::start(&site.cluster.config(), &mut random);
        workload.wait_for_writes(100);
        for _ in 0..16 * setting("HEADRACE_TEST_ROUNDS", 1) {
            let victim = random.usize(..site.hosts.len());
            match site.faults[victim] {
                Some(_) => site.heal(victim),
                None => site.inflict(random.choice(BRIEF_FAULTS).unwrap(), victim),
            }
            sleep(Duration::from_millis(random.u64(..2000)));
            site.ask_directly(&workload);
        }
        site.heal_all();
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
        let mut site = start_site(network, 2);
        let (map, client) = (site.cluster.wait_until_at_rest(), site.cluster.client());
        let runtime = runtime();
        let bucket = runtime.block_on(create_bucket(&client, "fenced"));
        let info = runtime.block_on(bucket.info()).unwrap();
        let owner = map.first_owner(Partition::of_key(info.bucket_id(), "key"));
        let victim = site.cluster.nodes.iter().position(|node| node.endpoint() == owner.address).unwrap();
        let size_at = |node: &Node| {
            let request = node.request(LookupRequest { epoch: 0, bucket: info.id, keys: vec!["key".into()] });
            let reply = block_on(async { CacheClient::new(node.channel()).lookup(request).await });
            let result = reply.map_err(headrace::Error::from)?.into_inner().results.remove(0);
            headrace::Result::<Option<headrace::Head>>::from(result).map(|head| head.map(|head| head.size))
        };
        runtime.block_on(bucket.put("key", "old")).unwrap();
        assert_eq!(size_at(&site.cluster.nodes[victim]), Ok(Some(3)));

        site.inflict(Fault::CutOff, victim);
        site.cluster.nodes[victim].pause();
        runtime.block_on(eventually("another node takes over", async || bucket.put("key", "newer").await.is_ok()));
        site.cluster.nodes[victim].resume();
        let answer = size_at(&site.cluster.nodes[victim]);
        assert!(answer.is_err(), "a node that cannot know the current head answered {answer:?}");
    });
}

#[test]
fn a_stand_in_loses_no_put_that_arrives_while_it_hands_others_over() {
    Network::isolated(|network| {
        let site = Site::start(network, vec![network.add_host(), network.add_host()], 1, quick_node());
        let (runtime, client) = (runtime(), site.cluster.client());
        let settings = BucketInfo { name: "frozen".into(), immutable: true, ..Default::default() };
        let bucket = runtime.block_on(create_bucket_with(&client, settings));
        site.hosts[0].cut_off_from([network.own_ip().as_str()]);

        let mut keys = Vec::new();
        let mut put_more = || {
            let batch: Vec<_> = (keys.len()..).take(8).map(|number| number.to_string()).collect();
            let items = batch.iter().map(|key| (key, "bytes")).collect();
            let stored = runtime.block_on(bucket.put_many(items, Default::default()));
            assert!(stored.iter().all(Result::is_ok), "{stored:?}");
            keys.extend(batch);
        };
        (0..10).for_each(|_| put_more());
        // A new map makes the stand-in hand over, a second later. Each drive that a node gains makes one.
        let drive = site.cluster.nodes[1].home().join("drive");
        std::fs::File::create(&drive).unwrap().set_len(32 << 20).unwrap();
        site.cluster.nodes[1].cli().ok(&["drive", "add", drive.to_str().unwrap(), "--node", site.hosts[1].ip()]);
        let started = Instant::now();
        while started.elapsed() < Duration::from_secs(6) {
            put_more();
        }

        site.hosts[0].heal();
        site.cluster.wait_until_at_rest();
        let found = runtime.block_on(site.cluster.client().bucket("frozen").get_many(&keys));
        let lost: Vec<_> = keys.iter().zip(found).filter(|(_, found)| *found != Ok(Some("bytes".into()))).collect();
        assert_eq!(lost, []);
    });
}

fn start_site(network: &Network, replicas: u8) -> Site<'_> {
    Site::start(network, [(); 3].map(|()| network.add_host()).into(), replicas, quick_node().flag("--capacity", "1GiB"))
}
