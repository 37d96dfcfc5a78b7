//! A node on a machine that misbehaves. Run by `integration-tests/vm/test`, and fails anywhere else.

mod drives;
mod pages;

use headrace::Bucket;
use headrace_integration_tests::{Node, NodeSpec, PATIENCE, create_bucket};

fn spec() -> NodeSpec {
    Node::spec().flag("--capacity", "64MiB").switch("--no-rdma")
}

async fn patient_bucket(node: &Node) -> Bucket {
    create_bucket(&node.client(), "machine").await.with_timeout(PATIENCE)
}
