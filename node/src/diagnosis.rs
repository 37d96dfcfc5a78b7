//! What the node finds about its machine, for `headrace doctor`. Each problem says what it costs and how to fix it.

use std::{collections::BTreeSet, fs, net::IpAddr, path::Path, time::Duration};

use bytesize::ByteSize;
use headrace_fabric::{HUGE_PAGE_BYTES, Pages};
use headrace_proto::{
    grpc::{Finding, MemberStatus},
    unix_ms,
};
use headrace_ring::Workers;
use headrace_store::{DriveState, DriveStats};
use rustix::process::{Resource, getrlimit};

use crate::{node::Node, tls::Tls, topology};

/// Below this share of huge pages, reads cost noticeably more.
const ENOUGH_HUGE_PERCENT: u8 = 90;
const RENEW_WITHIN: Duration = Duration::from_secs(14 * 24 * 3600);

impl Node {
    /// `dialled` is the address at which the client reached the node. Reads sysfs and asks the NICs, so it blocks.
    pub fn diagnose(&self, dialled: IpAddr) -> Vec<Finding> {
        let drives = self.store.stats().drives;
        let drive_nodes = drives.iter().filter_map(|drive| topology::numa_node_of(&drive.path)).collect();
        let mut findings = vec![Finding::fine(
            "io_uring",
            format!("allowed; each worker has a ring, and the node has {}", self.workers.count()),
        )];
        findings.extend(self.machine.findings.iter().cloned());
        findings.extend(drives.iter().map(direct_io));
        findings.extend(self.store.health().err().map(|error| Finding::problem("index", error.message())));
        findings.push(numa(&drive_nodes, &self.rdma.numa_nodes().collect()));
        findings.push(iommu(Path::new("/sys/kernel/iommu_groups")));
        findings.extend(self.rdma.diagnose(dialled));
        findings.push(etcd(self.cluster.status()));
        findings.push(certificate(self.tls.as_ref().map(Tls::expires_ms), unix_ms()));
        findings
    }
}

pub fn pages(pages: Pages, arena_size: ByteSize) -> Finding {
    if !matches!(pages, Pages::Small | Pages::Transparent { percent: ..ENOUGH_HUGE_PERCENT }) {
        return Finding::fine("pages", format!("the arena is on {pages}"));
    }
    let needed = arena_size.as_u64().div_ceil(HUGE_PAGE_BYTES as u64);
    let problem = format!(
        "the arena is on {pages}, so each read costs about twice the CPU; reserve huge pages with \
         `sysctl vm.nr_hugepages={needed}`, or allow transparent ones"
    );
    Finding::problem("pages", problem)
}

pub fn memlock(workers: &Workers, arena_size: ByteSize) -> Finding {
    let Some(error) = workers.unregistered() else {
        return Finding::fine("memlock", format!("all {arena_size} are registered as fixed buffers"));
    };
    let limit = getrlimit(Resource::Memlock).current.map_or("unlimited".into(), |bytes| ByteSize(bytes).to_string());
    let problem = format!(
        "the locked-memory limit is {limit}, so {arena_size} of buffers stay unregistered ({error}) and each \
         read pins its pages, which costs up to twice the CPU; raise it with `ulimit -l unlimited`, \
         LimitMEMLOCK=infinity or CAP_IPC_LOCK, or lower --memory"
    );
    Finding::problem("memlock", problem)
}

/// The store refuses a drive without direct I/O, so one that serves has it.
fn direct_io(DriveStats { path, state, reads, writes, .. }: &DriveStats) -> Finding {
    let replace = "replace it with `headrace drive remove` and `headrace drive add`";
    match (state, reads.errors + writes.errors) {
        (DriveState::Failed | DriveState::Missing, _) => Finding::problem(
            "direct I/O",
            format!("{path:?} has failed or is missing, so its space and objects are lost; {replace}"),
        ),
        (_, 0) => Finding::fine("direct I/O", format!("{path:?} bypasses the page cache")),
        (_, errors) => Finding::problem(
            "direct I/O",
            format!("{path:?} has given {errors} errors, each of which can cost a chunk; {replace}"),
        ),
    }
}

fn numa(drives: &BTreeSet<u32>, nics: &BTreeSet<u32>) -> Finding {
    if !nics.is_empty() && !drives.is_subset(nics) {
        let problem = format!(
            "the drives are on NUMA nodes {drives:?} but the NICs on {nics:?}, so payload crosses the link between \
             sockets, which can cap it below line rate; give each socket a NIC, or use the drives beside one"
        );
        return Finding::problem("NUMA", problem);
    }
    match drives | nics {
        nodes if nodes.is_empty() => Finding::fine("NUMA", "no drive or NIC names a NUMA node"),
        nodes => {
            Finding::fine("NUMA", format!("the arena and workers are beside the devices, on NUMA nodes {nodes:?}"))
        }
    }
}

fn iommu(groups: &Path) -> Finding {
    let modes = fs::read_dir(groups)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|group| fs::read_to_string(group.path().join("type")).ok());
    match modes.map(|mode| mode.starts_with("DMA")).max() {
        None => Finding::fine("IOMMU", "off"),
        Some(false) => Finding::fine("IOMMU", "in passthrough mode"),
        Some(true) => Finding::problem(
            "IOMMU",
            "it translates DMA, so every drive read also maps and unmaps its pages, which costs CPU and throughput; \
             boot with `iommu=pt` if you trust the machine's devices",
        ),
    }
}

fn etcd(member: Option<MemberStatus>) -> Finding {
    match member {
        None => Finding::fine("etcd", "not used: the node runs alone"),
        Some(MemberStatus { fenced: true, .. }) => Finding::problem(
            "etcd",
            "neither etcd nor most nodes confirm this node's map, so it serves no mutable keys; check its network and etcd",
        ),
        Some(MemberStatus { etcd_problem: Some(problem), .. }) => Finding::problem(
            "etcd",
            format!(
                "{problem}; until it is back no node can join or fail over, and no bucket or token can change; check etcd and --etcd"
            ),
        ),
        Some(member) => Finding::fine("etcd", format!("reachable, at map {}", member.epoch)),
    }
}

fn certificate(expires_ms: Option<u64>, now_ms: u64) -> Finding {
    let Some(expires_ms) = expires_ms else {
        return Finding::fine("certificate", "none: the node is on loopback or a trusted network");
    };
    let date = humantime::format_rfc3339_seconds(std::time::UNIX_EPOCH + Duration::from_millis(expires_ms));
    if Duration::from_millis(expires_ms.saturating_sub(now_ms)) >= RENEW_WITHIN {
        return Finding::fine("certificate", format!("valid until {date}"));
    }
    Finding::problem(
        "certificate",
        format!("it expires at {date}, after which no client can connect; replace its files, which needs no restart"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_translating_iommu_and_drives_far_from_every_nic_are_problems() {
        let groups = tempfile::tempdir().unwrap();
        for (group, mode, is_problem) in [("0", "identity\n", false), ("1", "DMA-FQ\n", true)] {
            fs::create_dir(groups.path().join(group)).unwrap();
            fs::write(groups.path().join(group).join("type"), mode).unwrap();
            assert_eq!(iommu(groups.path()).is_problem, is_problem);
        }
        assert!(numa(&[0, 1].into(), &[0].into()).is_problem);
        assert!(!numa(&[1].into(), &[0, 1].into()).is_problem && !numa(&[1].into(), &[].into()).is_problem);
    }
}
