//! Access control: refuses cross-origin calls, DNS rebinding, and clients without an API key.

use super::error::{ApiError, ApiResult};
use axum::http::{HeaderMap, StatusCode, header, uri::Authority};
use constant_time_eq::constant_time_eq;
use std::net::IpAddr;

/// The longest that Chromium keeps the answer to a preflight.
const PREFLIGHT_SECONDS: u32 = 7200;

pub struct Guard {
    pub keys: Vec<String>,
    pub origins: Vec<String>,
}

impl Guard {
    /// A browser names the page behind a call in `Origin`, and the name that the page used for us in `Host`.
    ///
    /// After DNS rebinding both match, so `Host` must be a loopback name, which no attacker can own.
    /// With a key any name will do, since such a page does not have the key.
    ///
    /// Returns the CORS headers for a call from an origin that is allowed.
    pub fn check_site(&self, headers: &HeaderMap) -> ApiResult<HeaderMap> {
        let forbid = |message| Err(ApiError::new(StatusCode::FORBIDDEN, message));
        let host = headers.get(header::HOST).map(|host| host.as_bytes());
        if self.keys.is_empty() && !host.is_none_or(is_loopback) {
            return forbid("the Host header must be localhost or a loopback address, unless the server has an API key");
        }
        let is_ours = |origin: &[u8]| {
            let site = origin.strip_prefix(b"http://").or(origin.strip_prefix(b"https://"));
            site.zip(host).is_some_and(|(site, host)| site.eq_ignore_ascii_case(host))
        };
        let is_allowed =
            |origin: &[u8]| self.origins.iter().any(|known| known == "*" || known.as_bytes().eq_ignore_ascii_case(origin));
        let mut cors = HeaderMap::new();
        for origin in headers.get_all(header::ORIGIN).iter().filter(|origin| !is_ours(origin.as_bytes())) {
            if !is_allowed(origin.as_bytes()) {
                return forbid("a page from another origin cannot call this server, unless --allow-origin names it");
            }
            cors.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
            cors.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, header::RETRY_AFTER.into());
            // Otherwise a browser asks again before nearly every call.
            cors.insert(header::ACCESS_CONTROL_MAX_AGE, PREFLIGHT_SECONDS.into());
            cors.insert(header::VARY, header::ORIGIN.into());
            if let Some(wanted) = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
                cors.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, wanted.clone());
            }
        }
        Ok(cors)
    }

    /// Returns the index of the client's key, or 0 if the server has no keys.
    pub fn check_key(&self, headers: &HeaderMap) -> ApiResult<usize> {
        if self.keys.is_empty() {
            return Ok(0);
        }
        let given = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let bearer = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("Bearer")).map(|(_, token)| token);
        // Anthropic's clients have a header of their own.
        let tokens = bearer.into_iter().chain(headers.get("x-api-key").and_then(|value| value.to_str().ok()));
        let find = |token: &str| self.keys.iter().position(|key| constant_time_eq(token.trim().as_bytes(), key.as_bytes()));
        if let Some(key) = tokens.filter_map(find).min() {
            return Ok(key);
        }
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, message).coded("invalid_api_key"))
    }
}

fn is_loopback(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let name = authority.host();
        name.eq_ignore_ascii_case("localhost") || name.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}
