//! Opens a TCP connection to a node's data port.

use std::io;

use headrace_fabric::socket;
use headrace_proto::{Error, Result, grpc::Session};
use tokio::net::TcpStream;

use super::{Link, stream};
use crate::buffers::FreshMemory;

pub(crate) async fn connect(host: &str, session: &Session, fresh: FreshMemory) -> Result<Link> {
    let address = format!("{host}:{}", session.data_port);
    let unreachable = |error: io::Error| Error::unavailable(format!("cannot reach its data port {address}: {error}"));
    let stream = TcpStream::connect(&address).await.map_err(unreachable)?;
    socket::tune_tcp(&stream).map_err(unreachable)?;
    stream::start(stream, session, fresh, None)
}
