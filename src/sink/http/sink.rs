//! The `http` sink: turns a message into requests, and posts them one after the other.

use std::fmt::Write;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use hyper::header::{AUTHORIZATION, CONTENT_ENCODING, HeaderMap, HeaderValue};
use hyper::{Method, StatusCode, Uri};

use super::client::Reply;
use super::oauth2::Tokens;
use super::sink_settings::HttpSinkSettings;
use super::target::Target;
use super::{Client, HttpPool};
use crate::setting::{Invalid, MASK, Secrets, is_secret};
use crate::sink::shape::{Item, Payloads};
use crate::sink::{Failure, Message, PartId, RateLimiter, Sink};

/// The headers whose values hold no secret.
const PLAIN_HEADERS: [&str; 6] =
    ["content-type", "content-encoding", "accept", "user-agent", "webhook-id", "webhook-timestamp"];

pub(super) struct HttpSink {
    settings: HttpSinkSettings,
    client: Client,
    tokens: Option<Tokens>,
    limiter: Option<RateLimiter>,
}

/// One request of a message, before its login and its signature are added.
struct Request<'a> {
    message: &'a Message,
    id: PartId,
    uri: Uri,
    headers: HeaderMap,
    json: &'a Bytes,
    /// The JSON as it is sent, which may be compressed.
    body: Bytes,
}

impl HttpSink {
    /// Makes a sink. A `former` one passes on its token and its rate limit, so that a reload resets neither.
    pub fn new(
        settings: &HttpSinkSettings,
        pool: &mut HttpPool,
        former: Option<&Self>,
    ) -> Result<Self, Invalid> {
        let mut clients = settings.servers.iter().map(|server| Client::new(server, pool));
        let client = clients.next().ok_or_else(|| Invalid::new("endpoint", "is missing"))??;
        let issuer = clients.next().transpose().map_err(|invalid| invalid.under("oauth2"))?;
        let former_tokens = former.and_then(|former| former.tokens.as_ref());
        let tokens = settings
            .oauth2
            .as_ref()
            .zip(issuer)
            .map(|(oauth2, issuer)| Tokens::new(oauth2, issuer, former_tokens));
        let limiter = settings.rate_limit.map(|rate| {
            let former = former.and_then(|former| former.limiter.clone());
            former.filter(|former| former.rate == rate).unwrap_or_else(|| RateLimiter::new(rate))
        });
        Ok(Self { settings: settings.clone(), client, tokens, limiter })
    }

    /// Returns each target with its body. The error says why a point cannot be sent.
    fn parts(&self, message: &Message) -> Result<Vec<(Target, Bytes)>, String> {
        let HttpSinkSettings { shape, target, .. } = &self.settings;
        if shape.is_fixed() && !target.has_placeholders() {
            return Ok(vec![(Target::default(), message.json())]);
        }
        let mut payloads = Payloads::new(shape, message, target.placeholders());
        for item in message.encoded_points().map(Item::new) {
            payloads.push(target.fill(&item)?, &item, usize::MAX);
        }
        Ok(payloads.finish())
    }

    /// Posts one part of a message, and once more with a new token if the first is refused.
    async fn deliver(
        &self,
        message: &Message,
        id: PartId,
        target: &Target,
        json: &Bytes,
    ) -> Result<(), Failure> {
        let resolved = self.settings.target.resolve(target, &self.client.uri);
        let (uri, mut headers) = resolved.map_err(|cause| Failure::Hold {
            cause: format!("`endpoint` or a header is not valid: {cause}"),
        })?;
        let compression = self.settings.compression;
        headers.extend(compression.encoding().map(|name| (CONTENT_ENCODING, HeaderValue::from_static(name))));
        let body = compression.pack(json.clone()).await.map_err(Failure::retry)?;
        let request = Request { message, id, uri, headers, json, body };

        let (mut reply, mut login) = self.post(&request).await?;
        let mut logins = Vec::from_iter(login.clone());
        if let (Some(tokens), Some(refused), StatusCode::UNAUTHORIZED) = (&self.tokens, &login, reply.status)
            && tokens.replace(refused).await?
        {
            (reply, login) = self.post(&request).await?;
            logins.extend(login.clone());
        }
        if let (Some(tokens), Some(login)) = (&self.tokens, &login)
            && reply.status != StatusCode::UNAUTHORIZED
        {
            tokens.accepted(login);
        }
        if reply.status.is_success() { Ok(()) } else { Err(self.failure(&reply, &logins)) }
    }

