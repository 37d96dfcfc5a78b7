//! The gRPC server.

mod admin;
mod cache;
mod connection;

use std::sync::Arc;

use anyhow::Result;
use headrace_proto::grpc::{
    self, admin_server::AdminServer, cache_server::CacheServer, membership_server::MembershipServer,
    peer_server::PeerServer,
};
use tokio::net::TcpListener;
use tonic::{Request, Status, service::Routes};

use crate::{access::Caller, lobby, node::Node};

/// A health check needs no token, and names only a service.
const MAX_HEALTH_REQUEST_BYTES: usize = 1024;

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
    let routes = Routes::new(health.max_decoding_message_size(MAX_HEALTH_REQUEST_BYTES))
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(CacheServer::new(Service(node.clone())))
        .add_service(AdminServer::new(Service(node.clone())))
        .add_service(MembershipServer::new(Service(node.clone())))
        .add_service(PeerServer::new(Service(node.clone())))
        .prepare();
    let serve = |socket, visitor| connection::serve(node.clone(), routes.clone(), socket, visitor);
    tokio::select! {
        () = lobby::accept(listener, serve) => {}
        () = node.stopped() => {}
    }
    Ok(())
}

impl Service {
    /// Every method starts here, with the caller that `connection` has identified.
    pub fn open<T>(&self, mut request: Request<T>) -> Result<(Caller, T), Status> {
        let caller = request.extensions_mut().remove().ok_or_else(|| Status::internal("the call has no caller"))?;
        self.0.check_is_current(&caller)?;
        Ok((caller, request.into_inner()))
    }
}

/// The address at which the client reached this node.
fn dialled<T>(request: &Request<T>) -> std::net::IpAddr {
    request.local_addr().map_or(std::net::Ipv4Addr::UNSPECIFIED.into(), |address| address.ip())
}
