//! Posts each message to an HTTP endpoint.

mod pool;
mod settings;

use std::time::Duration;

use futures_util::future::BoxFuture;
use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use secrecy::ExposeSecret;

pub use pool::Pool;
pub use settings::Settings;

use super::{Failure, Message, Sink};
use crate::net::root_cause;
use crate::setting::Invalid;

/// A reply is read this far, so that its connection can be used again.
const MAX_REPLY_LEN: usize = 64 << 10;
const MAX_DETAIL_LEN: usize = 1024;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

pub struct HttpSink {
    settings: Settings,
    headers: HeaderMap,
    share: pool::Share,
}

impl HttpSink {
    pub fn new(settings: &Settings, pool: &mut Pool) -> Result<Self, Invalid> {
        Ok(Self { headers: settings.headers()?, share: pool.share(settings)?, settings: settings.clone() })
    }

    fn request(&self, method: Method) -> RequestBuilder {
        let Settings { endpoint, timeout, username, password, bearer_token, .. } = &self.settings;
        let request = self
            .share
            .client
            .request(method, endpoint.expose().clone())
            .timeout(timeout.0)
            .headers(self.headers.clone());
        match (username, bearer_token) {
            (Some(username), _) => {
                request.basic_auth(username, password.as_ref().map(ExposeSecret::expose_secret))
            }
            (None, Some(token)) => request.bearer_auth(token.expose_secret()),
            (None, None) => request,
        }
    }

    async fn post(&self, message: &Message) -> Result<(), Failure> {
        let _turn = self.share.turn().await;
        let mut reply = self
            .request(Method::POST)
            .body(message.body())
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
            return Ok(());
        }
        let cause = self.answered(reply.status());
        body.truncate(MAX_DETAIL_LEN);
        Err(match reply.status().as_u16() {
            408 | 429 | 500.. => Failure::Retry { cause, after: retry_after(&reply) },
            400 | 413 | 422 => Failure::Refused { cause, detail: String::from_utf8_lossy(&body).into() },
            300..400 => Failure::Hold {
                cause: format!("{cause}; redirects are not followed, so set `endpoint` to the target"),
            },
            _ => Failure::Hold { cause },
        })
    }

    fn answered(&self, status: StatusCode) -> String {
        format!("{} answered {status}", self.settings.endpoint)
    }

    fn describe(&self, cause: reqwest::Error) -> String {
        let cause =
            if cause.is_timeout() { "no answer in time".into() } else { root_cause(&cause.without_url()) };
        format!("{}: {cause}", self.settings.endpoint)
    }
}

impl Sink for HttpSink {
    fn send<'a>(&'a self, message: &'a Message) -> BoxFuture<'a, Result<(), Failure>> {
        Box::pin(self.post(message))
    }

    /// Receivers answer a HEAD in many ways. Only a refused login says that a POST would fail too.
    fn probe(&self) -> BoxFuture<'_, Result<(), String>> {
        Box::pin(async {
            match self.request(Method::HEAD).send().await.map_err(|cause| self.describe(cause))?.status() {
                StatusCode::UNAUTHORIZED => Err(self.answered(StatusCode::UNAUTHORIZED)),
                _ => Ok(()),
            }
        })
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
