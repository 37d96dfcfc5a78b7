//! The plain HTTP port for Prometheus and for probes. It takes no token, so every peer stays a stranger.

use std::{convert::Infallible, future::ready, sync::Arc};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Request, Response, StatusCode, body::Incoming, header::CONTENT_TYPE, server::conn::http1, service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use super::Telemetry;
use crate::lobby;

const MAX_REQUEST_BYTES: usize = 16 << 10;
const TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

pub async fn serve(telemetry: Arc<Telemetry>, listener: TcpListener, shows_metrics: bool) {
    let serve = |socket, _| {
        let telemetry = telemetry.clone();
        let service = service_fn(move |request: Request<Incoming>| {
            let (status, body) = answer(&telemetry, request.uri().path(), shows_metrics);
            let response = Response::builder().status(status).header(CONTENT_TYPE, TEXT).body(Full::new(body));
            ready(Ok::<_, Infallible>(response.expect("the header is valid")))
        });
        // One request each: the lobby would close a kept connection under a later scrape.
        let mut http = http1::Builder::new();
        http.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES);
        http.serve_connection(TokioIo::new(socket), service)
    };
    lobby::accept(listener, serve).await;
}

fn answer(telemetry: &Telemetry, path: &str, shows_metrics: bool) -> (StatusCode, Bytes) {
    let answer = match path {
        "/livez" => Ok("alive\n".into()),
        "/readyz" => telemetry.readiness().map(|()| "ready\n".into()),
        "/metrics" if shows_metrics => telemetry.read().map(|reading| reading.text.clone()).ok_or("starting".into()),
        "/metrics" => return (StatusCode::NOT_FOUND, "this node runs with --no-metrics\n".into()),
        _ => return (StatusCode::NOT_FOUND, "this port serves /metrics, /livez and /readyz\n".into()),
    };
    match answer {
        Ok(body) => (StatusCode::OK, body),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, (why + "\n").into()),
    }
}
