//! Requests to Hugging Face: the token, redirects and retries.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::environment;
use super::name::descends;

const MAX_REDIRECTS: usize = 20;
const RETRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// Hugging Face counts requests in windows of this length.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// Why a request came to nothing.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// It may work a moment later, or after the pause that the server asks for.
    #[error("{0}")]
    Transient(String, Option<Duration>),
    /// The revision lacks the file. Hugging Face names the commit, which a mirror may not.
    #[error("there is no such file on Hugging Face (404)")]
    NoFile { commit: Option<String> },
    #[error("the repository has no such revision")]
    NoRevision,
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Local(#[from] io::Error),
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        let is_missing = matches!(failure, Failure::NoFile { .. });
        Self::new(if is_missing { io::ErrorKind::NotFound } else { io::ErrorKind::Other }, failure)
    }
}

/// Counts transient failures, and waits longer after each.
#[derive(Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    /// Returns when it is time to try again, or else gives the failure back.
    pub fn wait(&mut self, failure: Failure) -> Result<(), Failure> {
        let (Failure::Transient(cause, asked), ..RETRIES) = (&failure, self.failures) else {
            return Err(failure);
        };
        let pause = asked.unwrap_or(FIRST_PAUSE * (1 << self.failures)).min(LONGEST_PAUSE);
        if pause >= Duration::from_secs(2) {
            hetr_comm::warn!("{cause}; trying again in {} s", pause.as_secs());
        }
        self.failures += 1;
        thread::sleep(pause);
        Ok(())
    }
}

/// What Hugging Face says about a file.
pub struct Metadata {
    pub commit: String,
    /// The name of its content, which is that of its blob in the cache.
    pub etag: String,
    pub size: Option<u64>,
}

pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

impl Client {
    pub fn new() -> io::Result<Self> {
        // The other provider, aws-lc, adds post-quantum key exchange and minutes to every build.
        #[allow(deprecated)]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("hetr/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0);
        Ok(Self {
            agent: config.build().new_agent(),
            endpoint: environment::endpoint(),
            token: environment::token()?,
        })
    }

    pub fn url(&self, repository: &str, revision: &str, file: &str) -> String {
        let escape = |part| utf8_percent_encode(part, ESCAPED).to_string();
        let file = Vec::from_iter(file.split('/').map(escape)).join("/");
        format!("{}/{repository}/resolve/{}/{file}", self.endpoint, escape(revision))
    }

