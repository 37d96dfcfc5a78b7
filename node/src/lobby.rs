//! Accepts a port's connections, and bounds those of strangers: peers that have not shown a token or ticket yet.
//!
//! A full lobby does not turn newcomers away, or strangers could lock everyone out by filling it. It evicts the oldest
//! stranger of the address that has the most.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    future::pending,
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use rustix::{
    net::sockopt,
    process::{Resource, getrlimit},
};
use tokio::{
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use crate::telemetry::refusals::Refusal;

/// The most strangers on one port. They never get more than an eighth of the files that the process may open.
const MAX_STRANGERS: u64 = 1024;
/// How long a connection may stay a stranger.
const INTRODUCE_WITHIN: Duration = Duration::from_secs(10);
/// When a job starts, many hosts connect at once. They wait their turn for this long before they evict each other.
const CROWD_GRACE: Duration = Duration::from_secs(1);
/// How long a connection may be silent before TCP checks that its peer still exists.
const KEEPALIVE: Duration = Duration::from_secs(60);

/// Runs `serve` on each connection, in a task that ends early if its visitor is evicted. Never returns.
pub async fn accept<L: Listener, F>(listener: L, serve: impl Fn(L::Socket, Arc<Visitor>) -> F)
where
    F: Future<Output: Send> + Send + 'static,
{
    let capacity = getrlimit(Resource::Nofile).current.map_or(MAX_STRANGERS, |files| (files / 8).min(MAX_STRANGERS));
    let lobby = Arc::new(Lobby::new(capacity as usize));
    loop {
        match listener.next().await {
            Ok((socket, peer)) => {
                let visitor = lobby.enter(peer).await;
                let served = serve(socket, visitor.clone());
                tokio::spawn(async move {
                    let overdue = async {
                        sleep(INTRODUCE_WITHIN).await;
                        if visitor.is_stranger() { visitor.evict() } else { pending().await }
                    };
                    tokio::select! {
                        _ = served => {}
                        () = overdue => {}
                        () = visitor.evicted() => {}
                    }
                });
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection; if files have run out, raise `ulimit -n`");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

pub trait Listener {
    type Socket;

    fn next(&self) -> impl Future<Output = io::Result<(Self::Socket, SocketAddr)>> + Send;
}

impl Listener for TcpListener {
    type Socket = TcpStream;

    async fn next(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let (socket, peer) = self.accept().await?;
        socket.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
        Ok((socket, peer))
    }
}

impl Listener for UnixListener {
    type Socket = UnixStream;

    async fn next(&self) -> io::Result<(UnixStream, SocketAddr)> {
        Ok((self.accept().await?.0, (Ipv4Addr::LOCALHOST, 0).into()))
    }
}

struct Lobby {
    capacity: usize,
    places: Arc<Semaphore>,
    arrivals: AtomicU64,
    /// By address and order of arrival. Those that have been told to leave are not in it.
    strangers: Mutex<HashMap<IpAddr, BTreeMap<u64, Stranger>>>,
}

struct Stranger {
    peer: SocketAddr,
    since: Instant,
    eviction: CancellationToken,
}

impl Lobby {
    fn new(capacity: usize) -> Self {
        Self { capacity, places: Arc::new(Semaphore::new(capacity)), arrivals: 0.into(), strangers: Mutex::default() }
    }

    async fn enter(self: &Arc<Self>, peer: SocketAddr) -> Arc<Visitor> {
        let place = loop {
            let make_room = async { sleep(self.evict_one()).await };
            tokio::select! {
                biased;
                place = tokio::task::unconstrained(self.places.clone().acquire_owned()) => break place.ok(),
                () = make_room => {}
            }
        };
        let (number, eviction) = (self.arrivals.fetch_add(1, Relaxed), CancellationToken::new());
        let stranger = Stranger { peer, since: Instant::now(), eviction: eviction.clone() };
        self.strangers.lock().entry(peer.ip()).or_default().insert(number, stranger);
        Arc::new(Visitor { lobby: self.clone(), peer, number, place: Mutex::new(place), eviction })
    }

    /// Returns how long to wait for a place before trying again.
    fn evict_one(&self) -> Duration {
        let chosen = {
            let strangers = self.strangers.lock();
            let oldest = strangers.values().filter_map(|same| Some((same.len(), same.first_key_value()?)));
            let chosen = oldest.max_by_key(|(count, (number, _))| (*count, Reverse(**number)));
            chosen.map(|(count, (number, stranger))| (count, *number, stranger.peer, stranger.since.elapsed()))
        };
        let Some((count, number, peer, waited)) = chosen else { return CROWD_GRACE };
        if count <= self.capacity / 8 && waited < CROWD_GRACE {
            return CROWD_GRACE - waited;
        }
        if let Some(stranger) = self.remove(peer, number) {
            Refusal::Crowded.note(stranger.peer, "too many connections have not shown a token");
            stranger.eviction.cancel();
        }
        CROWD_GRACE
    }

    fn remove(&self, peer: SocketAddr, number: u64) -> Option<Stranger> {
        let mut strangers = self.strangers.lock();
        let same = strangers.get_mut(&peer.ip())?;
        let removed = same.remove(&number);
        if same.is_empty() {
            strangers.remove(&peer.ip());
        }
        removed
    }
}

/// One connection. It holds a place in the lobby until it is admitted or dropped.
pub struct Visitor {
    lobby: Arc<Lobby>,
    pub peer: SocketAddr,
    number: u64,
    place: Mutex<Option<OwnedSemaphorePermit>>,
    eviction: CancellationToken,
}

impl Visitor {
    /// It has shown a good token or ticket.
    pub fn admit(&self) {
        if let Some(_place) = self.place.lock().take() {
            self.lobby.remove(self.peer, self.number);
        }
    }

    pub fn evict(&self) {
        self.eviction.cancel();
    }

    /// Ends when the connection must close. Whoever holds the socket waits for this.
    pub async fn evicted(&self) {
        self.eviction.cancelled().await;
    }

    fn is_stranger(&self) -> bool {
        self.place.lock().is_some()
    }
}

impl Drop for Visitor {
    fn drop(&mut self) {
        self.lobby.remove(self.peer, self.number);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_full_lobby_evicts_the_oldest_stranger_of_the_busiest_address() {
        let lobby = Arc::new(Lobby::new(4));
        let enter = async |host: u8| lobby.enter(([10, 0, 0, host], 1).into()).await;
        let admitted = enter(2).await;
        admitted.admit();
        let mut inside = vec![enter(1).await, enter(2).await, enter(2).await, enter(2).await];

        let mut newcomer = Box::pin(enter(3));
        assert!(futures::poll!(&mut newcomer).is_pending(), "the evicted socket has not closed yet");
        let evicted = |visitor: &Arc<Visitor>| visitor.evicted().now_or_never().is_some();
        assert_eq!(inside.iter().map(evicted).collect::<Vec<_>>(), [false, true, false, false]);
        assert!(!evicted(&admitted));
        inside.remove(1);
        assert!(newcomer.await.is_stranger());
    }
}
