//! Which NUMA nodes the arena lives on, and which cores the workers are pinned to.

use std::{fs, num::NonZeroUsize, os::unix::fs::MetadataExt, path::Path};

use rustix::thread::{CpuSet, sched_getaffinity};

const MAX_DEFAULT_WORKERS: usize = 16;

/// The NUMA node of the device that is, or holds, `path`.
pub fn numa_node_of(path: &Path) -> Option<u32> {
    let metadata = fs::metadata(path).ok()?;
    let device = if metadata.rdev() != 0 { metadata.rdev() } else { metadata.dev() };
    let block =
        fs::canonicalize(format!("/sys/dev/block/{}:{}", rustix::fs::major(device), rustix::fs::minor(device))).ok()?;
    let read = |file: std::path::PathBuf| fs::read_to_string(file).ok()?.trim().parse().ok();
    block
        .ancestors()
        .find_map(|folder| read(folder.join("numa_node")).or_else(|| read(folder.join("device/numa_node"))))
}

/// A core for each worker, taken in turn from each of `numa_nodes`, or from anywhere if that is empty.
pub fn worker_cores(count: Option<NonZeroUsize>, numa_nodes: &[u32]) -> Vec<Option<usize>> {
    let usable = std::thread::available_parallelism().map_or(1, usize::from);
    let count = count.map_or((usable / 2).clamp(1, MAX_DEFAULT_WORKERS), usize::from);
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let mut cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    // Nodes that share a machine start at different cores. In containers they all have the same process id.
    let host: usize = rustix::system::uname().nodename().to_bytes().iter().map(|&byte| usize::from(byte)).sum();
    let first = (host + std::process::id() as usize) % cores.len().max(1);
    cores.rotate_left(first);
    spread(count, &cores, |core| numa_nodes.iter().position(|&numa_node| is_on(core, numa_node)))
}

pub fn is_on(core: usize, numa_node: u32) -> bool {
    Path::new(&format!("/sys/devices/system/cpu/cpu{core}/node{numa_node}")).exists()
}

/// Cores with a `group` come first, one from each group in turn. Workers beyond the cores are not pinned.
fn spread(count: usize, cores: &[usize], group: impl Fn(usize) -> Option<usize>) -> Vec<Option<usize>> {
    let mut taken = std::collections::HashMap::new();
    let mut ranked: Vec<_> = cores
        .iter()
        .map(|&core| {
            let group = group(core);
            (group.is_none(), *taken.entry(group).and_modify(|turn| *turn += 1).or_insert(0), core)
        })
        .collect();
    ranked.sort_unstable();
    (0..count).map(|worker| ranked.get(worker).map(|&(.., core)| core)).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn workers_alternate_between_the_near_sockets_before_using_a_far_one() {
        let socket = |core| Some(core / 2).filter(|&socket| socket != 0);
        let cores = super::spread(7, &[0, 1, 2, 3, 4, 5], socket);
        assert_eq!(cores, [Some(2), Some(4), Some(3), Some(5), Some(0), Some(1), None]);
    }
}
