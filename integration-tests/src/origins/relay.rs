//! Stands between clients and an HTTP server as a network would.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::Server;

const PIECE_BYTES: usize = 256 << 10;
/// How much unused time the link may catch up on, which makes up for threads that wake late.
const BURST: Duration = Duration::from_millis(5);

pub struct Relay {
    server: Server,
    link: Arc<Link>,
}

struct Link {
    latency: Duration,
    bytes_per_second: f64,
    free_at: Mutex<Instant>,
    gets: AtomicUsize,
    reply_bytes: AtomicUsize,
}

impl Relay {
    /// One that only counts.
    pub fn start(target: &str) -> Self {
        Self::slowed(target, Duration::ZERO, f64::INFINITY)
    }

    /// Delays each request by `latency`, and caps all replies together.
    pub fn slowed(target: &str, latency: Duration, bytes_per_second: f64) -> Self {
        let [gets, reply_bytes] = Default::default();
        let link = Arc::new(Link { latency, bytes_per_second, free_at: Mutex::new(Instant::now()), gets, reply_bytes });
        let (shared, target) = (link.clone(), target.to_owned());
        let server = Server::start(move |client| {
            let server = TcpStream::connect(&target)?;
            server.set_nodelay(true)?;
            thread::scope(|scope| {
                scope.spawn(|| pass(&client, &server, |request| shared.delay(request)));
                pass(&server, &client, |reply| shared.pace(reply.len()))
            })
        });
        Self { server, link }
    }

    pub fn url(&self) -> String {
        self.server.url()
    }

    /// The GET requests, and the bytes of all replies with their headers, since the last call.
    pub fn take_counts(&self) -> (usize, usize) {
        (self.link.gets.swap(0, Relaxed), self.link.reply_bytes.swap(0, Relaxed))
    }
}

impl Link {
    fn delay(&self, request: &[u8]) {
        self.gets.fetch_add(request.starts_with(b"GET ").into(), Relaxed);
        thread::sleep(self.latency);
    }

    fn pace(&self, len: usize) {
        self.reply_bytes.fetch_add(len, Relaxed);
        let mut free_at = self.free_at.lock();
        let until =
            (*free_at).max(Instant::now() - BURST) + Duration::from_secs_f64(len as f64 / self.bytes_per_second);
        *free_at = until;
        drop(free_at);
        thread::sleep(until.saturating_duration_since(Instant::now()));
    }
}

fn pass(mut from: &TcpStream, mut to: &TcpStream, before_each: impl Fn(&[u8])) -> io::Result<()> {
    let mut piece = vec![0; PIECE_BYTES];
    while let Ok(len @ 1..) = from.read(&mut piece) {
        before_each(&piece[..len]);
        if to.write_all(&piece[..len]).is_err() {
            break;
        }
    }
    from.shutdown(Shutdown::Both).and(to.shutdown(Shutdown::Both))
}
