//! Posts to one server, for every sink that speaks HTTP.

use std::error::Error;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::header::{HeaderMap, RETRY_AFTER};
use hyper::{Method, Request, Response, StatusCode, Uri};
use reqwest::Body;
use tokio::time::{Instant, timeout_at};

use super::{HttpPool, Settings, pool};
use crate::net::{SecretUrl, root_cause};
use crate::setting::Invalid;
use crate::sink::Failure;

/// A reply is read this far, so that its connection can be used again.
const MAX_REPLY_LEN: usize = 64 << 10;
/// A hang-up on a body longer than this may be due to its length. A shorter body is written at once, so a
/// server's 413 is read before its hang-up shows.
const LONG_BODY_LEN: usize = 16 << 10;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

/// A server's answer, with as much of its body as is read.
pub(super) struct Reply {
    pub status: StatusCode,
    pub body: Vec<u8>,
    retry_after: Option<Duration>,
}

/// One sink's client for one server.
pub struct Client {
    settings: Settings,
    pub(super) uri: Uri,
    headers: HeaderMap,
    quota: pool::PoolQuota,
}

impl Client {
    pub fn new(settings: &Settings, pool: &mut HttpPool) -> Result<Self, Invalid> {
        Ok(Self {
            uri: settings.uri()?,
            headers: settings.headers_with_login()?,
            quota: pool.quota(settings)?,
            settings: settings.clone(),
        })
    }

    pub fn endpoint(&self) -> &SecretUrl {
        &self.settings.endpoint
    }

    /// Returns the URI of a route of the server's API, such as `/api/v2/alerts`. The endpoint may name part
    /// of a route already.
    pub fn route(&self, route: &str) -> Uri {
        // Such as `/api/v`. The endpoint's path is cut where this begins.
        let api = route.split_inclusive('/').take(2).collect::<String>() + "v";
        let path = self.uri.path();
        let base = path.rsplit_once(&api).map_or(path, |(base, _)| base).trim_end_matches('/');
        let query = self.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        let mut parts = self.uri.clone().into_parts();
        parts.path_and_query = format!("{base}{route}{query}").parse().ok();
        Uri::from_parts(parts).unwrap_or_default()
    }

    /// Posts a body once the pool has room, and returns the body of a 2xx reply.
    pub async fn post(&self, uri: Uri, body: Bytes) -> Result<Vec<u8>, Failure> {
        let _turn = self.turn().await;
        let reply = self.exchange(uri, HeaderMap::new(), body).await?;
        if reply.status.is_success() {
            return Ok(reply.body);
        }
        Err(self.failure(&reply, &String::from_utf8_lossy(&reply.body)))
    }

    /// Waits until the pool has room for a request. The result must be held until that request ends.
    pub(super) async fn turn(&self) -> impl Sized {
        self.quota.turn().await
    }

    pub fn timeout(&self) -> Duration {
        self.settings.timeout.0
    }

    /// Returns the configured headers, overridden by those of one request.
    pub(super) fn headers_with(&self, own: HeaderMap) -> HeaderMap {
        let mut headers = self.headers.clone();
        headers.extend(own);
        headers
    }

    /// Posts a body, and returns the reply whatever its status.
    pub(super) async fn exchange(&self, uri: Uri, headers: HeaderMap, body: Bytes) -> Result<Reply, Failure> {
        let (mut reply, deadline) = self.send(Method::POST, uri, headers, body).await?;
        let mut body = Vec::new();
        while body.len() < MAX_REPLY_LEN
            && let Ok(Some(Ok(frame))) = timeout_at(deadline, reply.frame()).await
        {
            body.extend(frame.into_data().unwrap_or_default());
        }
        Ok(Reply { status: reply.status(), body, retry_after: retry_after(&reply) })
    }

    /// Classifies a reply that is no success. `detail` is its body as an operator may see it.
    pub(super) fn failure(&self, reply: &Reply, detail: &str) -> Failure {
        let cause = self.answered(reply.status);
        match reply.status.as_u16() {
            408 | 429 | 500.. => Failure::Retry { cause, after: reply.retry_after },
            400 | 413 | 422 => Failure::refused(cause, detail),
            300..400 => Failure::Hold {
                cause: format!("{cause}; redirects are not followed, so set `endpoint` to the target"),
            },
            401 | 403 => Failure::Hold { cause: format!("{cause}; check the sink's login and its rights") },
            404 | 405 => Failure::Hold { cause: format!("{cause}; check the path in the sink's URL") },
            _ => Failure::Hold { cause },
        }
    }

    /// Sends a request without a body. The error says why the status is not good enough, or there is none.
    pub async fn probe(
        &self,
        method: Method,
        uri: Uri,
        headers: HeaderMap,
        is_good: fn(StatusCode) -> bool,
    ) -> Result<(), String> {
        let sent = self.send(method, uri, headers, Bytes::new()).await;
        let (reply, _) = sent.map_err(|failure| failure.cause().to_owned())?;
        let status = reply.status();
        if is_good(status) { Ok(()) } else { Err(self.answered(status)) }
    }

    /// Sends a request. Returns the head of the reply, and the time by which the rest is due.
    async fn send(
        &self,
        method: Method,
        uri: Uri,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<(Response<Body>, Instant), Failure> {
        let len = body.len();
        let deadline = Instant::now() + self.settings.timeout.0;
        let mut request = Request::new(body.into());
        *request.method_mut() = method;
        *request.uri_mut() = uri;
        *request.headers_mut() = self.headers_with(headers);
        let cause = match timeout_at(deadline, self.quota.transport.send(request)).await {
            Ok(Ok(reply)) => return Ok((reply, deadline)),
            Ok(Err(cause)) if len > LONG_BODY_LEN && is_hang_up(&*cause) => {
                let cause = root_cause(&*cause);
                return Err(Failure::HungUp {
                    cause: format!("{}: {cause}, on a body of {len} bytes", self.endpoint()),
                });
            }
            Ok(Err(cause)) if !is_timeout(&*cause) => root_cause(&*cause),
            _ => "no answer in time".into(),
        };
        Err(Failure::retry(format!("{}: {cause}", self.endpoint())))
    }

    pub(super) fn answered(&self, status: StatusCode) -> String {
        format!("{} answered {status}", self.endpoint())
    }
}

fn is_hang_up(error: &(dyn Error + 'static)) -> bool {
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    matches!(kind, Some(io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset))
        || error.downcast_ref().is_some_and(hyper::Error::is_incomplete_message)
        || error.source().is_some_and(is_hang_up)
}

fn is_timeout(error: &(dyn Error + 'static)) -> bool {
    error.downcast_ref().is_some_and(reqwest::Error::is_timeout)
        || error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::TimedOut)
        || error.source().is_some_and(is_timeout)
}

/// Reads the Retry-After header, which gives seconds or a date.
fn retry_after(reply: &Response<Body>) -> Option<Duration> {
    let text = reply.headers().get(RETRY_AFTER)?.to_str().ok()?;
    let wait = match text.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => {
            let time = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok()?;
            time.duration_since(jiff::Timestamp::now()).try_into().ok()?
        }
    };
    Some(wait.min(MAX_RETRY_AFTER))
}
