//! Gets and renews access tokens by OAuth 2's client credentials grant (RFC 6749, section 4.4).

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value as Json;
use tokio::time::Instant;
use tracing::warn;
use url::form_urlencoded::{Serializer, byte_serialize};

use super::client::Reply;
use super::{Client, Settings};
use crate::net::{SecretUrl, TlsSettings};
use crate::setting::{self, Invalid, Secret};
use crate::sink::Failure;

/// The part of a token's life after which it is renewed.
const RENEW_AFTER: f64 = 0.75;
/// The longest that a token is kept, whatever its issuer says.
const MAX_LIFETIME: Duration = Duration::from_secs(86_400);
/// The wait before the next request for a token, after one that has not helped. Issuers limit or bill them.
const PAUSE: Duration = Duration::from_secs(10);
/// The error codes of RFC 6749, section 5.2. Any other text of the issuer's could repeat a secret.
const ERROR_CODES: [&str; 6] = [
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "unauthorized_client",
    "unsupported_grant_type",
    "invalid_scope",
];

/// The table `oauth2`.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct OAuth2Settings {
    /// The URL of the issuer's token endpoint.
    token_url: SecretUrl,
    /// The client's id at the issuer.
    client_id: String,
    /// The client's secret. `client_secret_file` reads it from a file, and again when that changes.
    pub client_secret: Secret,
    /// The scope to ask for. By default none is sent.
    scope: Option<String>,
    /// The audience to ask for. By default none is sent.
    audience: Option<String>,
    /// How the id and the secret are sent: `basic`, which is the default, puts them into a header, and `post`
    /// into the form.
    #[serde(default, deserialize_with = "setting::any_case")]
    client_auth: ClientAuth,
    /// PEM files for TLS to the issuer. The default is the sink's `tls`, and `{}` trusts the system's
    /// authorities.
    tls: Option<TlsSettings>,
}

/// Where the issuer wants the client's id and secret: in a Basic header, or in the posted form.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum ClientAuth {
    #[default]
    Basic,
    Post,
}

impl OAuth2Settings {
    /// Returns the settings for reaching the issuer, which has the sink's timeouts and by default its `tls`.
    pub fn issuer(&self, sink: &Settings) -> Result<Settings, Invalid> {
        for (key, text) in
            [("client_id", self.client_id.as_str()), ("client_secret", self.client_secret.expose())]
        {
            if text.is_empty() {
                return Err(Invalid::new(key, "is empty"));
            }
        }
        sink.for_other_server(&self.token_url, self.tls.as_ref()).map_err(|invalid| {
            match invalid.key.as_str() {
                "endpoint" => Invalid::new("token_url", invalid.problem),
                _ => invalid,
            }
        })
    }

    /// Returns the headers and the form of a request for a token.
    fn request(&self) -> (HeaderMap, String) {
        let form_type = HeaderValue::from_static("application/x-www-form-urlencoded");
        let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, form_type)]);
        let mut form = Serializer::new(String::new());
        form.append_pair("grant_type", "client_credentials");
        form.extend_pairs(self.scope.iter().map(|scope| ("scope", scope)));
        form.extend_pairs(self.audience.iter().map(|audience| ("audience", audience)));
        let login = [self.client_id.as_str(), self.client_secret.expose()];
        match self.client_auth {
            ClientAuth::Post => {
                form.extend_pairs(["client_id", "client_secret"].into_iter().zip(login));
            }
            ClientAuth::Basic => {
                let login = login.map(|text| String::from_iter(byte_serialize(text.as_bytes()))).join(":");
                let value = HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(login)));
                headers.extend(value.map(|value| (AUTHORIZATION, value)));
            }
        }
        (headers, form.finish())
    }
}

/// An access token and its times.
struct Token {
    /// The value of the Authorization header.
    header: HeaderValue,
    renew_at: Instant,
    expires_at: Instant,
    /// The time before which a 401 causes no renewal. This is set while a token that replaced a refused one
    /// has not been accepted itself.
    keep_until: Option<Instant>,
}

/// The token that a sink has, and why it has got no newer one.
#[derive(Default)]
struct TokenState {
    token: Option<Token>,
    /// The issuer's last refusal, which stands until the given time.
    refusal: Option<(Failure, Instant)>,
}

/// One sink's source of tokens. Clones share them.
#[derive(Clone)]
pub(super) struct Tokens {
    settings: Arc<OAuth2Settings>,
    issuer: Arc<Client>,
    state: Arc<Mutex<TokenState>>,
    /// Lets one request for a token run at a time.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Tokens {
    /// Makes a source, which takes over the token of a `former` one with the same settings.
    pub fn new(settings: &OAuth2Settings, issuer: Client, former: Option<&Self>) -> Self {
        let former = former.filter(|former| *former.settings == *settings);
        let (state, turn) =
            former.map(|former| (former.state.clone(), former.turn.clone())).unwrap_or_default();
        Self { settings: settings.clone().into(), issuer: issuer.into(), state, turn }
    }

