//! Hosts in network namespaces, on a bridge that reaches nothing else. They vanish with their processes.

use std::{cell::Cell, fs};

use crate::{
    Output, Process, command,
    process::{rerun, unshare},
    wait_until,
};

const SUBNET: &str = "198.51.100";

pub struct Network {
    last_host: Cell<u8>,
}

impl Network {
    /// Runs the calling test again in a network namespace of its own, where `body`, a closure written in it, runs.
    pub fn isolated(body: impl FnOnce(&Self)) {
        rerun(std::any::type_name_of_val(&body), &unshare("--net"), || {
            shell(
                &[],
                &format!("ip link set lo up; ip link add hub up type bridge; ip addr add {SUBNET}.1/24 dev hub"),
            );
            // Otherwise the bridge changes its hardware address as hosts are added.
            shell(&[], "ip link set hub address 02:00:00:00:00:01");
            body(&Self { last_host: Cell::new(1) });
        });
    }

    /// The address of the test itself, and so of its clients.
    pub fn own_ip(&self) -> String {
        format!("{SUBNET}.1")
    }

    /// Limits all that passes between this namespace's processes over TCP to 40 Mb/s.
    pub fn slow_down_loopback(&self) {
        shell(&[], "ip link set lo mtu 1500; tc qdisc add dev lo root tbf rate 40mbit burst 64kb latency 50ms");
    }

    /// Another address in the test's own namespace, where its clients can use the local transport. Other hosts may cut
    /// themselves off from it; it must not be cut off or unplugged itself.
    pub fn add_neighbour(&self) -> Host {
        let ip = format!("{SUBNET}.{}", self.next_number());
        shell(&[], &format!("ip addr add {ip}/24 dev hub"));
        Host { ip, holder: Process::spawn("host", command(["sleep", "infinity"])) }
    }

    fn next_number(&self) -> u8 {
        self.last_host.update(|last| last + 1);
        self.last_host.get()
    }

    pub fn add_host(&self) -> Host {
        let number = self.next_number();
        let holder = Process::spawn("host", command(["unshare", "--net", "sleep", "infinity"]));
        let pid = holder.pid();
        let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).expect("the process runs");
        wait_until("the namespace exists", || (namespace(&pid.to_string()) != namespace("self")).then_some(()));
        shell(&[], &format!("ip link add host{number} up master hub type veth peer name eth0 netns {pid}"));
        let host = Host { ip: format!("{SUBNET}.{number}"), holder };
        host.shell(&format!("ip link set lo up; ip addr add {}/24 dev eth0; ip link set eth0 up", host.ip));
        host
    }
}

/// A network namespace with one link, `eth0`.
pub struct Host {
    ip: String,
    holder: Process,
}

impl Host {
    pub fn ip(&self) -> &str {
        &self.ip
    }

    /// The words that run a program on this host.
    pub fn enter(&self) -> [String; 2] {
        ["nsenter".into(), format!("--net=/proc/{}/ns/net", self.holder.pid())]
    }

    /// Runs shell commands on this host. They must succeed.
    #[track_caller]
    pub fn shell(&self, script: &str) {
        shell(&self.enter(), script);
    }

    /// Silently drops every packet to and from these addresses.
    pub fn cut_off_from<'a>(&self, ips: impl IntoIterator<Item = &'a str>) {
        let ips = ips.into_iter().filter(|ip| *ip != self.ip).collect::<Vec<_>>().join(",");
        self.shell(&format!(
            "nft 'table ip cut {{
                chain in {{ type filter hook input priority 0; ip saddr {{ {ips} }} drop; }}
                chain out {{ type filter hook output priority 0; ip daddr {{ {ips} }} drop; }}
            }}'"
        ));
    }

    pub fn unplug(&self) {
        self.shell("ip link set eth0 down");
    }

    /// Undoes [`Self::cut_off_from`] and [`Self::unplug`].
    pub fn heal(&self) {
        self.shell("nft flush ruleset; ip link set eth0 up");
    }
}

#[track_caller]
fn shell(wrapper: &[String], script: &str) {
    Output::of(command(wrapper).args(["sh", "-ec", script])).exited(0);
}
