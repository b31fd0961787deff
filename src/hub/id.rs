//! The ways to name a repository, a revision and a file.

const SITES: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];

/// `owner/name`, with an optional `@revision` and `:file` in either order, or the address of its page.
#[derive(Debug, PartialEq, Eq)]
pub struct Id {
    /// `owner/name`, or for a data set `datasets/owner/name`.
    pub repo: String,
    pub revision: String,
    /// A file, a folder or a tag such as `Q4_K_M`.
    pub file: Option<String>,
}

impl Id {
    pub fn parse(text: &str) -> Option<Self> {
        let address = text.strip_prefix("https://").or(text.strip_prefix("http://")).unwrap_or(text);
        let id = match SITES.iter().find_map(|site| address.strip_prefix(site)) {
            Some(path) => Self::from_url_path(path.split(['?', '#']).next()?.trim_end_matches('/')),
            None => Self::from_name(text.strip_prefix("hf://").unwrap_or(text)),
        }?;
        let is_plain = [&id.repo, &id.revision].into_iter().chain(&id.file).all(|path| is_plain_path(path));
        (is_plain && id.repo.split('/').count() == 2).then_some(id)
    }

    fn from_name(text: &str) -> Option<Self> {
        let head = |text: &str| text.split(['@', ':']).next().map(String::from);
        let after = |mark| head(text.split_once(mark)?.1);
        let id = Self { repo: head(text)?, revision: after('@').unwrap_or("main".into()), file: after(':') };
        ['@', ':'].iter().all(|&mark| text.matches(mark).count() <= 1).then_some(id)
    }

    /// `owner/name/blob/revision/file`, or the same with `tree`, `resolve` or `raw`.
    fn from_url_path(path: &str) -> Option<Self> {
        let parts = Vec::from_iter(path.split('/'));
        let [owner, name, "blob" | "tree" | "resolve" | "raw", rest @ ..] = &parts[..] else { return Self::from_name(path) };
        let (revision, file) = rest.split_at_checked(if rest.starts_with(&["refs", "pr"]) { 3 } else { 1 })?;
        // Of the characters that a name may hold, browsers escape only these.
        let join = |parts: &[&str]| parts.join("/").replace("%2F", "/").replace("%2B", "+");
        Some(Self { repo: join(&[owner, name]), revision: join(revision), file: (!file.is_empty()).then(|| join(file)) })
    }
}

pub fn is_data_set(repo: &str) -> bool {
    repo.split('/').count() == 3
}

/// `models/owner/name` or `datasets/owner/name`, as the hub's API and the cache name a repository.
pub fn with_kind(repo: &str) -> String {
    if is_data_set(repo) { repo.into() } else { format!("models/{repo}") }
}

/// Whether `path` can stand as it is in a URL, and stays within the folder that it is joined to.
pub fn is_plain_path(path: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.+".contains(c);
    path.split('/').all(|part| !part.trim_matches('.').is_empty() && part.chars().all(is_plain))
}
