//! `headrace s3-gateway`, which lets S3 clients read from Headrace, and `headrace s3-credentials`.

mod access;
mod controls;
mod download;
mod memory;
mod service;

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use arc_swap::ArcSwap;
use clap::{Args, builder::BoolishValueParser};
use headrace::{Client, peer::tls};
use hyper::{Method, Request, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use s3s::{
    config::{S3Config, StaticConfigProvider},
    s3_error,
    service::{S3Service, S3ServiceBuilder},
};
use serde_json::json;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::Semaphore,
};
use tokio_rustls::TlsAcceptor;

use self::{access::Keys, memory::Memory, service::Service};
use crate::{
    Outcome,
    interrupt::interruptible,
    output::{self, Output},
};

/// Further connections wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 4096;
/// A client that sends no request, or takes no byte, for this long loses its connection and the memory behind it.
const STALL: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Gateway {
    /// Where S3 clients connect. Port 0 picks a free one
    #[arg(long, env = "HEADRACE_S3_LISTEN", value_name = "IP:PORT", default_value = "127.0.0.1:7480")]
    listen: SocketAddr,
    /// Serve HTTPS with this PEM certificate. It is read again whenever it changes
    #[arg(long, env = "HEADRACE_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, as PEM
    #[arg(long, env = "HEADRACE_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Allow plain HTTP off loopback
    #[arg(long, env = "HEADRACE_TRUSTED_NETWORK", value_parser = BoolishValueParser::new())]
    trusted_network: bool,
}

impl Gateway {
    pub async fn run(self, client: &Client, output: Output) -> Result<Outcome> {
        let certificate = self.tls_cert.zip(self.tls_key).map(|(cert, key)| follow(cert, key, output)).transpose()?;
        ensure!(
            self.listen.ip().is_loopback() || certificate.is_some() || self.trusted_network,
            "listening on {} would send objects over the network unencrypted; pass --tls-cert and --tls-key, or --trusted-network",
            self.listen
        );
        let keys = Keys::new(client.clone()).await.context("the gateway needs a token that may read every bucket")?;
        let memory = Memory::new();
        let mut builder = S3ServiceBuilder::new(Service::new(client.clone(), keys.clone(), memory.clone()));
        builder.set_auth(keys.clone());
        builder.set_access(keys);
        builder.set_validation(access::AnyName);
        let mut config = S3Config::default();
        // boto3 presigns URLs this way unless it is told otherwise.
        config.enable_sig_v2 = true;
        builder.set_config(Arc::new(StaticConfigProvider::new(config.into())));

        crate::open_files::raise_limit();
        let listener = TcpListener::bind(self.listen).await;
        let listener = listener.with_context(|| format!("cannot listen on {}; pick another --listen", self.listen))?;
        headrace::peer::tune_before_handshake(&listener, self.listen.ip());
        output::print(&format!("listening on {}\n", listener.local_addr()?))?;
        interruptible(accept(listener, builder.build(), memory, certificate, output)).await
    }
}

fn follow(cert: PathBuf, key: PathBuf, output: Output) -> Result<Arc<ArcSwap<TlsAcceptor>>> {
    let files = vec![cert.clone(), key.clone()];
    let load = move || {
        let config = tls::server_config(tls::read_certificates(&cert)?, &cert, &key)?;
        anyhow::Ok(TlsAcceptor::from(Arc::new(config)))
    };
    Ok(tls::follow(load()?, files, load, move |news| news.err().into_iter().for_each(|problem| output.warn(problem)))?)
}

async fn accept(
    listener: TcpListener,
    service: S3Service,
    memory: Memory,
    certificate: Option<Arc<ArcSwap<TlsAcceptor>>>,
    output: Output,
) -> Result<Outcome> {
    let seats = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let seat = seats.clone().acquire_owned().await?;
        let socket = match listener.accept().await {
            Ok((socket, _)) => socket,
            Err(error) => {
                output.warn(&format!("cannot accept a connection ({error}); if files have run out, raise `ulimit -n`"));
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let (service, tls) = (service.clone(), certificate.as_ref().map(|certificate| certificate.load_full()));
        let memory = memory.clone();
        // Whatever ends a connection, its client sees it, and nothing is left to do here.
        tokio::spawn(async move {
            let _seat = seat;
            tune(&socket)?;
            let socket = memory.watch(socket);
            match tls {
                Some(tls) => converse(tokio::time::timeout(STALL, tls.accept(socket)).await??, service).await,
                None => converse(socket, service).await,
            }
        });
    }
}

fn tune(socket: &TcpStream) -> Result<()> {
    headrace::peer::tune_tcp(socket)?;
    Ok(rustix::net::sockopt::set_tcp_user_timeout(socket, STALL.as_millis() as u32)?)
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin, service: S3Service) -> Result<()> {
    // Refused here, because s3s reads a form upload into memory before it checks who sent it.
    let service = service_fn(|request: Request<Incoming>| {
        let service = service.clone();
        async move {
            if [Method::GET, Method::HEAD].contains(request.method()) {
                return service.call(request.map(Into::into)).await.map(|response| response.map(controls::unmark));
            }
            let refusal = s3_error!(AccessDenied, "This gateway is read-only; write with Headrace's CLI or SDK");
            Ok(refusal.to_http_response().expect("a fixed error always encodes"))
        }
    });
    let mut http = http1::Builder::new();
    Ok(http.timer(TokioTimer::new()).header_read_timeout(STALL).serve_connection(TokioIo::new(stream), service).await?)
}

pub async fn print_credentials(client: &Client, output: Output) -> Result<Outcome> {
    let found = client.s3_credentials(None).await?;
    let (id, secret) = (found.access_key, found.secret_key);
    let text = || format!("export AWS_ACCESS_KEY_ID={id}\nexport AWS_SECRET_ACCESS_KEY={secret}\n");
    output.show(&json!({ "access_key_id": id, "secret_access_key": secret }), text)?;
    Ok(Outcome::Done)
}
