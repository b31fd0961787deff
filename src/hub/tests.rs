use super::{
    mock::{COMMIT, Fault, Mock, WAITS},
    *,
};
use crate::testing::assert_refused;
use anyhow::{Result, bail};
use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

const SMALL: &str = "config.json";
const LARGE: &str = "model.bin";
const NEWER: &str = "89abcdef0123456789abcdef0123456789abcdef";

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

fn mock() -> Mock {
    Mock::new([(SMALL, b"hello\n".to_vec()), (LARGE, noise(4096))])
}

fn get(mock: &Mock, id: &str, name: &str) -> Result<PathBuf> {
    mock.hub.fetch(&Id::parse(id).unwrap(), |snapshot| snapshot.get(name))
}

#[track_caller]
fn assert_gets(mock: &Mock, name: &str) {
    let bytes = fs::read(get(mock, "owner/tiny", name).unwrap()).unwrap();
    assert!(bytes == mock.server().files[name]);
}

fn starts(mock: &Mock) -> Vec<usize> {
    mock.server().sent.iter().map(|(_, start)| *start).collect()
}

fn blobs(mock: &Mock) -> Vec<String> {
    let entries = fs::read_dir(mock.hub.cache.join("models--owner--tiny/blobs")).unwrap();
    BTreeSet::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap())).into_iter().collect()
}

#[test]
fn names_and_addresses_give_a_repository_a_revision_and_a_file() {
    for (text, revision, file) in [
        ("a-1/b.2", "main", None),
        ("a-1/b.2@refs/pr/3:c/d.bin", "refs/pr/3", Some("c/d.bin")),
        ("a-1/b.2:c/d.bin@refs/pr/3", "refs/pr/3", Some("c/d.bin")),
        ("hf.co/a-1/b.2:Q4_K_M", "main", Some("Q4_K_M")),
        ("hf://a-1/b.2", "main", None),
        ("https://huggingface.co/a-1/b.2/", "main", None),
        ("https://huggingface.co/a-1/b.2?library=transformers#use", "main", None),
        ("https://huggingface.co/a-1/b.2/tree/v1", "v1", None),
        ("https://huggingface.co/a-1/b.2/blob/refs%2Fpr%2F3/c/d%2Be.gguf", "refs/pr/3", Some("c/d+e.gguf")),
        ("huggingface.co/a-1/b.2/resolve/refs/pr/3/d.gguf?download=true", "refs/pr/3", Some("d.gguf")),
    ] {
        let id = Id { repo: "a-1/b.2".into(), revision: revision.into(), file: file.map(String::from) };
        assert_eq!(Id::parse(text), Some(id), "{text}");
    }
    let addresses = ["https://example.com/a/b", "hf.co/a", "hf.co/datasets/a/b", "hf.co/a/b/blob", "hf.co/a/b/blob/main/..%2Fx"];
    let names = ["a", "a/", "a/b/c", "../b", "a/b@", "a/b@../x", "a/b:../x", "a/b:/x", "a/b?x", "a b/c", "a/b@c@d", "C:/x"];
    for text in names.into_iter().chain(addresses) {
        assert_eq!(Id::parse(text), None, "{text}");
    }
}

#[test]
fn the_cache_and_the_token_are_where_huggingface_hub_has_them() {
    let home = tempfile::tempdir().unwrap();
    let with = |pairs: &[(&str, &str)]| {
        let variables = BTreeMap::from_iter(pairs.iter().copied());
        Hub::new(|name| variables.get(name).map(|value| value.to_string()), Some(home.path()))
    };
    let cache = |pairs: &[(&str, &str)]| with(pairs).unwrap().cache;
    assert_eq!(cache(&[("HF_HOME", "")]), home.path().join(".cache/huggingface/hub"));
    assert_eq!(cache(&[("XDG_CACHE_HOME", "x")]), Path::new("x/huggingface/hub"));
    assert_eq!(cache(&[("XDG_CACHE_HOME", "x"), ("HF_HOME", "~/h")]), home.path().join("h/hub"));
    assert_eq!(cache(&[("HF_HOME", "h"), ("HF_HUB_CACHE", "c")]), Path::new("c"));
    assert_refused(Hub::new(|_| None, None), &["no home folder", "HF_HOME"]);
    assert_refused(with(&[("HF_HUB_DOWNLOAD_TIMEOUT", "soon")]), &["HF_HUB_DOWNLOAD_TIMEOUT"]);

    fs::write(home.path().join("token"), "saved\r\n").unwrap();
    let token = |other| with(&[("HF_HOME", "~"), other]).unwrap().token;
    assert_eq!(token(("HF_TOKEN", "")).unwrap(), "saved");
    assert_eq!(token(("HF_TOKEN", "given")).unwrap(), "given");
    assert_eq!(token(("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")), None);
}

