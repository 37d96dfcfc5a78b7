//! The service that every client uses: sessions, the map, lookups and listing.

use futures::{StreamExt, future::join_all, stream::BoxStream};
use headrace_proto::{
    BucketId, Error, PROTOCOL_VERSION, check_key,
    grpc::{
        BucketInfo, BucketName, ConnectRdmaRequest, EncodedMap, ListNicsRequest, ListReply, ListRequest, LookupReply,
        LookupRequest, MAX_LOOKUP_KEYS, NicOffer, OpenSessionRequest, RdmaLink, ReleaseReply, ReleaseRequest, Right,
        Session, WatchMapRequest, cache_server::Cache,
    },
};
use tokio_stream::wrappers::{ReceiverStream, WatchStream};
use tonic::{Request, Response, Result};

use super::Service;
use crate::{data::Seat, telemetry::counts};

#[tonic::async_trait]
impl Cache for Service {
    async fn open_session(&self, request: Request<OpenSessionRequest>) -> Result<Response<Session>> {
        let (caller, OpenSessionRequest { protocol_version, rdma_failed }) = self.open(request)?;
        check_protocol(protocol_version)?;
        if rdma_failed {
            counts::fallback();
        }
        let node = &self.0;
        // A full node can only hang up on the data plane, so the client learns why here.
        drop(Seat::take(node.clone())?);
        let ticket = node.tickets.issue(caller)?.to_string();
        Ok(Session { node: node.id.to_string(), ticket, ..node.session_offer.clone() }.into())
    }

    async fn list_nics(&self, request: Request<ListNicsRequest>) -> Result<Response<NicOffer>> {
        let dialled = super::dialled(&request);
        let (_, ListNicsRequest { protocol_version }) = self.open(request)?;
        check_protocol(protocol_version)?;
        Ok(self.0.offer_nics(dialled).into())
    }

    type ConnectRdmaStream = BoxStream<'static, Result<RdmaLink>>;

    async fn connect_rdma(&self, request: Request<ConnectRdmaRequest>) -> Result<Response<Self::ConnectRdmaStream>> {
        let (caller, request) = self.open(request)?;
        check_protocol(request.protocol_version)?;
        let node = self.0.clone();
        let connected = tokio::task::spawn_blocking(move || node.connect_rdma(caller, &request)).await;
        let lifeline = connected.map_err(|_| Error::unavailable("it is stopping"))??;
        Ok(ReceiverStream::new(lifeline).map(Ok).boxed().into())
    }

    type WatchMapStream = BoxStream<'static, Result<EncodedMap>>;

    async fn watch_map(&self, request: Request<WatchMapRequest>) -> Result<Response<Self::WatchMapStream>> {
        let (_, known) = self.open(request)?;
        check_protocol(known.protocol_version.max(1))?;
        let node = self.0.clone();
        let maps = WatchStream::new(node.cluster.watch_map())
            .filter(move |map| std::future::ready(map.epoch > known.epoch || map.cluster.to_string() != known.cluster))
            .map(|map| Ok(EncodedMap { map: map.encode() }))
            .take_until(async move { node.stopped().await });
        Ok(maps.boxed().into())
    }

    async fn get_bucket(&self, request: Request<BucketName>) -> Result<Response<BucketInfo>> {
        let (caller, BucketName { name }) = self.open(request)?;
        let catalog = self.0.cluster.catalog_with(|catalog| catalog.bucket_named(&name).is_ok()).await?;
        caller.require(&catalog, &name, Right::Read)?;
        Ok(catalog.bucket_named(&name)?.clone().into())
    }

    async fn lookup(&self, request: Request<LookupRequest>) -> Result<Response<LookupReply>> {
        let (caller, LookupRequest { epoch, bucket, keys }) = self.open(request)?;
        if keys.len() > MAX_LOOKUP_KEYS {
            return Err(
                Error::invalid(format!("a lookup names {} keys; send at most {MAX_LOOKUP_KEYS}", keys.len())).into()
            );
        }
        let bucket = &self.0.allow(&caller, BucketId(bucket), Right::Read).await?;
        let heads = keys.iter().map(|key| async move {
            check_key(key)?;
            self.0.head_for_client(bucket, key, epoch).await
        });
        let heads = join_all(heads).await;
        counts::lookups(bucket.bucket_id(), heads.iter().flatten().map(Option::is_some));
        Ok(LookupReply { results: heads.into_iter().map(Into::into).collect() }.into())
    }

    async fn list(&self, request: Request<ListRequest>) -> Result<Response<ListReply>> {
        let (caller, request) = self.open(request)?;
        let bucket = self.0.allow(&caller, BucketId(request.bucket), Right::Read).await?;
        Ok(self.0.list(&bucket, request).await?.into())
    }

    async fn release(&self, request: Request<ReleaseRequest>) -> Result<Response<ReleaseReply>> {
        let (caller, request) = self.open(request)?;
        let bucket = self.0.allow(&caller, BucketId(request.bucket), Right::Write).await?;
        self.0.cluster.check_client_map(request.epoch)?;
        Ok(self.0.release(&bucket, request).await?.into())
    }
}

fn check_protocol(version: u32) -> Result<(), Error> {
    if version != PROTOCOL_VERSION {
        let message =
            format!("the client speaks protocol {version} and this node {PROTOCOL_VERSION}; upgrade the older one");
        return Err(Error::invalid(message));
    }
    Ok(())
}
