//! `headrace doctor`.

use headrace_integration_tests::{Certificate, Cli, Node, assert_mentions};
use serde_json::Value;

/// Whether each check is a problem, and what it says. The exit code depends on the machine.
fn examine(node: &Node) -> impl Fn(&str) -> (bool, String) + use<> {
    let output = Cli::default().with_config(&node.config()).run(&["doctor", "--json"]);
    let report = output.json();
    output.exited(if report["problems"] == 0 { 0 } else { 2 });
    move |check| {
        let findings = report["nodes"][0]["findings"].as_array().unwrap();
        let finding: &Value = findings.iter().find(|finding| finding["check"] == check).expect(check);
        (finding["is_problem"].as_bool().unwrap(), finding["detail"].as_str().unwrap().into())
    }
}

#[tokio::test]
async fn every_check_is_reported_and_the_transfers_are_real() {
    let node = Node::spec().switch("--no-rdma").start();
    let finding = examine(&node);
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
    let (is_problem, detail) = examine(&Node::spec().tls(&certificate).start())("certificate");
    assert!(is_problem);
    assert_mentions(detail, &["expires", "replace"]);
}
