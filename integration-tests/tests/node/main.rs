//! A lone node over TCP, and over the same-host transport.

mod access;
mod crashes;
mod damage;
mod eviction;
mod first_calls;
mod frames;
mod gpu;
mod keeping;
mod limits;
mod loans;
mod object_store;
mod resources;
mod startup;
mod strain;
mod telemetry;
mod tls;
mod tokens;
mod transports;

use headrace::Bucket;
use headrace_integration_tests::{Content, KIB, Node, create_bucket};

mod behaviour {
    use headrace_integration_tests::{Node, behaviour_suite};

    behaviour_suite!(Node::spec().flag("--capacity", "1GiB").start().into());
}

mod behaviour_on_the_same_host {
    use headrace::Transport;
    use headrace_integration_tests::{Node, Target, behaviour_suite};

    behaviour_suite!(Target::from(Node::spec().flag("--capacity", "1GiB").start()).over(Transport::Local));
}

/// What [`stock`] stores under the key `kept`.
const KEPT: Content = Content { seed: 42, len: 100 * KIB };

/// Makes the bucket `stock`, with an object that must outlast whatever the test does next.
async fn stock(node: &Node) -> Bucket {
    let bucket = create_bucket(&node.client(), "stock").await;
    KEPT.put(&bucket, "kept").await;
    bucket
}

/// Checks that a new client gets the object of [`stock`].
async fn expect_stock(node: &Node) {
    KEPT.expect_at(&node.client().bucket("stock"), "kept").await;
}
