//! Huge pages that are missing, too few or forbidden.

use headrace_integration_tests::{
    Content, MIB,
    vm::{Afterwards, shell},
};

use crate::{patient_bucket, spec};

/// A field of the process's `smaps_rollup`, in MiB.
fn mapped_mib(pid: u32, field: &str) -> usize {
    let fields = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    let line = fields.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() >> 10
}

#[tokio::test]
async fn a_node_runs_on_the_pages_that_it_can_have_and_says_which() {
    shell(
        "mkdir /run/groups; mount -t cgroup2 groups /run/groups; cd /run/groups
         echo +hugetlb >cgroup.subtree_control; mkdir node",
    );
    let _restore = Afterwards(
        "echo 0 >/proc/sys/vm/nr_hugepages; echo always >/sys/kernel/mm/transparent_hugepage/enabled
         umount --lazy /run/groups",
    );
    // The arena needs 32 pages. A cgroup's limit is only felt when a page is touched, as a bus error.
    for (reserved, limit, transparent, expected) in [
        (0, "max", "never", "small pages"),
        (8, "max", "madvise", "transparent huge pages"),
        (32, "0", "never", "small pages"),
        (32, "16M", "never", "small pages"),
        (32, "max", "never", "2 MiB huge pages"),
    ] {
        println!("{reserved} huge pages, of which the cgroup allows {limit}; transparent ones: {transparent}");
        shell(&format!(
            "echo {reserved} >/proc/sys/vm/nr_hugepages; echo {limit} >/run/groups/node/hugetlb.2MB.max
             echo {transparent} >/sys/kernel/mm/transparent_hugepage/enabled"
        ));
        let enter = ["sh", "-c", "echo $$ >/run/groups/node/cgroup.procs && exec \"$@\"", "sh"];
        let node = spec().wrapper(enter).start();
        let bucket = patient_bucket(&node).await;
        Content::new(1, MIB).put(&bucket, "key").await.expect_at(&bucket, "key").await;

        let status = node.status().await;
        assert!(status.pages.ends_with(expected), "{}", status.pages);
        assert_eq!(mapped_mib(node.pid(), "Private_Hugetlb:"), if expected.starts_with('2') { 64 } else { 0 });
        assert_eq!(mapped_mib(node.pid(), "AnonHugePages:") > 0, expected.starts_with("transparent"));
        if expected == "small pages" {
            assert!(status.warnings.iter().any(|warning| warning.contains("vm.nr_hugepages=32")), "{status:?}");
        }
    }
}
