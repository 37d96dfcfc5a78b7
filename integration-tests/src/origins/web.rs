//! A web server for objects in memory. It ignores conditions, as many do, and fails in the ways that a test picks.

use std::{
    collections::HashMap,
    io::{self, BufRead, BufReader, Write},
    net::TcpStream,
    sync::Arc,
};

use bytes::Bytes;
use headrace::BucketInfo;
use parking_lot::Mutex;

use super::Server;

pub struct Web {
    server: Server,
    state: Arc<Mutex<State>>,
}

type Script = Box<dyn FnMut(&Request) -> Option<Fault> + Send>;

#[derive(Default)]
struct State {
    /// With the number of the put.
    objects: HashMap<String, (Bytes, usize)>,
    puts: usize,
    requests: Vec<Request>,
    script: Option<Script>,
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub is_get: bool,
    /// As it was sent.
    pub target: String,
    /// The first and last byte.
    pub range: Option<(usize, usize)>,
}

pub enum Fault {
    Status(u16),
    /// Closes the connection after half of the payload.
    Truncate,
    /// Sends nothing, until the client hangs up.
    Stall,
    /// Sends half of the payload, and then nothing.
    StallMidway,
    /// Announces and sends half of the range that was asked for.
    ShortRange,
    IgnoreRange,
    /// In place of the strong one; empty for none.
    ETag(String),
    /// Replaces the object once half of the payload has been sent, and closes the connection.
    ReplaceMidway(Bytes),
}

impl Web {
    pub fn start() -> Self {
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        Self { server: Server::start(move |stream| serve(&stream, &shared)), state }
    }

    pub fn url(&self) -> String {
        self.server.url()
    }

    /// The settings of a bucket whose origin is the folder `data`.
    pub fn settings(&self, name: &str) -> BucketInfo {
        BucketInfo { name: name.into(), origin: Some(self.url() + "/data/"), ..Default::default() }
    }

    /// Stores an object in the folder `data`.
    pub fn put(&self, key: &str, bytes: Bytes) {
        self.state.lock().put(format!("/data/{key}"), bytes);
    }

    pub fn delete(&self, key: &str) {
        self.state.lock().objects.remove(&format!("/data/{key}"));
    }

    /// Lets `script` pick a fault for each request from now on.
    pub fn misbehave(&self, script: impl FnMut(&Request) -> Option<Fault> + Send + 'static) {
        self.state.lock().script = Some(Box::new(script));
    }

    pub fn behave(&self) {
        self.state.lock().script = None;
    }

    /// The requests since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.lock().requests)
    }

    /// How many of [`Self::take_requests`] were GETs.
    pub fn take_gets(&self) -> usize {
        self.take_requests().iter().filter(|request| request.is_get).count()
    }
}

impl State {
    fn put(&mut self, path: String, bytes: Bytes) {
        self.puts += 1;
        self.objects.insert(path, (bytes, self.puts));
    }
}

fn serve(stream: &TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
    while let Some(line) = lines.next() {
        let target = line.split(' ').nth(1).unwrap_or_default().into();
        let mut request = Request { is_get: line.starts_with("GET "), target, range: None };
        for header in lines.by_ref().take_while(|line| !line.is_empty()) {
            let range = header.strip_prefix("range: bytes=").and_then(|range| range.split_once('-'));
            request.range = request.range.or(range.and_then(|(first, last)| first.parse().ok().zip(last.parse().ok())));
        }
        if !answer(stream, state, request)? {
            break;
        }
    }
    Ok(())
}

/// Returns whether the connection stays open.
fn answer(mut stream: &TcpStream, state: &Mutex<State>, request: Request) -> io::Result<bool> {
    let path = percent_encoding::percent_decode_str(&request.target).decode_utf8_lossy().into_owned();
    let (fault, object) = {
        let state = &mut *state.lock();
        state.requests.push(request.clone());
        (state.script.as_mut().and_then(|script| script(&request)), state.objects.get(&path).cloned())
    };
    let mut reply = |status: u16, headers: &str, len: usize, body: &[u8]| {
        stream.write_all(format!("HTTP/1.1 {status} \r\n{headers}Content-Length: {len}\r\n\r\n").as_bytes())?;
        stream.write_all(if request.is_get { body } else { &[] }).map(|()| true)
    };
    let (bytes, put) = match (&fault, object) {
        (Some(Fault::Stall), _) => return Ok(true),
        (Some(Fault::Status(status)), _) => return reply(*status, "", 0, &[]),
        (_, Some(object)) => object,
        // Enough of an empty listing to pass for GCS or Azure.
        _ if request.target.starts_with("/data?") => return reply(200, "", 15, b"<R><Blobs/></R>"),
        _ => return reply(404, "", 0, &[]),
    };
    let tag = if let Some(Fault::ETag(tag)) = &fault { tag.clone() } else { format!("\"{put}\"") };
    let mut headers = String::from("Last-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n");
    headers += &if tag.is_empty() { tag } else { format!("ETag: {tag}\r\n") };
    let (status, body) = match request.range.filter(|_| !matches!(fault, Some(Fault::IgnoreRange))) {
        None => (200, &bytes[..]),
        Some((first, _)) if first >= bytes.len() => return reply(416, "", 0, &[]),
        Some((first, last)) => {
            let last = last.min(bytes.len() - 1);
            let last = if matches!(fault, Some(Fault::ShortRange)) { first.midpoint(last) } else { last };
            headers += &format!("Content-Range: bytes {first}-{last}/{}\r\n", bytes.len());
            (206, &bytes[first..=last])
        }
    };
    let half = &body[..body.len() / 2];
    match fault {
        Some(Fault::Truncate) => reply(status, &headers, body.len(), half).map(|_| false),
        Some(Fault::StallMidway) => reply(status, &headers, body.len(), half),
        Some(Fault::ReplaceMidway(new)) => {
            reply(status, &headers, body.len(), half)?;
            state.lock().put(path, new);
            Ok(false)
        }
        _ => reply(status, &headers, body.len(), body),
    }
}
