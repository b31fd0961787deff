//! Against a hub on the loopback interface that serves one repository, `owner/tiny`.

use super::*;
use crate::testing::{assert_refused, fixture};
use serde_json::json;
use std::{
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};
use tempfile::TempDir;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Copy)]
enum Fault {
    /// The connection closes halfway through the body.
    Cut,
    ErrorPage,
    Gated,
}

#[derive(Default)]
struct Server {
    files: BTreeMap<String, Vec<u8>>,
    /// What happens to requests for the weights.
    fault: Option<Fault>,
    requests: usize,
    sent: Vec<String>,
}

impl Server {
    fn answer(&mut self, mut stream: TcpStream) {
        let lines: Vec<_> = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let [method, url, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{lines:?}") };
        self.requests += 1;
        let parts: Vec<_> = url.split('?').next().unwrap().split('/').skip(1).collect();
        let (status, etag, body, cut) = match parts[..] {
            ["api", "models", "owner", "tiny", "tree", "main" | "v1" | COMMIT] => {
                let entry = |(path, bytes): (_, &Vec<u8>)| json!({"type": "file", "oid": "0", "path": path, "size": bytes.len()});
                (200, "", json!(self.files.iter().map(entry).collect::<Vec<_>>()).to_string().into_bytes(), false)
            }
            ["owner", "tiny", "resolve", _, name] => {
                self.sent.extend((method == "GET").then(|| name.to_owned()));
                match self.fault.filter(|_| name.ends_with(".safetensors")) {
                    Some(Fault::Gated) => (403, name, vec![], false),
                    Some(Fault::ErrorPage) if method == "GET" => (403, name, b"expired".into(), false),
                    fault => (200, name, self.files[name].clone(), matches!(fault, Some(Fault::Cut))),
                }
            }
            ["api", "models", "owner", "private", ..] => (401, "", vec![], false),
            _ => (404, "", vec![], false),
        };
        let headers =
            format!("etag: \"{etag}\"\r\nx-repo-commit: {COMMIT}\r\ncontent-length: {}\r\nconnection: close", body.len());
        let length = if method == "HEAD" { 0 } else { body.len() >> usize::from(cut) };
        stream.write_all(&[format!("HTTP/1.1 {status} X\r\n{headers}\r\n\r\n").as_bytes(), &body[..length]].concat()).unwrap();
    }
}

struct Mock {
    hub: Hub,
    server: Arc<Mutex<Server>>,
    _cache: TempDir,
}

impl Mock {
    fn new() -> Self {
        let real = [CONFIG, GENERATION, WEIGHTS].map(|name| (name.into(), fs::read(fixture("hf-gpt2").join(name)).unwrap()));
        let others = TOKENIZER_FILES.into_iter().chain(["pytorch_model.bin"]).map(|name| (name.into(), b"{}".into()));
        let server = Arc::new(Mutex::new(Server { files: others.chain(real).collect(), ..Server::default() }));
        let (listener, shared) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.clone());
        let endpoint = Some(format!("http://{}", listener.local_addr().unwrap()));
        thread::spawn(move || listener.incoming().for_each(|stream| shared.lock().unwrap().answer(stream.unwrap())));
        let cache = TempDir::new().unwrap();
        Self { hub: Hub { cache: cache.path().into(), endpoint, offline: false }, server, _cache: cache }
    }

    fn server(&self) -> std::sync::MutexGuard<'_, Server> {
        self.server.lock().unwrap()
    }

    fn fetch(&self, id: &str, part: Part) -> Result<PathBuf> {
        self.hub.fetch(&Id::parse(id).unwrap(), part)
    }

    #[track_caller]
    fn assert_cached(&self, id: &str, part: Part, path: &Path) {
        let requests = self.server().requests;
        assert_eq!(self.fetch(id, part).unwrap(), path);
        assert_eq!(self.server().requests, requests);
    }
}

#[test]
fn ids_have_a_revision_and_a_file_in_either_order() {
    let full = Some(Id { owner: "a-1", name: "b.2", revision: "refs/pr/3", file: Some("c/d.bin") });
    assert_eq!(Id::parse("a-1/b.2@refs/pr/3:c/d.bin"), full);
    assert_eq!(Id::parse("a-1/b.2:c/d.bin@refs/pr/3"), full);
    for text in ["a", "a/", "a/b/c", "../b", "a/b@", "a/b@../x", "a/b:../x", "a/b:/x", "a/b?x", "a b/c", "a/b@c@d", "C:/x"] {
        assert_eq!(Id::parse(text), None, "{text}");
    }
}

#[test]
fn only_needed_files_are_fetched_and_only_once() {
    let mock = Mock::new();
    let snapshot = mock.fetch("owner/tiny", Part::Model).unwrap();
    assert_eq!(snapshot, mock.hub.cache.join("models--owner--tiny/snapshots").join(COMMIT));
    assert_eq!(mock.server().sent, [CONFIG, GENERATION, "tokenizer_config.json", "chat_template.jinja", TOKENIZER, WEIGHTS]);
    assert_eq!(huggingface::read(&snapshot, None).unwrap().config.vocab, 203);
    mock.assert_cached("owner/tiny", Part::Model, &snapshot);
    mock.assert_cached(&format!("owner/tiny@{COMMIT}"), Part::Model, &snapshot);
}

