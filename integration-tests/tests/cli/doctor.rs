//! `headrace doctor`.

use headrace_integration_tests::{Certificate, Node, assert_mentions};

#[tokio::test]
async fn every_check_is_reported_and_the_transfers_are_real() {
    let node = Node::spec().switch("--no-rdma").start();
    let finding = node.cli().doctor();
    for check in ["memlock", "pages", "NUMA", "IOMMU"] {
        assert!(!finding(check).1.is_empty());
    }
    for check in ["io_uring", "direct I/O", "GID and MTU", "etcd", "certificate", "rdma", "local", "tcp"] {
        assert!(!finding(check).0, "{:?}", finding(check));
    }
    assert_mentions(finding("rdma").1, &["not available"]);
    assert!(node.status().await.drives[0].written_bytes >= 2 << 20, "one transfer each for local and TCP");
    assert!(node.client().list_buckets().await.unwrap().is_empty());
}

#[test]
fn a_certificate_that_expires_soon_is_a_problem() {
    let certificate = Certificate::authority().issue(&["127.0.0.1"], 3);
    let (is_problem, detail) = Node::spec().tls(&certificate).start().cli().doctor()("certificate");
    assert!(is_problem);
    assert_mentions(detail, &["expires", "replace"]);
}