    /// Waits for a turn under the rate limit and in the pool, and makes a request. The timeout begins after
    /// those waits. Returns the reply, and the OAuth 2 login that the request was made with.
    async fn post(&self, request: &Request<'_>) -> Result<(Reply, Option<HeaderValue>), Failure> {
        let message = request.message;
        let wait = message.notes.lock().wait.clone();
        wait.pause();
        let mut turn = message.notes.lock().turn.take();
        if let (None, Some(limiter)) = (&turn, &self.limiter) {
            turn = Some(limiter.turn().await);
        }
        let login = self.login().await?;
        let _pool_turn = self.client.turn().await;
        let mut headers = request.headers.clone();
        headers.extend(login.clone().map(|login| (AUTHORIZATION, login)));
        if let Some(secrets) = &self.settings.signing_secrets {
            secrets.sign(request.id, request.json, &mut headers).map_err(Failure::retry)?;
        }
        message.transcribe(|| self.shown_request(request, &headers));
        if let Some(turn) = turn {
            turn.spend();
        }
        wait.begin();
        let reply = self.client.exchange(request.uri.clone(), headers, request.body.clone()).await;
        {
            let mut notes = message.notes.lock();
            notes.longest_answer = notes.longest_answer.max(Some(wait.elapsed()));
        }
        let reply = reply?;
        message.transcribe(|| format!("{}\n{}", reply.status, self.masked(&reply, login.as_slice())));
        Ok((reply, login))
    }

    /// Returns the Authorization header that OAuth 2 gives, if the sink uses that.
    async fn login(&self) -> Result<Option<HeaderValue>, Failure> {
        match &self.tokens {
            Some(tokens) => tokens.header().await.map(Some),
            None => Ok(None),
        }
    }

    /// Classifies a reply that is no success. `logins` are the OAuth 2 headers that the request was made with.
    fn failure(&self, reply: &Reply, logins: &[HeaderValue]) -> Failure {
        let cause = || self.client.answered(reply.status);
        match reply.status {
            StatusCode::URI_TOO_LONG | StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE
                if self.settings.target.has_placeholders() =>
            {
                Failure::refused(cause(), "")
            }
            StatusCode::UNSUPPORTED_MEDIA_TYPE if self.settings.compression.encoding().is_some() => {
                Failure::Hold {
                    cause: format!("{}; it may not take this `compression`, so try \"none\"", cause()),
                }
            }
            _ => self.client.failure(reply, &self.masked(reply, logins)),
        }
    }

    /// Returns a reply's body without the secrets that it may repeat.
    fn masked(&self, reply: &Reply, logins: &[HeaderValue]) -> String {
        let mut secrets: Secrets = self.settings.secrets.clone();
        secrets.add(logins.iter().filter_map(|login| login.to_str().ok()?.strip_prefix("Bearer ")));
        secrets.mask(&String::from_utf8_lossy(&reply.body))
    }

    /// Spells a request for `check --send`, with secrets masked and the body uncompressed.
    fn shown_request(&self, request: &Request<'_>, own_headers: &HeaderMap) -> String {
        let HttpSinkSettings { target, secrets, .. } = &self.settings;
        let mut text =
            format!("POST {}{}\n", self.client.endpoint(), secrets.mask(&target.shown_path(&request.uri)));
        for (name, value) in &self.client.headers_with(own_headers.clone()) {
            let is_shown = PLAIN_HEADERS.contains(&name.as_str())
                || (target.fills_header(name) && !is_secret(name.as_str()));
            let value =
                if is_shown { secrets.mask(&String::from_utf8_lossy(value.as_bytes())) } else { MASK.into() };
            // Writing to a string cannot fail.
            let _ = writeln!(text, "{name}: {value}");
        }
        text + "\n" + &self.settings.shape.secrets.mask(&String::from_utf8_lossy(request.json))
    }
}

#[async_trait]
impl Sink for HttpSink {
    async fn send(&self, message: &Message) -> Result<(), Failure> {
        let parts = self.parts(message).map_err(|cause| Failure::refused(cause, ""))?;
        let mut ids = vec![PartId::default(); parts.len()];
        if parts.len() > 1 || self.settings.signing_secrets.is_some() {
            for (number, (id, (target, json))) in ids.iter_mut().zip(&parts).enumerate() {
                *id = message.part_id(number, &format!("{} {target:?}", self.client.uri), json);
            }
        }
        let accepted = message.count_accepted(ids.iter().copied());
        message.notes.lock().accepted = ids.get(..accepted).filter(|_| parts.len() > 1).map(Vec::from);
        for (id, (target, json)) in ids.iter().zip(&parts).skip(accepted) {
            self.deliver(message, *id, target, json).await?;
            // This is noted at once, since the send may be cancelled.
            if let Some(accepted) = &mut message.notes.lock().accepted {
                accepted.push(*id);
            }
        }
        Ok(())
    }

    /// Sends a HEAD. Receivers answer that in many ways, and only a refused login says that a POST would fail
    /// too.
    async fn probe(&self) -> Result<(), String> {
        let login = self.login().await.map_err(|failure| failure.cause().to_owned())?;
        let headers = HeaderMap::from_iter(login.map(|login| (AUTHORIZATION, login)));
        let is_good = |status| status != StatusCode::UNAUTHORIZED;
        self.client.probe(Method::HEAD, self.client.uri.clone(), headers, is_good).await
    }

    fn max_points(&self) -> usize {
        if self.settings.shape.is_single() { 1 } else { usize::MAX }
    }

    fn rate_limiter(&self) -> Option<RateLimiter> {
        self.limiter.clone()
    }

    fn timeout(&self) -> Duration {
        self.client.timeout()
    }
}
