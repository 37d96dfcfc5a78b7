//! The gRPC services of a cluster's member: `Peer` for other nodes, and `Membership` for operators.

use std::sync::Arc;

use headrace_proto::{
    Error, NodeId,
    grpc::{
        DrainRequest, Empty, NodeRef, Parcel, RefillRequest, ReplicasRequest, membership_server, peer_server::Peer,
    },
};
use serde::de::DeserializeOwned;
use tonic::{Request, Response, Result, Streaming};

use super::{
    driver::Event,
    holdings,
    links::{parcel, read_body},
    membership::Membership,
};
use crate::control::Service;

impl Service {
    fn open_as_member<T>(&self, request: Request<T>) -> Result<(&Arc<Membership>, T)> {
        let message = self.open_as_admin(request)?;
        Ok((self.0.cluster.membership()?, message))
    }

    fn unpack<T: DeserializeOwned>(&self, request: Request<Parcel>) -> Result<(&Arc<Membership>, T)> {
        let (membership, parcel) = self.open_as_member(request)?;
        Ok((membership, read_body(self.body_of(&parcel)?)?))
    }

    fn body_of<'a>(&self, parcel: &'a Parcel) -> Result<&'a [u8], Error> {
        let is_mine = parcel.to.parse() == Ok(self.0.id);
        is_mine.then_some(&parcel.body[..]).ok_or_else(|| Error::unavailable("another node has taken its address"))
    }
}

#[tonic::async_trait]
impl Peer for Service {
    async fn exchange(&self, request: Request<Streaming<Parcel>>) -> Result<Response<Empty>> {
        let (metadata, extensions, mut parcels) = request.into_parts();
        let (caller, ()) = self.open(Request::from_parts(metadata, extensions, ()))?;
        let receive = async {
            // Checked for each message, so that revoking a token ends its stream.
            self.require_admin(&caller)?;
            let membership = self.0.cluster.membership()?;
            while let Some(parcel) = parcels.message().await? {
                self.require_admin(&caller)?;
                membership.tell(Event::Message(read_body(self.body_of(&parcel)?)?)).await;
            }
            Ok(Empty {}.into())
        };
        tokio::select! {
            ended = receive => ended,
            () = self.0.stopped() => Ok(Empty {}.into()),
        }
    }

    async fn sync(&self, request: Request<Parcel>) -> Result<Response<Parcel>> {
        let (membership, theirs) = self.unpack(request)?;
        Ok(parcel(NodeId::default(), &membership.answer_sync(theirs).await?).into())
    }

    async fn list_holdings(&self, request: Request<Parcel>) -> Result<Response<Parcel>> {
        let (membership, listing) = self.unpack(request)?;
        Ok(parcel(NodeId::default(), &membership.list_for_newcomer(listing).await?).into())
    }

    async fn take_holdings(&self, request: Request<Parcel>) -> Result<Response<Empty>> {
        let (_, (source, page)) = self.unpack(request)?;
        holdings::take(&self.0, source, page).await?;
        Ok(Empty {}.into())
    }
}

#[tonic::async_trait]
impl membership_server::Membership for Service {
    async fn drain(&self, request: Request<DrainRequest>) -> Result<Response<Empty>> {
        let (membership, DrainRequest { id, force }) = self.open_as_member(request)?;
        membership.drain(id.parse()?, force).await?;
        Ok(Empty {}.into())
    }

    async fn cancel_drain(&self, request: Request<NodeRef>) -> Result<Response<Empty>> {
        let (membership, NodeRef { id }) = self.open_as_member(request)?;
        membership.cancel_drain(id.parse()?).await?;
        Ok(Empty {}.into())
    }

    async fn forget(&self, request: Request<NodeRef>) -> Result<Response<Empty>> {
        let (membership, NodeRef { id }) = self.open_as_member(request)?;
        membership.forget(id.parse()?).await?;
        Ok(Empty {}.into())
    }

    async fn set_replicas(&self, request: Request<ReplicasRequest>) -> Result<Response<Empty>> {
        let (membership, ReplicasRequest { replicas, force }) = self.open_as_member(request)?;
        membership.set_replicas(replicas, force).await?;
        Ok(Empty {}.into())
    }

    async fn refill_etcd(&self, request: Request<RefillRequest>) -> Result<Response<Empty>> {
        let (membership, RefillRequest { forget }) = self.open_as_member(request)?;
        membership.refill_etcd(forget.iter().map(|id| id.parse()).collect::<Result<_, Error>>()?).await?;
        Ok(Empty {}.into())
    }
}
