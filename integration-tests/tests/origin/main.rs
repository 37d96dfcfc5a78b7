//! Read-through buckets, and control over what stays cached.

mod cluster;
mod create;
mod faults;
mod files;
mod freshness;
mod listing;
mod reading;
mod retention;

use headrace::{Bucket, BucketInfo};
use headrace_integration_tests::{
    Content, Node, create_bucket_with,
    origins::{Web, node_spec},
};

/// A node, a web server, and the bucket `web` between them.
struct Site {
    node: Node,
    web: Web,
    bucket: Bucket,
}

impl Site {
    async fn start() -> Self {
        Self::with(|_| ()).await
    }

    async fn with(change: impl FnOnce(&mut BucketInfo)) -> Self {
        Self::on(node_spec().start(), change).await
    }

    async fn on(node: Node, change: impl FnOnce(&mut BucketInfo)) -> Self {
        let web = Web::start();
        let mut settings = web.settings("web");
        change(&mut settings);
        let bucket = create_bucket_with(&node.client(), settings).await;
        web.take_requests();
        Self { node, web, bucket }
    }

    /// Stores new content at the origin.
    fn publish(&self, key: &str, seed: u64, len: usize) -> Content {
        let content = Content::new(seed, len);
        self.web.put(key, content.bytes());
        content
    }
}