    /// Returns the Authorization header. Only a sink without a valid token waits for the issuer.
    pub async fn header(&self) -> Result<HeaderValue, Failure> {
        if let Some(header) = self.valid_header() {
            return Ok(header);
        }
        let _turn = self.turn.lock().await;
        match self.valid_header() {
            Some(header) => Ok(header),
            None => self.renew(None).await,
        }
    }

    /// Returns the header of a token that has not expired, and begins to renew it if it is time.
    fn valid_header(&self) -> Option<HeaderValue> {
        let now = Instant::now();
        let mut state = self.state.lock();
        let token = state.token.as_mut().filter(|token| now < token.expires_at)?;
        if now >= token.renew_at
            && let Ok(turn) = self.turn.clone().try_lock_owned()
        {
            token.renew_at = now + PAUSE;
            let tokens = self.clone();
            tokio::spawn(async move {
                if let Err(failure) = tokens.renew(None).await {
                    warn!(
                        cause = failure.cause(),
                        "an OAuth 2 token was not renewed; it is used until it expires"
                    );
                }
                drop(turn);
            });
        }
        Some(token.header.clone())
    }

    /// Replaces a token that was answered with 401. Returns whether there is another to try.
    pub async fn replace(&self, refused: &HeaderValue) -> Result<bool, Failure> {
        let _turn = self.turn.lock().await;
        match &self.state.lock().token {
            Some(token) if token.header != refused => return Ok(true),
            Some(token) if token.keep_until > Some(Instant::now()) => return Ok(false),
            _ => {}
        }
        self.renew(Some(Instant::now() + PAUSE)).await.map(|_| true)
    }

    /// Records that the receiver has taken this header.
    pub fn accepted(&self, header: &HeaderValue) {
        if let Some(token) = self.state.lock().token.as_mut().filter(|token| token.header == header) {
            token.keep_until = None;
        }
    }

    /// Gets and keeps a new token, unless the issuer has just refused one. The caller holds the turn.
    async fn renew(&self, keep_until: Option<Instant>) -> Result<HeaderValue, Failure> {
        if let Some((failure, _)) =
            self.state.lock().refusal.as_ref().filter(|(_, until)| Instant::now() < *until)
        {
            return Err(failure.clone());
        }
        let fetched = self.fetch().await;
        let mut state = self.state.lock();
        if let Err(failure @ Failure::Hold { .. }) = &fetched {
            state.refusal = Some((failure.clone(), Instant::now() + PAUSE));
        }
        Ok(state.token.insert(Token { keep_until, ..fetched? }).header.clone())
    }

    /// Asks the issuer for a token.
    async fn fetch(&self) -> Result<Token, Failure> {
        let (headers, form) = self.settings.request();
        let _turn = self.issuer.turn().await;
        let asked_at = Instant::now();
        let reply = self.issuer.exchange(self.issuer.uri.clone(), headers, form.into()).await;
        let reply =
            reply.map_err(|failure| Failure::retry(format!("no OAuth 2 token: {}", failure.cause())))?;
        let json: Json = serde_json::from_slice(&reply.body).unwrap_or_default();
        if !reply.status.is_success() {
            return Err(self.refusal(&reply, json.get("error").and_then(Json::as_str)));
        }
        let token = json.get("access_token").and_then(Json::as_str).filter(|token| !token.is_empty());
        let Some(Ok(mut header)) = token.map(|token| HeaderValue::try_from(format!("Bearer {token}"))) else {
            let issuer = self.issuer.endpoint();
            return Err(Failure::Hold {
                cause: format!(
                    "no OAuth 2 token: the answer of {issuer} has no access_token; check `token_url`"
                ),
            });
        };
        header.set_sensitive(true);
        // Some issuers give the seconds as a string.
        let seconds =
            json.get("expires_in").and_then(|given| given.as_f64().or_else(|| given.as_str()?.parse().ok()));
        let lifetime = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let lifetime =
            lifetime.filter(|lifetime| !lifetime.is_zero()).unwrap_or(MAX_LIFETIME).min(MAX_LIFETIME);
        Ok(Token {
            header,
            renew_at: asked_at + lifetime.mul_f64(RENEW_AFTER),
            expires_at: asked_at + lifetime,
            keep_until: None,
        })
    }

    /// Explains why the issuer gave no token. No point is ever to blame for that.
    fn refusal(&self, reply: &Reply, code: Option<&str>) -> Failure {
        let cause = format!("no OAuth 2 token: {}", self.issuer.answered(reply.status));
        if let Failure::Retry { after, .. } = self.issuer.failure(reply, "") {
            return Failure::Retry { cause, after };
        }
        let code = code.filter(|code| ERROR_CODES.contains(code)).map(|code| format!(" ({code})"));
        let advice = match self.settings.client_auth {
            ClientAuth::Basic => "check the keys of `oauth2`; some issuers need client_auth = \"post\"",
            ClientAuth::Post => "check the keys of `oauth2`",
        };
        Failure::Hold { cause: format!("{cause}{}; {advice}", code.unwrap_or_default()) }
    }
}
