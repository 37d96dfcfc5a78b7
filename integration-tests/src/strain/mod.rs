//! Clients that stop, links that are slow, nodes that die and load beyond measure, checked alike on every transport.
//!
//! Checks count the memory, files and sockets of their process, so each needs [one of its own](crate::in_own_process).

pub mod load;
pub mod outages;
pub mod stalls;

use std::time::Duration;

use headrace::{Bucket, Client, Config, Error, Kind, Transport};

use crate::{Content, MIB, Node, NodeSpec, PATIENCE};

/// The capacity of a node whose cache a check turns over.
pub const SMALL_CAPACITY: usize = 64 * MIB;
/// How long after its deadline a call may end on a heavily loaded machine. No limit of the SDK's own is between them.
const LATENESS: Duration = Duration::from_secs(15);

/// The nodes to start, how their clients reach them, and how much to ask of them.
pub struct Rig {
    pub spec: NodeSpec,
    pub transport: Transport,
    pub batch_keys: usize,
    pub small_gets: usize,
    pub stalled_clients: usize,
}

impl Rig {
    fn client(&self, mut config: Config) -> Client {
        (config.transport, config.timeout) = (self.transport, PATIENCE);
        Client::new(config).expect("valid settings")
    }
}

/// Writes one and a half times [`SMALL_CAPACITY`] to the bucket, and reads enough of that to fill the memory tier too.
/// It goes by the local transport, which no slow link holds up.
pub async fn turn_over(node: &Node, bucket: &str) {
    let mut config = node.config();
    (config.transport, config.timeout) = (Transport::Local, PATIENCE);
    let (bucket, bytes) = (Client::new(config).expect("valid settings").bucket(bucket), Content::new(0, MIB).bytes());
    let keys: Vec<_> = (0..SMALL_CAPACITY * 3 / 2 / MIB).map(|number| format!("filler-{number}")).collect();
    for key in &keys {
        assert_eq!(bucket.put(key, bytes.clone()).await, Ok(true));
    }
    assert_eq!(bucket.exists(&keys[0]).await, Ok(false), "nothing was evicted");
    // A full tier admits a chunk on its third read.
    for _ in 0..3 {
        assert!(bucket.get_many(&keys[keys.len() / 2..]).await.iter().all(Result::is_ok));
    }
}

/// Stores contents under their seeds, and returns those keys.
async fn put_numbered(bucket: &Bucket, contents: &[Content]) -> Vec<String> {
    let keys: Vec<_> = contents.iter().map(|content| content.seed.to_string()).collect();
    let items = keys.iter().zip(contents).map(|(key, content)| (key, content.bytes())).collect();
    for stored in bucket.put_many(items, Default::default()).await {
        assert_eq!(stored, Ok(true));
    }
    keys
}

fn numbered(count: usize, len: usize) -> Vec<Content> {
    (0..count as u64).map(|seed| Content::new(seed, len)).collect()
}

#[track_caller]
fn expect_passing(error: &Error) {
    assert!(matches!(error.kind(), Kind::TimedOut | Kind::Unavailable | Kind::Unconfirmed), "{error}");
}
