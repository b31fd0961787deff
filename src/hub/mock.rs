//! A hub on the loopback interface that serves one repository, `owner/tiny`, as a model and as a data set.
//!
//! As the real one does, it redirects small files within itself and large ones to another host.

use super::Hub;
use ring::digest;
use serde_json::json;
use std::{
    cell::RefCell,
    collections::{BTreeMap, VecDeque},
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
};
use tempfile::TempDir;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const TOKEN: &str = "hf_secret";

thread_local! {
    /// The seconds of each wait between two tries.
    pub static WAITS: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy)]
pub enum Fault {
    /// The connection closes halfway through the body.
    Cut,
    /// The server falls silent halfway through the body.
    Stall,
    /// It falls silent before the headers.
    Silence,
    /// The body has its right length and a wrong byte.
    Damage,
    IgnoreRange,
    /// A status, with a line of headers.
    Status(u16, &'static str),
}

#[derive(Default)]
pub struct Server {
    pub files: BTreeMap<String, Vec<u8>>,
    pub commit: String,
    /// What happens to the next downloads.
    pub faults: VecDeque<Fault>,
    /// What happens to the next requests for the list of files.
    pub listing_faults: VecDeque<Fault>,
    pub requests: usize,
    /// Each download's file and first byte.
    pub sent: Vec<(String, usize)>,
    pub bytes_sent: usize,
    /// Whether a request to the hub, and one to the host of large files, carried the token.
    pub saw_token: [bool; 2],
    large_file_host: String,
    stalled: Vec<TcpStream>,
}

fn is_large(name: &str) -> bool {
    [".safetensors", ".gguf", ".bin"].iter().any(|ending| name.ends_with(ending))
}

impl Server {
    pub fn names_sent(&self) -> Vec<&str> {
        self.sent.iter().map(|(name, _)| name.as_str()).collect()
    }

    fn etag(&self, name: &str) -> String {
        let bytes = &self.files[name];
        let hash = match is_large(name) {
            true => digest::digest(&digest::SHA256, bytes),
            false => {
                digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat())
            }
        };
        hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
    }

    fn answer(&mut self, mut stream: TcpStream, host: usize) {
        let lines = Vec::from_iter(BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
        let [method, url, _] = Vec::from_iter(lines.first().map_or("", String::as_str).split(' '))[..] else { return };
        self.requests += 1;
        self.saw_token[host] |= lines.contains(&format!("authorization: Bearer {TOKEN}"));
        let range = lines.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));

        let (mut status, mut headers, mut body, mut fault) = (200, String::new(), Vec::new(), None);
        let revision =
            ["models", "datasets"].iter().find_map(|kind| url.strip_prefix(&format!("/api/{kind}/owner/tiny/revision/")));
        let url = url.strip_prefix("/datasets").unwrap_or(url);
        let file = |prefix: &str| url.strip_prefix(prefix).filter(|name| self.files.contains_key(*name));
        if revision.is_some_and(|revision| ["main", "v1", "refs%2Fpr%2F1", &self.commit].contains(&revision)) {
            let siblings = Vec::from_iter(self.files.keys().map(|name| json!({"rfilename": name})));
            body = json!({"sha": self.commit, "siblings": siblings}).to_string().into_bytes();
            fault = self.listing_faults.pop_front();
        } else if let Some(name) = file(&format!("/owner/tiny/resolve/{}/", self.commit)) {
            let (host, size) = (&self.large_file_host, self.files[name].len());
            (status, headers) = match is_large(name) {
                true => (
                    302,
                    format!("location: {host}/blob/{name}\r\nx-linked-etag: \"{}\"\r\nx-linked-size: {size}", self.etag(name)),
                ),
                false => (307, format!("location: /blob/{name}")),
            };
        } else if let Some(name) = file("/blob/") {
            headers = format!("etag: \"{}\"", if is_large(name) { "of-the-host".into() } else { self.etag(name) });
            body = self.files[name].clone();
            if method == "GET" {
                fault = self.faults.pop_front();
                let range = range.filter(|_| !matches!(fault, Some(Fault::IgnoreRange)));
                let [first, last] =
                    range.map_or([0, body.len() - 1], |(first, last)| [first, last].map(|at| at.parse().unwrap()));
                (status, body) = (if range.is_some() { 206 } else { 200 }, body[first..=last].to_vec());
                self.sent.push((name.into(), first));
                self.bytes_sent += body.len();
            }
        } else {
            status = if url.contains("/private/") { 401 } else { 404 };
        }

        match fault {
            Some(Fault::Status(code, line)) => (status, headers, body) = (code, line.into(), b"an error page".into()),
            Some(Fault::Damage) => body[0] ^= 1,
            Some(Fault::Silence) => return self.stalled.push(stream),
            _ => {}
        }
        let lines =
            [format!("HTTP/1.1 {status} X"), headers, format!("content-length: {}\r\nconnection: close\r\n\r\n", body.len())];
        let head = Vec::from_iter(lines.into_iter().filter(|line| !line.is_empty())).join("\r\n");
        let length =
            if method == "HEAD" { 0 } else { body.len() >> usize::from(matches!(fault, Some(Fault::Cut | Fault::Stall))) };
        // The client hangs up once it has what it needs.
        let _ = stream.write_all(&[head.as_bytes(), &body[..length]].concat());
        self.stalled.extend(matches!(fault, Some(Fault::Stall)).then_some(stream));
    }
}

pub struct Mock {
    pub hub: Hub,
    server: Arc<Mutex<Server>>,
    _home: TempDir,
}

impl Mock {
    pub fn new<B: Into<Vec<u8>>>(files: impl IntoIterator<Item = (&'static str, B)>) -> Self {
        let files = files.into_iter().map(|(name, bytes)| (name.into(), bytes.into())).collect();
        let server = Arc::new(Mutex::new(Server { files, commit: COMMIT.into(), ..Server::default() }));
        let [endpoint, large_file_host] = [0, 1].map(|host| {
            let (listener, server) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.clone());
            let address = format!("http://{}", listener.local_addr().unwrap());
            thread::spawn(move || listener.incoming().for_each(|stream| server.lock().unwrap().answer(stream.unwrap(), host)));
            address
        });
        server.lock().unwrap().large_file_host = large_file_host;
        let home = TempDir::new().unwrap();
        let sleep = |wait: std::time::Duration| WAITS.with_borrow_mut(|waits| waits.push(wait.as_secs()));
        let hub = Hub { endpoint, token: Some(TOKEN.into()), sleep, ..Hub::new(|_| None, Some(home.path())).unwrap() };
        Self { hub, server, _home: home }
    }

    pub fn server(&self) -> MutexGuard<'_, Server> {
        self.server.lock().unwrap()
    }
}
