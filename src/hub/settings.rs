//! The environment variables that `huggingface_hub` reads, with its defaults.

use anyhow::{Context, Result};
use std::{
    env, fs,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};
use ureq::Proxy;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// Where the hub and its cache are, and how to talk to it.
pub struct Hub {
    pub cache: PathBuf,
    pub offline: bool,
    /// The hub's base URL, with no `/` at its end.
    pub(super) endpoint: String,
    pub(super) token: Option<String>,
    pub(super) proxy: Option<Proxy>,
    /// How long the hub may stay silent when it is asked about a file.
    pub(super) metadata_timeout: Duration,
    /// How long the hub may stay silent during a download.
    pub(super) download_timeout: Duration,
    /// Waits between two tries. Tests count the time instead.
    pub(super) sleep: fn(Duration),
}

impl Hub {
    pub fn from_env() -> Result<Self> {
        // On Windows this is `USERPROFILE`, as it is for Python.
        let hub = Self::new(|name| env::var(name).ok(), env::home_dir().as_deref())?;
        Ok(Self { proxy: Proxy::try_from_env(), ..hub })
    }

    pub(super) fn new(variable: impl Fn(&str) -> Option<String>, home: Option<&Path>) -> Result<Self> {
        let text = |name: &str| variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let is_on = |name| text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()));
        let path = |name| {
            let path = PathBuf::from(text(name)?);
            path.strip_prefix("~").map_or(Some(path.clone()), |rest| Some(home?.join(rest)))
        };
        let timeout = |name| {
            let seconds =
                text(name).map(|value| value.parse()).transpose().with_context(|| format!("{name} is not whole seconds"))?;
            anyhow::Ok(
                seconds
                    .filter(|&seconds: &u32| seconds > 0)
                    .map_or(DEFAULT_TIMEOUT, |seconds| Duration::from_secs(seconds.into())),
            )
        };

        let caches = path("XDG_CACHE_HOME").or_else(|| Some(home?.join(".cache")));
        let hf_home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let within_hf_home = |name| Some(hf_home.as_ref()?.join(name));
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| within_hf_home("hub"));
        let saved_token = || fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| within_hf_home("token"))?).ok();
        let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).or_else(|| Some(saved_token()?.trim().into()));
        Ok(Self {
            cache: cache.context("there is no home folder to keep downloads in; set HF_HOME")?,
            offline: is_on("HF_HUB_OFFLINE"),
            endpoint: text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            token: token.filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            proxy: None,
            metadata_timeout: timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
            sleep: thread::sleep,
        })
    }
}
