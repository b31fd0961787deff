//! Access control: refuses cross-origin calls, DNS rebinding, and clients without an API key.

use super::error::{ApiError, ApiResult};
use axum::http::{HeaderMap, StatusCode, header, uri::Authority};
use constant_time_eq::constant_time_eq;
use std::net::IpAddr;

pub struct Guard {
    pub keys: Vec<String>,
}

impl Guard {
    /// A browser names the page behind a call in `Origin`, and the name that the page used for us in `Host`.
    ///
    /// After DNS rebinding both match, so `Host` must be a loopback name, which no attacker can own.
    /// With a key any name will do, since such a page does not have the key.
    pub fn check_site(&self, headers: &HeaderMap) -> ApiResult<()> {
        let forbid = |message| Err(ApiError::new(StatusCode::FORBIDDEN, message));
        let host = headers.get(header::HOST).map(|host| host.as_bytes());
        if self.keys.is_empty() && !host.is_none_or(is_loopback) {
            return forbid("the Host header must be localhost or a loopback address, unless the server has an API key");
        }
        let is_ours = |origin: &[u8]| {
            let site = origin.strip_prefix(b"http://").or(origin.strip_prefix(b"https://"));
            site.zip(host).is_some_and(|(site, host)| site.eq_ignore_ascii_case(host))
        };
        if !headers.get_all(header::ORIGIN).iter().all(|origin| is_ours(origin.as_bytes())) {
            return forbid("a page from another origin cannot call this server");
        }
        Ok(())
    }

    /// Returns the index of the client's key, or 0 if the server has no keys.
    pub fn check_key(&self, headers: &HeaderMap) -> ApiResult<usize> {
        if self.keys.is_empty() {
            return Ok(0);
        }
        let given = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let token = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("Bearer")).map_or("", |(_, token)| token.trim());
        if let Some(key) = self.keys.iter().position(|key| constant_time_eq(token.as_bytes(), key.as_bytes())) {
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
