//! A cluster whose nodes and etcd each have a host, and the faults that can befall those nodes.

use std::time::Instant;

use headrace_integration_tests::{Cluster, Etcd, Host, Network, NodeSpec, Process, Workload, wait_until};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill,
    /// SIGTERM, so it hands over first.
    Stop,
    Pause,
    /// From etcd and the other nodes. Clients still reach it, so only fencing keeps it from answering them.
    CutOff,
    Unplug,
    /// From the other nodes alone, so its lease lives on.
    CutOffFromPeers,
}

pub struct Site<'a> {
    pub cluster: Cluster,
    /// These two are in the order of the cluster's nodes.
    pub hosts: Vec<Host>,
    pub faults: Vec<Option<Fault>>,
    etcd_host: Host,
    spec: NodeSpec,
    network: &'a Network,
    started: Instant,
}

impl<'a> Site<'a> {
    pub fn start(network: &'a Network, hosts: Vec<Host>, replicas: u8, spec: NodeSpec) -> Self {
        let etcd_host = network.add_host();
        let specs = hosts.iter().map(|host| named_on(&spec, host));
        let cluster = Cluster::start_with(Etcd::start_on(&etcd_host), replicas, specs);
        Self { cluster, faults: vec![None; hosts.len()], hosts, etcd_host, spec, network, started: Instant::now() }
    }

    pub fn inflict(&mut self, fault: Fault, victim: usize) {
        self.note_on(&format!("{fault:?}"), victim);
        self.faults[victim] = Some(fault);
        let (node, host, peers) =
            (&mut self.cluster.nodes[victim], &self.hosts[victim], self.hosts.iter().map(Host::ip));
        match fault {
            Fault::Kill => node.kill(),
            Fault::Stop => assert!(node.terminate().success(), "SIGTERM is a clean stop"),
            Fault::Pause => node.pause(),
            Fault::CutOff => host.cut_off_from(peers.chain([self.etcd_host.ip()])),
            Fault::CutOffFromPeers => host.cut_off_from(peers),
            Fault::Unplug => host.unplug(),
        }
    }

    pub fn heal(&mut self, victim: usize) {
        let Some(fault) = self.faults[victim].take() else { return };
        self.note_on("heal", victim);
        match fault {
            Fault::Kill | Fault::Stop => self.restart(victim),
            Fault::Pause => self.cluster.nodes[victim].resume(),
            Fault::CutOff | Fault::CutOffFromPeers | Fault::Unplug => self.hosts[victim].heal(),
        }
    }

    pub fn heal_all(&mut self) {
        (0..self.hosts.len()).for_each(|victim| self.heal(victim));
    }

    /// As a supervisor would: a node gives up on an etcd that a loaded machine keeps silent for a whole lease.
    fn restart(&mut self, victim: usize) {
        let node = &mut self.cluster.nodes[victim];
        wait_until("the node starts", || {
            node.respawn();
            (node.outcome().is_some() || !node.log().contains("needs etcd to start")).then_some(())
        });
        node.wait_until_serving();
    }

    /// Puts [`Workload::ask_directly`] to each node that clients can reach.
    pub fn ask_directly(&self, workload: &Workload) {
        for (node, fault) in self.cluster.nodes.iter().zip(&self.faults) {
            if matches!(fault, None | Some(Fault::CutOff | Fault::CutOffFromPeers)) {
                workload.ask_directly(node);
            }
        }
    }

    pub fn join(&mut self) {
        let host = self.network.add_host();
        self.cluster.join(named_on(&self.spec, &host));
        self.hosts.push(host);
        self.faults.push(None);
        self.note_on("joined", self.hosts.len() - 1);
    }

    /// Kills a node, erases its folder and drive, and waits until it has been refilled.
    pub fn return_blank(&mut self, victim: usize) {
        self.note_on("erase", victim);
        self.cluster.nodes[victim].kill();
        std::fs::remove_dir_all(self.cluster.nodes[victim].data_dir()).unwrap();
        self.restart(victim);
        self.cluster.wait_until_at_rest();
    }

    /// Drains a node while `meanwhile` runs, and destroys it once the command says that it may go.
    pub fn drain(&mut self, leaver: usize, flags: &[&str], meanwhile: impl FnOnce(&mut Self)) {
        self.note_on("drain", leaver);
        let cli = self.cluster.cli();
        let mut drain =
            Process::spawn("drain", cli.command(&[&["node", "drain", self.hosts[leaver].ip()], flags].concat()));
        meanwhile(self);
        assert!(drain.wait().success());
        self.note_on("drained", leaver);
        drop((self.cluster.nodes.remove(leaver), self.hosts.remove(leaver), self.faults.remove(leaver)));
        self.cluster.wait_until_at_rest();
    }

    pub fn note(&self, event: &str) {
        println!("{:6.1} s: {event}", self.started.elapsed().as_secs_f32());
    }

    fn note_on(&self, event: &str, host: usize) {
        self.note(&format!("{event} {}", self.hosts[host].ip()));
    }
}

fn named_on(spec: &NodeSpec, host: &Host) -> NodeSpec {
    spec.clone().on(host).flag("--name", host.ip())
}
