//! The chat page's files, which are built into the binary as they are.

use axum::{Router, http::header::CONTENT_TYPE, routing::get};

/// The page loads only its own files, cannot be framed, and cannot turn a string into markup.
pub const CSP: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

/// The path and the text of a file of `assets/`.
macro_rules! asset {
    ($name:literal) => {
        (concat!("/", $name), include_str!(concat!("../../assets/", $name)))
    };
}

const FILES: [(&str, &str); 12] = [
    ("/", asset!("index.html").1),
    asset!("chat.css"),
    asset!("icon.svg"),
    asset!("answer.js"),
    asset!("api.js"),
    asset!("chat.js"),
    asset!("dom.js"),
    asset!("markdown.js"),
    asset!("store.js"),
    asset!("turn.js"),
    asset!("vendor/markdown-it.js"),
    asset!("vendor/LICENSES.txt"),
];

/// Adds a route for each file.
pub fn with_page<S: Clone + Send + Sync + 'static>(router: Router<S>) -> Router<S> {
    FILES.into_iter().fold(router, |router, (path, text)| {
        let kind = match path.rsplit('.').next() {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            Some("txt") => "text/plain; charset=utf-8",
            _ => "text/html; charset=utf-8",
        };
        router.route(path, get(([(CONTENT_TYPE, kind)], text)))
    })
}
