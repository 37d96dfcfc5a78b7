//! Opens TCP connections to nodes. Settings alone decide whether they use TLS, so no node or map can turn it off.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use headrace_fabric::socket::{tune_before_handshake, tune_tcp};
use headrace_proto::{Error, Kind, Result};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, ReadBuf},
    net::{TcpSocket, TcpStream},
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::either::Either;

use crate::{
    Config,
    config::Address,
    tls::{Names, Trust, server_name},
};

/// What every HTTP/2 client sends first.
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// The first byte of TLS's answer to anything but a handshake.
const TLS_ALERT: u8 = 21;
/// How much ciphertext one system call on the data plane may move. rustls alone would read 4 KiB at a time.
const CIPHERTEXT_BYTES: usize = 256 << 10;

pub(crate) type Stream<Plain> = Either<Plain, TlsStream<BufReader<TcpStream>>>;

#[derive(Clone)]
pub(crate) struct Dialler(Option<Arc<Trust>>);

impl Dialler {
    pub fn new(config: &Config, seeds: &[Address]) -> Result<Self> {
        if !config.uses_tls()? {
            return Ok(Self(None));
        }
        let names = match &config.tls_name {
            Some(name) => Names::Only(server_name(name)?),
            None => Names::Dialled {
                endpoints: seeds.iter().map(|seed| server_name(&seed.host)).collect::<Result<_>>()?,
                shared: config.tls_shared_name.as_deref().map(server_name).transpose()?,
            },
        };
        Ok(Self(Some(Arc::new(Trust::new(config.tls_ca.as_deref(), names)?))))
    }

    /// A connection for gRPC. Without TLS, it is returned only once the node has answered in the clear, so that a
    /// client that lacks its TLS settings does not give its token away.
    pub async fn control(&self, address: &Address) -> Result<Stream<Greeted>> {
        let unreachable = |error: io::Error| Error::unavailable(error.to_string());
        let mut socket = connect(address).await.map_err(unreachable)?;
        if let Some(trust) = &self.0 {
            return secure(trust, address, BufReader::new(socket), vec![b"h2".into()]).await.map(Either::Right);
        }
        socket.write_all(PREFACE).await.map_err(unreachable)?;
        let mut first = [0];
        match socket.peek(&mut first).await.map_err(unreachable)? {
            0 => Err(Error::unavailable("it closed the connection")),
            _ if first == [TLS_ALERT] => Err(untrusted(format!(
                "node {address} requires TLS, so the token was not sent; set HEADRACE_TLS_CA to the cluster's CA file, \
                 or use an https:// endpoint if the system trusts that CA"
            ))),
            _ => Ok(Either::Left(Greeted { socket, unskipped: PREFACE.len() })),
        }
    }

    /// A connection for frames.
    pub async fn data(&self, address: &Address) -> Result<Stream<TcpStream>> {
        let unreachable = |error| Error::unavailable(format!("cannot reach its data port {address}: {error}"));
        let socket = connect(address).await.map_err(unreachable)?;
        let Some(trust) = &self.0 else { return Ok(Either::Left(socket)) };
        let mut stream = secure(trust, address, BufReader::with_capacity(CIPHERTEXT_BYTES, socket), Vec::new()).await?;
        stream.get_mut().1.set_buffer_limit(Some(CIPHERTEXT_BYTES));
        Ok(Either::Right(stream))
    }
}

async fn connect(address: &Address) -> io::Result<TcpStream> {
    let socket = match address.to_string().parse::<SocketAddr>() {
        Ok(target) => {
            let socket = if target.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
            tune_before_handshake(&socket, target.ip());
            socket.connect(target).await?
        }
        Err(_) => TcpStream::connect(address.to_string()).await?,
    };
    tune_tcp(&socket).map(|_| socket)
}

async fn secure(
    trust: &Trust,
    address: &Address,
    socket: BufReader<TcpStream>,
    protocols: Vec<Vec<u8>>,
) -> Result<TlsStream<BufReader<TcpStream>>> {
    let check = trust.check_for(&address.host)?;
    let mut config = check.client_config();
    config.alpn_protocols = protocols;
    let handshake = TlsConnector::from(Arc::new(config)).connect(check.names[0].clone(), socket).await;
    handshake.map_err(|error| match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(flaw)) => {
            untrusted(format!("the certificate of node {address} {}", check.authorities.explain(flaw, &check.names)))
        }
        Some(rustls::Error::InvalidMessage(_)) => untrusted(format!(
            "node {address} does not speak TLS, so the token was not sent; give the node --tls-cert and --tls-key, \
             or leave out https:// and the HEADRACE_TLS_* settings"
        )),
        Some(cause) => untrusted(format!("the TLS handshake with node {address} failed: {cause}")),
        None => Error::unavailable(format!("the TLS handshake broke off: {error}")),
    })
}

fn untrusted(message: String) -> Error {
    Error::new(Kind::Untrusted, message)
}

/// A socket that has sent the HTTP/2 preface already, and so leaves out the one that the gRPC stack writes.
pub(crate) struct Greeted {
    socket: TcpStream,
    unskipped: usize,
}

impl AsyncRead for Greeted {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl AsyncWrite for Greeted {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let skipped = self.unskipped.min(bytes.len());
        self.unskipped -= skipped;
        if skipped > 0 { Poll::Ready(Ok(skipped)) } else { Pin::new(&mut self.socket).poll_write(context, bytes) }
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
