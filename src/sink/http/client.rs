//! Posts to one server, for every sink that speaks HTTP.

use std::time::Duration;

use bytes::Bytes;
use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use url::Url;

use super::{Pool, Settings, pool};
use crate::net::{SecretUrl, root_cause};
use crate::setting::{Invalid, Secret};
use crate::sink::Failure;

/// A reply is read this far, so that its connection can be used again.
const MAX_REPLY_LEN: usize = 64 << 10;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

pub struct Client {
    settings: Settings,
    headers: HeaderMap,
    share: pool::Share,
}

impl Client {
    pub fn new(settings: &Settings, pool: &mut Pool) -> Result<Self, Invalid> {
        Ok(Self { headers: settings.headers()?, share: pool.share(settings)?, settings: settings.clone() })
    }

    pub fn endpoint(&self) -> &SecretUrl {
        &self.settings.endpoint
    }

    /// A route of the server's API, such as `/api/v2/alerts`. The endpoint may name part of one already.
    pub fn route(&self, route: &str) -> Url {
        let mut url = self.endpoint().expose().clone();
        let api = route.split_inclusive('/').take(2).collect::<String>() + "v";
        let base = url.path().rsplit_once(&api).map_or(url.path(), |(base, _)| base).trim_end_matches('/');
        url.set_path(&format!("{base}{route}"));
        url
    }

    /// Returns the body of a 2xx reply.
    pub async fn post(&self, url: Url, body: Bytes) -> Result<Vec<u8>, Failure> {
        let _turn = self.share.turn().await;
        let mut reply = self
            .request(Method::POST, url)
            .body(body)
            .send()
            .await
            .map_err(|cause| Failure::retry(self.describe(cause)))?;
        let mut body = Vec::new();
        while body.len() < MAX_REPLY_LEN
            && let Ok(Some(chunk)) = reply.chunk().await
        {
            body.extend_from_slice(&chunk);
        }
        if reply.status().is_success() {
            return Ok(body);
        }
        let cause = self.answered(reply.status());
        Err(match reply.status().as_u16() {
            408 | 429 | 500.. => Failure::Retry { cause, after: retry_after(&reply) },
            400 | 413 | 422 => Failure::refused(cause, &String::from_utf8_lossy(&body)),
            300..400 => Failure::Hold {
                cause: format!("{cause}; redirects are not followed, so set `endpoint` to the target"),
            },
            _ => Failure::Hold { cause },
        })
    }

    /// Sends a request without a body. The error says why the status is not good enough, or there is none.
    pub async fn probe(
        &self,
        method: Method,
        url: Url,
        is_good: fn(StatusCode) -> bool,
    ) -> Result<(), String> {
        let status = self.request(method, url).send().await.map_err(|cause| self.describe(cause))?.status();
        if is_good(status) { Ok(()) } else { Err(self.answered(status)) }
    }

    fn request(&self, method: Method, url: Url) -> RequestBuilder {
        let Settings { timeout, username, password, bearer_token, .. } = &self.settings;
        let request = self.share.client.request(method, url).timeout(timeout.0).headers(self.headers.clone());
        match (username, bearer_token) {
            (Some(username), _) => request.basic_auth(username, password.as_ref().map(Secret::expose)),
            (None, Some(token)) => request.bearer_auth(token.expose()),
            (None, None) => request,
        }
    }

    fn answered(&self, status: StatusCode) -> String {
        format!("{} answered {status}", self.endpoint())
    }

    fn describe(&self, cause: reqwest::Error) -> String {
        let cause =
            if cause.is_timeout() { "no answer in time".into() } else { root_cause(&cause.without_url()) };
        format!("{}: {cause}", self.endpoint())
    }
}

fn retry_after(reply: &Response) -> Option<Duration> {
    let text = reply.headers().get(RETRY_AFTER)?.to_str().ok()?;
    let wait = match text.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => jiff::fmt::rfc2822::DateTimeParser::new()
            .parse_timestamp(text)
            .ok()?
            .duration_since(jiff::Timestamp::now())
            .try_into()
            .ok()?,
    };
    Some(wait.min(MAX_RETRY_AFTER))
}
