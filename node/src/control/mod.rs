//! The gRPC server.

mod admin;
mod cache;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use headrace_proto::grpc::{
    self, admin_server::AdminServer, cache_server::CacheServer, membership_server::MembershipServer,
    peer_server::PeerServer,
};
use tokio::net::TcpListener;
use tonic::{
    Request, Status,
    service::interceptor::InterceptedService,
    transport::{Server, server::TcpIncoming},
};

use crate::{access::Caller, node::Node};

/// How long a connection may be silent before TCP checks that its client still exists.
pub const KEEPALIVE: Duration = Duration::from_secs(60);
const MAX_CALLS_PER_CONNECTION: u32 = 256;

/// The node, as its gRPC services see it.
#[derive(Clone)]
pub struct Service(pub Arc<Node>);

pub async fn serve(node: Arc<Node>, listener: TcpListener) -> Result<()> {
    let (health_reporter, health) = tonic_health::server::health_reporter();
    health_reporter.set_serving::<CacheServer<Service>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(grpc::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let known_caller = {
        let node = node.clone();
        move |request: Request<()>| {
            Caller::identify(secret(&request), &node.root_token_hash, &node.cluster.catalog())?;
            Ok::<_, Status>(request)
        }
    };
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true)).with_keepalive(Some(KEEPALIVE));
    Server::builder()
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
        .add_service(health)
        .add_service(InterceptedService::new(reflection().build_v1()?, known_caller.clone()))
        .add_service(InterceptedService::new(reflection().build_v1alpha()?, known_caller))
        .add_service(CacheServer::new(Service(node.clone())))
        .add_service(AdminServer::new(Service(node.clone())))
        .add_service(MembershipServer::new(Service(node.clone())))
        .add_service(PeerServer::new(Service(node.clone())))
        .serve_with_incoming_shutdown(incoming, node.stopped())
        .await?;
    Ok(())
}

impl Service {
    /// Every method starts here.
    pub async fn open<T: Sync>(&self, request: Request<T>) -> Result<(Caller, T), Status> {
        let identify = |catalog: &_| Caller::identify(secret(&request), &self.0.root_token_hash, catalog);
        // A token made a moment ago may not have reached this node yet.
        let caller = identify(&*self.0.cluster.catalog_with(|catalog| identify(catalog).is_ok()).await?)?;
        Ok((caller, request.into_inner()))
    }
}

fn secret<T>(request: &Request<T>) -> Option<&str> {
    let header = request.metadata().get("authorization")?.to_str().unwrap_or_default();
    Some(
        header
            .split_once(' ')
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map_or("", |(_, secret)| secret),
    )
}