#[test]
fn files_are_cached_under_their_hashes_and_only_the_hub_sees_the_token() {
    let mock = Mock::new([(SMALL, "hello\n"), ("a/b.bin", "abc")]);
    let root = mock.hub.cache.join("models--owner--tiny");
    assert_eq!(get(&mock, "owner/tiny@refs/pr/1", SMALL).unwrap(), root.join("snapshots").join(COMMIT).join(SMALL));
    assert_eq!(fs::read_to_string(root.join("refs/refs/pr/1")).unwrap(), COMMIT);
    (0..2).for_each(|_| assert_gets(&mock, "a/b.bin"));
    // From FIPS 180-2 and from `git hash-object`.
    let hashes = ["ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad", "ce013625030ba8dba906f756967f9e9ca394464a"];
    assert_eq!(blobs(&mock), hashes);
    assert_eq!(mock.server().names_sent(), [SMALL, "a/b.bin"]);
    assert_eq!(mock.server().saw_token, [true, false]);

    fs::remove_file(root.join("blobs").join(hashes[0])).unwrap();
    assert_gets(&mock, "a/b.bin");
}

#[test]
fn a_broken_download_resumes_within_a_run_and_in_the_next() {
    let mock = mock();
    // More cuts than there are retries, since each try gets further.
    mock.server().faults.extend([Fault::Cut; 7].into_iter().chain([Fault::Status(502, ""); 5]));
    assert_refused(get(&mock, "owner/tiny", LARGE), &["download of owner/tiny:model.bin failed", "resume", "502"]);
    assert_eq!(WAITS.take(), [1, 1, 1, 1, 1, 1, 1, 2, 4, 8, 8]);
    assert_gets(&mock, LARGE);
    assert_eq!(starts(&mock), [0, 2048, 3072, 3584, 3840, 3968, 4032, 4064, 4064, 4064, 4064, 4064, 4064]);
}

#[test]
fn a_server_that_ignores_ranges_still_gives_the_file() {
    let mock = mock();
    mock.server().faults.extend([Fault::Cut, Fault::IgnoreRange]);
    assert_gets(&mock, LARGE);
    assert_eq!(starts(&mock), [0, 0]);
}

#[test]
fn a_silent_server_is_asked_again() {
    let mut mock = mock();
    (mock.hub.metadata_timeout, mock.hub.download_timeout) = (Duration::from_millis(300), Duration::from_millis(300));
    mock.server().listing_faults.push_back(Fault::Silence);
    mock.server().faults.extend([Fault::Silence, Fault::Stall]);
    assert_gets(&mock, LARGE);
    assert!(mock.server().faults.is_empty() && WAITS.take().len() >= 3);
}

#[test]
fn a_rate_limit_is_waited_out_unless_it_is_very_long() {
    let mock = mock();
    mock.server().listing_faults.push_back(Fault::Status(429, "retry-after: 300"));
    mock.server().faults.push_back(Fault::Status(429, "ratelimit: \"resolvers\";r=0;t=55"));
    assert_gets(&mock, LARGE);
    assert_eq!(WAITS.take(), [300, 55]);

    mock.server().faults.push_back(Fault::Status(503, "retry-after: Fri, 01 Jan 2100 00:00:00 GMT"));
    assert_refused(get(&mock, "owner/tiny", SMALL), &["503 for the next"]);
    assert!(WAITS.take().is_empty());
}

