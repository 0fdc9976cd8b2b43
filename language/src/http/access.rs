//! Who may call.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use hetr_comm::channel::Secret;
use hetr_runtime::{Error, Result};
use ring::digest::{SHA256, digest};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::refusal::Refusal;

#[derive(Clone, Debug)]
pub struct Access {
    pub key: Option<Secret>,
    pub origins: Vec<String>,
}

/// As a browser writes it.
pub fn origin(typed: &str) -> Result<String> {
    let text = typed.trim().to_lowercase();
    let uri = text.parse::<Uri>().unwrap_or_default();
    let is_bare = uri.path() == "/" && uri.query().is_none() && !text.contains(['*', '@', '#']);
    match (uri.scheme_str(), uri.authority()) {
        _ if text == "*" => Ok(text),
        (Some(scheme), Some(host)) if is_bare => {
            let is_usual =
                matches!((scheme, host.port_u16()), ("http", Some(80)) | ("https", Some(443)));
            Ok(format!("{scheme}://{}", if is_usual { host.host() } else { host.as_str() }))
        }
        _ => Err(Error::Setting(format!(
            "{typed:?} is no origin; write one such as http://localhost:3000, or * for all"
        ))),
    }
}

fn is_loopback(host: &HeaderValue) -> bool {
    Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']).to_lowercase();
        name.rsplit('.').next() == Some("localhost")
            || name.parse::<IpAddr>().is_ok_and(|address| address.to_canonical().is_loopback())
    })
}

impl Access {
    fn allows(&self, origin: &HeaderValue) -> bool {
        self.origins.iter().any(|own| own == "*" || own == origin)
    }

    /// Tells browsers what [`check`](Self::check) lets through.
    pub fn cors(&self) -> CorsLayer {
        let access = self.clone();
        CorsLayer::new()
            .allow_origin(AllowOrigin::predicate(move |origin, _| access.allows(origin)))
            .allow_methods([Method::GET, Method::POST])
            .allow_headers(AllowHeaders::mirror_request())
            .allow_private_network(true)
    }

    pub fn check(&self, request: &Request) -> Result<(), Refusal> {
        let headers = request.headers();
        let forbid = |message| Err(Refusal::new(StatusCode::FORBIDDEN, "forbidden", message));
        // A browser sends some requests without asking first, so headers for it are not enough.
        if headers.get(ORIGIN).is_some_and(|origin| !self.allows(origin)) {
            return forbid("pages of this origin may not call; the server can --allow-origin it");
        }
        let Some(key) = &self.key else {
            // A page can point a name of its own at loopback, and then has the same origin.
            return match headers.get(HOST).is_none_or(is_loopback) {
                true => Ok(()),
                false => forbid("without HETR_API_KEY, the server answers only as localhost"),
            };
        };
        let given =
            headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        // The time that it takes to compare hashes says nothing of the key.
        let hash = |text: &str| digest(&SHA256, text.trim().as_bytes());
        let has_key =
            given.is_some_and(|(_, own)| hash(own).as_ref() == hash(key.expose()).as_ref());
        match has_key || request.uri().path() == "/health" {
            true => Ok(()),
            false => Err(Refusal::new(
                StatusCode::UNAUTHORIZED,
                "invalid_api_key",
                "give the server's API key, as Authorization: Bearer KEY",
            )),
        }
    }
}
