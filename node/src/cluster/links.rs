//! Reaching other nodes' `Peer` service, and the streams that carry the engine's messages to them.

use std::{collections::HashMap, time::Duration};

use headrace::peer::Channel;
use headrace_cluster::{Message, Timing};
use headrace_proto::{
    Error, Kind, NodeId, Result,
    grpc::{Parcel, peer_client::PeerClient},
    versioned,
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::membership::Membership;

/// Of what nodes send each other. Nothing stored depends on it.
const MESSAGE_VERSION: u8 = 2;
/// Further messages are dropped, and the engine sends them again.
const MAX_QUEUED: usize = 1024;
/// A stream that has been idle for this long is closed, so that a quiet node keeps few connections.
const IDLE_LIMIT: Duration = Duration::from_secs(30);
const REFUSAL_PAUSE: Duration = Duration::from_secs(5);

pub fn parcel(to: NodeId, body: &impl Serialize) -> Parcel {
    Parcel { to: to.to_string(), body: versioned::encode(MESSAGE_VERSION, body) }
}

pub fn read_body<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    versioned::decode(MESSAGE_VERSION, body).map_err(|_| {
        Error::invalid("another node's message is damaged or in an unknown format; run one release on all nodes")
    })
}

impl Membership {
    /// A registration comes first: a node that is back at another address must be reached to settle the map that says so.
    fn address_of(&self, node: NodeId) -> Option<String> {
        let registered = self.view.borrow().registered.get(&node).map(|member| member.address.clone());
        registered.or_else(|| {
            let map = self.map();
            Some(map.member(map.index_of(node)?).address.clone())
        })
    }

    pub fn channel_to(&self, node: NodeId) -> Result<Channel> {
        let address =
            self.address_of(node).ok_or_else(|| Error::unavailable(format!("node {node} is not known here")))?;
        self.peers.channel(&address)
    }
}

#[derive(Default)]
pub struct Links(HashMap<NodeId, mpsc::Sender<Parcel>>);

impl Links {
    pub fn send(&mut self, membership: &Membership, node: NodeId, message: &Message) {
        if self.0.get(&node).is_none_or(mpsc::Sender::is_closed) {
            let Ok(channel) = membership.channel_to(node) else { return };
            let (sender, queue) = mpsc::channel(MAX_QUEUED);
            tokio::spawn(carry(node, channel, queue));
            self.0.retain(|_, link| !link.is_closed());
            self.0.insert(node, sender);
        }
        let _ = self.0[&node].try_send(parcel(node, message));
    }
}

async fn carry(node: NodeId, channel: Channel, mut queue: mpsc::Receiver<Parcel>) {
    // gRPC may hold on to its stream after a failure. With `queue` kept here, the link closes when this task ends.
    let (sender, parcels) = mpsc::channel(MAX_QUEUED);
    let forward = async {
        while let Ok(Some(parcel)) = tokio::time::timeout(IDLE_LIMIT, queue.recv()).await {
            let _ = sender.try_send(parcel);
        }
    };
    let mut peer = PeerClient::new(channel);
    tokio::select! {
        () = forward => {}
        ended = peer.exchange(ReceiverStream::new(parcels)) => match ended.map_err(Error::from) {
            Err(error) if matches!(error.kind(), Kind::Unauthenticated | Kind::Denied) => {
                tracing::error!(%node, "another node refuses this one's token; give all nodes the same --token");
                tokio::time::sleep(REFUSAL_PAUSE).await;
            }
            _ => tokio::time::sleep(Timing::TICK).await,
        },
    }
}