    pub fn metadata(&self, url: &str, should_retry: bool) -> Result<Metadata, Failure> {
        let (timeout, mut backoff) =
            (environment::timeout("HF_HUB_ETAG_TIMEOUT", 10), Backoff::default());
        // A large file is described by the redirect to where it is stored.
        let is_last = |answer: &Response<Body>| header(answer, "x-linked-etag").is_some();
        let answer = loop {
            match self.follow(Method::HEAD, url, 0, timeout, is_last) {
                Err(failure) if should_retry => backoff.wait(failure)?,
                outcome => break outcome?,
            }
        };
        let etag = header(&answer, "x-linked-etag").or(header(&answer, "etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let length = header(&answer, "content-length").filter(|_| answer.status().is_success());
        let size = header(&answer, "x-linked-size").or(length).and_then(|size| size.parse().ok());
        match (commit(&answer), etag.filter(|etag| is_file_name(etag))) {
            (Some(commit), Some(etag)) => Ok(Metadata { commit, etag: etag.into(), size }),
            _ => Err(Failure::Refused(format!(
                "{} does not answer as Hugging Face does; check HF_ENDPOINT and any proxy",
                self.endpoint
            ))),
        }
    }

    /// Asks for a file from the byte `start` on. Returns where the answer does start, and its body.
    pub fn get(&self, url: &str, start: u64) -> Result<(u64, Body), Failure> {
        let timeout = environment::timeout("HF_HUB_DOWNLOAD_TIMEOUT", 60);
        let answer = self.follow(Method::GET, url, start, timeout, |_| false)?;
        let range = header(&answer, "content-range").unwrap_or_default();
        match answer.status().as_u16() {
            200 => Ok((0, answer.into_body())),
            206 if range.starts_with(&format!("bytes {start}-")) => Ok((start, answer.into_body())),
            _ if start > 0 => self.get(url, 0),
            status => Err(Failure::Refused(format!("{} answered {status}", self.endpoint))),
        }
    }

    /// Follows redirects. Only the endpoint gets the token, and only until a redirect leads away.
    fn follow(
        &self,
        method: Method,
        url: &str,
        start: u64,
        timeout: Duration,
        is_last: impl Fn(&Response<Body>) -> bool,
    ) -> Result<Response<Body>, Failure> {
        let endpoint = &self.endpoint;
        let mut url =
            url.parse().ok().filter(|url: &Uri| url.scheme().is_some()).ok_or_else(|| {
                Failure::Refused(format!("HF_ENDPOINT must be a URL, not {endpoint:?}"))
            })?;
        let mut token = self.token.as_ref();
        for _ in 0..MAX_REDIRECTS {
            let mut request = Request::builder().method(&method).uri(&url);
            if let Some(token) = token {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if start > 0 {
                request = request.header("range", format!("bytes={start}-"));
            }
            let answer = self.send(request, timeout).map_err(|error| self.unreachable(error))?;
            let status = answer.status();
            // The answer to a range that the file lacks is for the caller to act on.
            if status.is_success() || status == 416 || status.is_redirection() && is_last(&answer) {
                return Ok(answer);
            }
            let location = header(&answer, "location").filter(|_| status.is_redirection());
            let Some(next) = location.and_then(|location| join(&url, location)) else {
                return Err(self.refusal(&answer));
            };
            token = token
                .filter(|_| (next.scheme(), next.authority()) == (url.scheme(), url.authority()));
            url = next;
        }
        Err(Failure::Refused(format!("{endpoint} redirects without end")))
    }

    fn send(
        &self,
        request: ureq::http::request::Builder,
        timeout: Duration,
    ) -> Result<Response<Body>, ureq::Error> {
        let (request, timeout) = (self.agent.configure_request(request.body(())?), Some(timeout));
        let request = request
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_read(timeout)
            .timeout_per_write(timeout);
        self.agent.run(request.build())
    }

    fn unreachable(&self, error: ureq::Error) -> Failure {
        use ureq::Error::{ConnectionFailed, HostNotFound, Io, Protocol, Timeout};
        let cause = format!("cannot reach {}: {error}", self.endpoint);
        match error {
            // A certificate that is refused comes as invalid data.
            Io(error) if error.kind() == io::ErrorKind::InvalidData => Failure::Refused(cause),
            Io(_) | Timeout(_) | HostNotFound | ConnectionFailed | Protocol(_) => {
                Failure::Transient(cause, None)
            }
            _ => Failure::Refused(cause),
        }
    }

    fn refusal(&self, answer: &Response<Body>) -> Failure {
        let status = answer.status().as_u16();
        let said = format!("{} answered {status}", self.endpoint);
        let access = match self.token {
            Some(_) => "your token has no access to it",
            None if environment::is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN") => {
                "HF_HUB_DISABLE_IMPLICIT_TOKEN keeps any token from being sent"
            }
            None => "needs a token in HF_TOKEN",
        };
        match (status, header(answer, "x-error-code")) {
            (_, Some("RevisionNotFound")) => Failure::NoRevision,
            (_, Some("GatedRepo")) => Failure::Refused(format!(
                "{said}: the model is gated and {access}; accept its terms on its page"
            )),
            (404, Some("EntryNotFound") | None) => Failure::NoFile { commit: commit(answer) },
            (401 | 403 | 404, _) => Failure::Refused(format!(
                "{said}: the repository does not exist, or it is private and {access}"
            )),
            (408 | 429 | 500 | 502..=504, _) => Failure::Transient(said, pause_asked(answer)),
            _ => Failure::Refused(said),
        }
    }
}

fn header<'a>(answer: &'a Response<Body>, name: &str) -> Option<&'a str> {
    answer.headers().get(name)?.to_str().ok()
}

/// Commits and ETags become names in the cache.
fn is_file_name(name: &str) -> bool {
    descends(name) && !name.contains('/')
}

fn commit(answer: &Response<Body>) -> Option<String> {
    header(answer, "x-repo-commit").filter(|commit| is_file_name(commit)).map(String::from)
}

/// From `Retry-After: 9`, or from `RateLimit: "resolvers";r=0;t=9` when no request remains.
fn pause_asked(answer: &Response<Body>) -> Option<Duration> {
    let limit = || header(answer, "ratelimit").unwrap_or_default().split(';').map(str::trim);
    let reset = limit().find_map(|field| field.strip_prefix("t="));
    let reset = reset.filter(|_| limit().any(|field| field == "r=0"));
    reset.or(header(answer, "retry-after"))?.parse().ok().map(Duration::from_secs)
}

/// Where a redirect from `base` to `location` leads.
fn join(base: &Uri, location: &str) -> Option<Uri> {
    let (scheme, host) = (base.scheme()?, base.authority()?);
    let whole = match location {
        _ if location.starts_with("http://") || location.starts_with("https://") => location.into(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{host}{location}"),
        _ => format!("{scheme}://{host}{}/{location}", base.path().rsplit_once('/')?.0),
    };
    whole.parse().ok()
}
