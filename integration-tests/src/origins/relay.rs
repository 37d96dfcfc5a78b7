//! Counts what passes between clients and an HTTP server.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use super::Server;

const PIECE_BYTES: usize = 256 << 10;

pub struct Relay {
    server: Server,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    gets: AtomicUsize,
    reply_bytes: AtomicUsize,
}

impl Relay {
    pub fn start(target: &str) -> Self {
        Self::slow_to_connect(target, Duration::ZERO)
    }

    /// Holds each new connection up, as a handshake with an overloaded server does.
    pub fn slow_to_connect(target: &str, delay: Duration) -> Self {
        let counts = Arc::<Counts>::default();
        let (shared, target) = (counts.clone(), target.to_owned());
        let server = Server::start(move |client| {
            thread::sleep(delay);
            let server = TcpStream::connect(&target)?;
            server.set_nodelay(true)?;
            thread::scope(|scope| {
                scope.spawn(|| pass(&client, &server, &shared.gets, |request| request.starts_with(b"GET ").into()));
                pass(&server, &client, &shared.reply_bytes, <[u8]>::len)
            })
        });
        Self { server, counts }
    }

    pub fn url(&self) -> String {
        self.server.url()
    }

    /// The GET requests, and the bytes of all replies with their headers, since the last call.
    pub fn take_counts(&self) -> (usize, usize) {
        (self.counts.gets.swap(0, Relaxed), self.counts.reply_bytes.swap(0, Relaxed))
    }
}

fn pass(mut from: &TcpStream, mut to: &TcpStream, count: &AtomicUsize, worth: fn(&[u8]) -> usize) -> io::Result<()> {
    let mut piece = vec![0; PIECE_BYTES];
    while let Ok(len @ 1..) = from.read(&mut piece) {
        count.fetch_add(worth(&piece[..len]), Relaxed);
        if to.write_all(&piece[..len]).is_err() {
            break;
        }
    }
    from.shutdown(Shutdown::Both).and(to.shutdown(Shutdown::Both))
}
