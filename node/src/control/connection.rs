//! Serves one gRPC connection. The token is checked here, before a call's body is read, so no method can lack the check.

use std::{collections::HashSet, convert::Infallible, pin::pin, sync::Arc, time::Duration};

use headrace::telemetry::Span;
use headrace_proto::{Error, Result, frame::TraceContext};
use http_body_util::BodyExt;
use hyper::{
    HeaderMap, Request, Response, body::Incoming, header::AUTHORIZATION, server::conn::http2, service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::{net::TcpStream, sync::Semaphore, task::JoinSet};
use tokio_util::either::Either;
use tonic::{
    Code, Status,
    body::Body,
    service::Routes,
    transport::server::{Connected, TcpConnectInfo},
};
use tower::ServiceExt;

use crate::{access::Caller, lobby::Visitor, node::Node, telemetry::refusals::Refusal};

const MAX_CONNECTIONS: usize = 32_768;
const MAX_CALLS: u32 = 256;
/// Health checks need no token, so a connection gets few at a time.
const MAX_HEALTH_CALLS: usize = 4;
const HEALTH: &str = "/grpc.health.v1.Health/";
/// How long a connection outlives a token that it has used: enough to answer the call that revoked it.
const AFTER_REVOCATION: Duration = Duration::from_millis(500);

static CONNECTIONS: Semaphore = Semaphore::const_new(MAX_CONNECTIONS);

struct Connection {
    node: Arc<Node>,
    routes: Routes,
    visitor: Arc<Visitor>,
    addresses: TcpConnectInfo,
    health_calls: Arc<Semaphore>,
    /// The callers that have used it, and a task for each that waits for its revocation.
    callers: Mutex<(HashSet<Caller>, JoinSet<()>)>,
}

pub async fn serve(node: Arc<Node>, routes: Routes, socket: TcpStream, visitor: Arc<Visitor>) -> Option<()> {
    let full = |_: &_| Refusal::Crowded.note(visitor.peer, "the node has too many gRPC connections");
    let _counted = CONNECTIONS.try_acquire().inspect_err(full).ok()?;
    let addresses = socket.connect_info();
    let stream = match &node.tls {
        Some(tls) => Either::Right(tls.accept(socket).await.ok()?),
        None => Either::Left(socket),
    };
    let health_calls = Arc::new(Semaphore::new(MAX_HEALTH_CALLS));
    let connection = Arc::new(Connection {
        node: node.clone(),
        routes,
        visitor,
        addresses,
        health_calls,
        callers: Mutex::default(),
    });
    let service = service_fn(move |request| {
        let connection = connection.clone();
        async move {
            Ok::<_, Infallible>(connection.call(request).await.unwrap_or_else(|error| Status::from(error).into_http()))
        }
    });
    let mut builder = http2::Builder::new(TokioExecutor::new());
    let mut serving = pin!(builder.max_concurrent_streams(MAX_CALLS).serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        ended = &mut serving => return ended.ok(),
        () = node.stopped() => serving.as_mut().graceful_shutdown(),
    }
    serving.await.ok()
}

impl Connection {
    async fn call(&self, mut request: Request<Incoming>) -> Result<Response<Body>> {
        if request.uri().path().starts_with(HEALTH) {
            let turn = self.health_calls.clone().try_acquire_owned();
            let turn = turn.map_err(|_| Error::unavailable("this connection has too many health checks under way"))?;
            let keep_turn = move |frame| {
                let _held = &turn;
                frame
            };
            return Ok(self.route(request).await.map(|body| Body::new(body.map_frame(keep_turn))));
        }
        let caller = self.identify(request.headers()).await?;
        self.admit(&caller);
        request.extensions_mut().insert(caller);
        request.extensions_mut().insert(self.addresses.clone());
        let parent = request.headers().get(TraceContext::HEADER).and_then(|header| header.to_str().ok());
        // Only a client can start a trace here: the nodes' own calls would drown the others.
        let Some(parent) = parent.and_then(TraceContext::from_header) else { return Ok(self.route(request).await) };
        let span = Span::serve(|| request.uri().path().trim_start_matches('/').into(), Some(parent));
        let traced = span.with("rpc.system", "grpc").run(async {
            let response = self.route(request).await;
            let failure = Status::from_header_map(response.headers()).filter(|status| status.code() != Code::Ok);
            failure.map_or(Ok(response), |status| Err(Error::from(status)))
        });
        traced.await
    }

    async fn route(&self, request: Request<Incoming>) -> Response<Body> {
        let Ok(response) = self.routes.clone().oneshot(request).await;
        response
    }

    async fn identify(&self, headers: &HeaderMap) -> Result<Caller> {
        let secret = secret(headers);
        let identify = |catalog: &_| Caller::identify(secret, &self.node.root_token_hash, catalog);
        // A token made a moment ago may not have reached this node yet.
        let catalog = self.node.cluster.catalog_with(|catalog| secret.is_none() || identify(catalog).is_ok()).await?;
        identify(&catalog).inspect_err(|error| Refusal::Token.note(self.visitor.peer, error))
    }

    /// Closing the connection ends the caller's streams, whatever their method, and the RDMA links that hang on them.
    fn admit(&self, caller: &Caller) {
        let (known, watchers) = &mut *self.callers.lock();
        if known.insert(caller.clone()) {
            self.visitor.admit();
            let (node, visitor, caller) = (self.node.clone(), self.visitor.clone(), caller.clone());
            watchers.spawn(async move {
                node.revoked(&caller).await;
                tokio::time::sleep(AFTER_REVOCATION).await;
                visitor.evict();
            });
        }
    }
}

fn secret(headers: &HeaderMap) -> Option<&str> {
    let header = headers.get(AUTHORIZATION)?.to_str().unwrap_or_default();
    let bearer = header.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    Some(bearer.map_or("", |(_, secret)| secret))
}