#[test]
fn a_tokenizer_or_one_file_comes_alone() {
    let mock = Mock::new();
    let snapshot = mock.fetch("owner/tiny@v1", Part::Tokenizer).unwrap();
    assert_eq!(mock.server().sent, TOKENIZER_FILES);
    mock.assert_cached("owner/tiny@v1", Part::Tokenizer, &snapshot);
    assert_eq!(mock.fetch("owner/tiny:pytorch_model.bin", Part::Model).unwrap(), snapshot.join("pytorch_model.bin"));
    assert_eq!(mock.server().sent[3..], ["pytorch_model.bin"]);
}

#[test]
fn a_sharded_model_with_no_tokenizer_is_cached_once_it_has_every_shard() {
    let mock = Mock::new();
    mock.server().files.retain(|name, _| name == CONFIG);
    let index = json!({"weight_map": {"x": "a.bin", "y": "b.safetensors"}}).to_string();
    mock.server().files.extend([(INDEX, &*index), ("a.bin", "aa"), ("b.safetensors", "bb")].map(|(n, b)| (n.into(), b.into())));
    mock.server().fault = Some(Fault::Cut);
    assert_refused(mock.fetch("owner/tiny", Part::Model), &["owner/tiny"]);
    mock.server().fault = None;
    let snapshot = mock.fetch("owner/tiny", Part::Model).unwrap();
    assert_eq!(mock.server().sent, [CONFIG, INDEX, "a.bin", "b.safetensors", "b.safetensors"]);
    mock.assert_cached("owner/tiny", Part::Model, &snapshot);
}

#[test]
fn a_failed_download_never_counts_as_cached() {
    for fault in [Fault::Cut, Fault::ErrorPage] {
        let mut mock = Mock::new();
        mock.server().fault = Some(fault);
        assert_refused(mock.fetch("owner/tiny", Part::Model), &["cannot get owner/tiny"]);
        let requests = mock.server().requests;
        mock.hub.offline = true;
        assert_refused(mock.fetch("owner/tiny", Part::Model), &["not in the cache", "HF_HUB_OFFLINE"]);
        assert_eq!(mock.server().requests, requests);
        (mock.hub.offline, mock.server().fault) = (false, None);
        let weights = fs::read(mock.fetch("owner/tiny", Part::Model).unwrap().join(WEIGHTS)).unwrap();
        assert!(weights == mock.server().files[WEIGHTS]);
    }
}

#[test]
fn weights_that_were_cached_alone_work_offline_and_gain_their_tokenizer_online() {
    let mut mock = Mock::new();
    mock.fetch("owner/tiny:config.json", Part::Model).unwrap();
    let snapshot = mock.fetch("owner/tiny:model.safetensors", Part::Model).unwrap().parent().unwrap().to_owned();
    mock.hub.offline = true;
    mock.assert_cached("owner/tiny", Part::Model, &snapshot);
    mock.hub.offline = false;
    assert!(mock.fetch("owner/tiny", Part::Model).unwrap().join(TOKENIZER).exists());
    assert_eq!(mock.server().sent.iter().filter(|name| *name == WEIGHTS).count(), 1);
}

#[test]
fn failures_come_with_a_hint() {
    let mock = Mock::new();
    assert_refused(mock.fetch("owner/tyni", Part::Model), &["owner/tyni", "spelling"]);
    assert_refused(mock.fetch("owner/private", Part::Model), &["no such path", "spelling", "HF_TOKEN"]);
    assert_refused(mock.fetch("owner/tiny@v2", Part::Model), &["@revision"]);
    assert_refused(mock.fetch("owner/tiny:x.bin", Part::Model), &["no file x.bin"]);
    mock.server().fault = Some(Fault::Gated);
    assert_refused(mock.fetch("owner/tiny", Part::Model), &["gated", "HF_TOKEN"]);
    mock.server().files.remove(WEIGHTS);
    assert_refused(mock.fetch("owner/tiny", Part::Model), &["safetensors", "pytorch_model.bin"]);
}

#[test]
fn a_gguf_repository_lists_its_files_and_gives_one() {
    let mock = Mock::new();
    let file = fs::read(fixture("gguf-q8_0/model.gguf")).unwrap();
    mock.server().files = ["README.md", "a-Q8_0.gguf", "a-f16.gguf"].map(|name| (name.into(), file.clone())).into();
    for part in [Part::Model, Part::Tokenizer] {
        assert_refused(mock.fetch("owner/tiny", part), &["owner/tiny:FILE", "from: a-Q8_0.gguf, a-f16.gguf"]);
    }
    let path = mock.fetch("owner/tiny:a-Q8_0.gguf", Part::Model).unwrap();
    assert_eq!(crate::checkpoint::read(&path).unwrap().format, "GGUF");
    assert_eq!(mock.server().sent, ["a-Q8_0.gguf"]);
}

#[test]
fn a_model_that_cannot_run_is_refused_before_its_weights_come() {
    let mock = Mock::new();
    mock.server().files.insert(CONFIG.into(), br#"{"model_type": "mamba"}"#.into());
    assert_refused(mock.fetch("owner/tiny", Part::Model), &["mamba"]);
    assert_eq!(mock.server().sent, [CONFIG, GENERATION]);
}
