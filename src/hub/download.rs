//! Downloads one file into the cache. It resumes an earlier try, and the file gets its name only once its hash is right.

use super::{
    cache::{self, Cache, SHA1_DIGITS, SHA256_DIGITS},
    http::{Client, Failure, LINKED_SIZE, header, note},
    id,
};
use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ring::digest;
use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write},
    path::Path,
};

/// Judges a file by its first bytes, and gives `false` if it needs more of them.
pub type HeaderCheck<'a> = &'a dyn Fn(Vec<u8>) -> Result<bool>;

/// How many bytes a [`HeaderCheck`] sees first. If it needs more, it gets four times as many.
const MIN_HEADER: u64 = 1 << 20;
const MAX_HEADER: u64 = 1 << 28;
const BUFFER: usize = 1 << 18;

pub struct Download<'a> {
    client: &'a Client<'a>,
    url: &'a str,
    name: &'a str,
    /// The SHA-256 of a large file, or Git's SHA-1 of a small one. It names the blob.
    etag: String,
    size: u64,
}

impl<'a> Download<'a> {
    /// Asks the hub for the file's hash and size.
    pub fn prepare(client: &'a Client<'a>, url: &'a str, name: &'a str) -> Result<Self> {
        let response = client.head(url)?;
        let either = |names: [&str; 2]| names.into_iter().find_map(|name| header(&response, name));
        let etag = either(["x-linked-etag", "etag"]).map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let etag = etag.filter(|etag| id::is_plain_path(etag) && !etag.contains('/'));
        let size = either([LINKED_SIZE, "content-length"]).and_then(|size| size.parse().ok());
        let (etag, size) = etag.zip(size).context("the server does not give the file's ETag and size; check HF_ENDPOINT")?;
        Ok(Self { client, url, name, etag: etag.into(), size })
    }

    /// Puts the file at `path` in a snapshot. Another commit may have brought the same blob already.
    pub fn to(&self, cache: &Cache, path: &Path, check: Option<HeaderCheck>) -> Result<()> {
        let _lock = cache.lock(&self.etag, || note(format_args!("waiting for another program's download of {}", self.name)))?;
        if path.exists() {
            return Ok(());
        }
        let blob = cache.blob(&self.etag);
        if !blob.exists() {
            let partial = cache.blob(&format!("{}.incomplete", self.etag));
            let result = self.complete(&partial, check);
            // Bytes that were refused are not worth resuming from.
            if result.as_ref().is_err_and(|error| !error.is::<Failure>() && !error.is::<io::Error>()) {
                fs::remove_file(&partial)?;
            }
            result?;
            fs::rename(&partial, &blob).with_context(|| format!("cannot write {}", blob.display()))?;
        }
        cache.link(&self.etag, path)
    }

    fn complete(&self, partial: &Path, check: Option<HeaderCheck>) -> Result<()> {
        let open = |_| File::options().read(true).write(true).create(true).truncate(false).open(partial);
        let mut file =
            cache::create_parent(partial).and_then(open).with_context(|| format!("cannot write {}", partial.display()))?;
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
        let bar = ProgressBar::new(self.size).with_style(style).with_message(self.name.to_owned());
        let bar = bar.with_finish(ProgressFinish::AndClear);

        let mut length = MIN_HEADER;
        while let Some(check) = check.filter(|_| length < self.size && length <= MAX_HEADER) {
            self.client.retry(|| self.extend(&mut file, length, &bar))?;
            let mut start = vec![0; length as usize];
            file.rewind().and_then(|()| file.read_exact(&mut start))?;
            if check(start)? {
                break;
            }
            length *= 4;
        }
        self.client.retry(|| self.extend(&mut file, self.size, &bar))?;
        self.verify(&mut file)?;
        Ok(file.sync_all()?)
    }

    /// One try at making `file` hold the first `end` bytes.
    fn extend(&self, file: &mut File, end: u64, bar: &ProgressBar) -> Result<()> {
        let start = file.seek(SeekFrom::End(0))?;
        if start >= end {
            return Ok(());
        }
        let response = self.client.get(self.url, Some(start..end).filter(|range| *range != (0..self.size)))?;
        // A server that ignores `Range` starts again from the first byte.
        let mut at = file.seek(SeekFrom::Start(if response.status() == 206 { start } else { 0 }))?;
        bar.set_position(at);
        bar.reset_eta();
        let mut body = BufReader::with_capacity(BUFFER, response.into_body().into_reader().take(end - at));
        while at < end {
            let bytes = body.fill_buf().map_err(|error| Failure::Network(error.into()))?;
            ensure!(!bytes.is_empty(), Failure::Network(ureq::Error::Io(io::ErrorKind::UnexpectedEof.into())));
            file.write_all(bytes).context("cannot write to the cache; free some room, or move it with HF_HOME")?;
            let length = bytes.len();
            body.consume(length);
            at += length as u64;
            bar.set_position(at);
            if at > start {
                self.client.made_progress();
            }
        }
        Ok(())
    }

    fn verify(&self, file: &mut File) -> Result<()> {
        let mut hasher = if cache::is_hash(&self.etag, SHA256_DIGITS) {
            digest::Context::new(&digest::SHA256)
        } else if cache::is_hash(&self.etag, SHA1_DIGITS) {
            let mut hasher = digest::Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY);
            hasher.update(format!("blob {}\0", self.size).as_bytes());
            hasher
        } else {
            // A mirror's ETag may be no hash. Only the size is known then.
            ensure!(file.metadata()?.len() == self.size, "the download is damaged, and was deleted; try again");
            return Ok(());
        };
        file.rewind()?;
        let mut buffer = vec![0; BUFFER];
        while let length @ 1.. = file.read(&mut buffer)? {
            hasher.update(&buffer[..length]);
        }
        let found = String::from_iter(hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")));
        if found != self.etag {
            bail!("the download is damaged, and was deleted: its hash is {found}, not {}; try again", self.etag);
        }
        Ok(())
    }
}