#[test]
fn a_damaged_download_is_never_cached() {
    for name in [SMALL, LARGE] {
        let mock = mock();
        mock.server().faults.push_back(Fault::Damage);
        assert_refused(get(&mock, "owner/tiny", name), &[name, "damaged", "hash"]);
        assert!(blobs(&mock).is_empty());
        assert_gets(&mock, name);
    }
}

#[test]
fn a_header_is_checked_before_the_rest_is_fetched() {
    let mock = Mock::new([(LARGE, noise(5 << 20))]);
    let fetch = |check: download::HeaderCheck| {
        mock.hub.fetch(&Id::parse("owner/tiny").unwrap(), |snapshot| snapshot.get_checked(LARGE, Some(check)))
    };
    assert_refused(
        fetch(&|start| if start.len() < 2 << 20 { Ok(false) } else { bail!("no good") }),
        &["tiny:model.bin: no good"],
    );
    assert_eq!(std::mem::take(&mut mock.server().bytes_sent), 4 << 20);
    assert!(blobs(&mock).is_empty());
    assert!(fs::read(fetch(&|_| Ok(true)).unwrap()).unwrap() == noise(5 << 20));
    assert_eq!(mock.server().bytes_sent, 5 << 20);
}

#[test]
fn a_branch_is_followed_while_the_hub_answers() {
    let mut mock = mock();
    let both = |mock: &Mock| {
        let path = mock.hub.fetch(&Id::parse("owner/tiny").unwrap(), |snapshot| snapshot.get(LARGE).and(snapshot.get(SMALL)));
        fs::read_to_string(path.unwrap()).unwrap()
    };
    assert_eq!(both(&mock), "hello\n");
    mock.server().commit = NEWER.into();
    mock.server().files.insert(SMALL.into(), "newer".into());
    mock.server().listing_faults.push_back(Fault::Status(503, ""));
    assert_eq!(both(&mock), "hello\n");
    mock.server().faults.push_back(Fault::Damage);
    assert_eq!(both(&mock), "hello\n");
    assert_eq!(both(&mock), "newer");
    assert_eq!(mock.server().names_sent(), [LARGE, SMALL, SMALL, SMALL]);
    assert!(WAITS.take().is_empty());

    let requests = mock.server().requests;
    mock.hub.offline = true;
    assert_eq!(both(&mock), "newer");
    assert_eq!(fs::read(get(&mock, &format!("owner/tiny@{COMMIT}"), SMALL).unwrap()).unwrap(), b"hello\n");
    assert_refused(get(&mock, "owner/tiny@v1", SMALL), &["HF_HUB_OFFLINE", "owner/tiny"]);
    assert_eq!(mock.server().requests, requests);
}

#[test]
fn downloads_at_the_same_time_fetch_a_file_once() {
    let mock = mock();
    thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| assert_gets(&mock, LARGE)))));
    assert_eq!(mock.server().names_sent(), [LARGE]);
}

#[test]
fn failures_come_with_a_hint() {
    let mock = mock();
    assert_refused(get(&mock, "owner/tyni", SMALL), &["owner/tyni is neither a path", "spelling"]);
    assert_refused(get(&mock, "owner/private", SMALL), &["spelling", "HF_TOKEN", "hf auth login"]);
    assert_refused(get(&mock, "owner/tiny@v2", SMALL), &["owner/tiny@v2"]);
    mock.server().faults.push_back(Fault::Status(403, ""));
    assert_refused(get(&mock, "owner/tiny", LARGE), &["access to owner/tiny is denied", "HF_TOKEN"]);
    mock.server().listing_faults.push_back(Fault::Status(200, ""));
    assert_refused(get(&mock, "owner/tiny", SMALL), &["HF_ENDPOINT", "no list"]);
    mock.server().files.insert("../x".into(), "x".into());
    assert_refused(get(&mock, "owner/tiny", "../x"), &["a name may hold only"]);
    assert!(WAITS.take().is_empty());
}
