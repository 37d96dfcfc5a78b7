//! gRPC channels that carry the token and notice a silent node.

use std::time::Duration;

use headrace_proto::{Error, Kind, Result, frame::TraceContext};
use hyper_util::rt::TokioIo;
use tokio::time::Instant;
use tonic::{
    Request, Response, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Endpoint,
};

use crate::{config::Address, dial::Dialler, link::SILENCE, telemetry::Span};

/// A channel to one node, for any of its services.
pub type Channel = InterceptedService<tonic::transport::Channel, Credentials>;

#[derive(Clone)]
pub struct Credentials(Option<AsciiMetadataValue>);

impl Credentials {
    pub(crate) fn new(token: Option<String>) -> Result<Self> {
        let header = |token| {
            let mut header = AsciiMetadataValue::try_from(format!("Bearer {token}"))?;
            header.set_sensitive(true);
            Ok::<_, tonic::metadata::errors::InvalidMetadataValue>(header)
        };
        let header = token.map(header).transpose();
        header.map(Self).map_err(|_| Error::invalid("the token holds a control character; check HEADRACE_TOKEN"))
    }

    /// Connects on first use, and again after a failure.
    pub(crate) fn channel(&self, dialler: &Dialler, address: &Address) -> Channel {
        let target = (dialler.clone(), address.clone());
        let dial = move |_| {
            let (dialler, address) = target.clone();
            async move { dialler.control(&address).await.map(TokioIo::new) }
        };
        // The dialler does TLS, so the scheme here decides nothing.
        let channel = Endpoint::from_shared(format!("http://{address}"))
            .expect("an address is a valid authority")
            .connect_timeout(SILENCE)
            .http2_keep_alive_interval(SILENCE / 2)
            .keep_alive_timeout(SILENCE)
            .connect_with_connector_lazy(tower::service_fn(dial));
        InterceptedService::new(channel, self.clone())
    }
}

impl Interceptor for Credentials {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        if let Some(trace) = Span::current() {
            request.metadata_mut().insert(TraceContext::HEADER, trace.to_header().parse().expect("digits and dashes"));
        }
        Ok(request)
    }
}

/// Waits for the reply of the node at `address`.
pub(crate) async fn reply<T>(
    address: &Address,
    deadline: Instant,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T> {
    match tokio::time::timeout_at(deadline, call).await {
        Ok(Ok(response)) => Ok(response.into_inner()),
        Ok(Err(status)) => Err(at(address, status.into())),
        Err(_) => Err(timed_out(address)),
    }
}

/// Names the node in an error that is about reaching it.
pub(crate) fn at(address: &Address, error: Error) -> Error {
    match error.kind() {
        Kind::Unavailable => Error::unavailable(format!("node {address} is unavailable: {error}")),
        _ => error,
    }
}

pub(crate) fn timed_out(address: &Address) -> Error {
    Error::new(
        Kind::TimedOut,
        format!("node {address} did not answer in time; check `headrace status`, or allow a longer timeout"),
    )
}

/// `now + duration`, where a huge duration means a very long time.
pub(crate) fn after(duration: Duration) -> Instant {
    Instant::now() + duration.min(Duration::from_millis(u32::MAX.into()))
}
