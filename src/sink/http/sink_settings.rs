//! The `http` sink's settings: those of its server, and those of its requests.

use std::any::Any;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Settings;
use super::compression::Compression;
use super::oauth2::OAuth2Settings;
use super::signature::{self, SigningSecrets};
use super::sink::HttpSink;
use super::target::{self, TargetTemplate};
use crate::setting::table::{Table, typed_part};
use crate::setting::{self, Invalid, Keys, Secret, Secrets};
use crate::sink::shape::Shape;
use crate::sink::{MessageFormat, Rate, Sink, SinkConfig, SinkContext};

/// The keys that only an `http` sink has, and not the other sinks that speak HTTP.
#[derive(Deserialize, JsonSchema)]
struct RequestKeys {
    /// Compresses each request's body: `gzip` or `zstd`. The default is `none`.
    #[serde(default, deserialize_with = "setting::any_case")]
    compression: Compression,
    /// The most requests of all the sink's queues together, such as "10/s", "120/m" or "100/5m". They are
    /// spread evenly. By default there is no limit.
    rate_limit: Option<Rate>,
    /// Logs in with a token from OAuth 2's client credentials grant. It needs `token_url`, `client_id` and
    /// `client_secret`.
    oauth2: Option<OAuth2Settings>,
    /// Signs each request as Standard Webhooks does. The secret is `whsec_` and at least 16 bytes in base64.
    /// To rotate it, give the new and the old one with a space between them.
    signing_secret: Option<Secret>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct HttpSinkSettings {
    /// The receiver, and after it the issuer of tokens if there is one.
    pub servers: Vec<Settings>,
    pub shape: Shape,
    pub target: TargetTemplate,
    pub compression: Compression,
    pub rate_limit: Option<Rate>,
    pub oauth2: Option<OAuth2Settings>,
    pub signing_secrets: Option<SigningSecrets>,
    /// All texts of these settings that a receiver's answer must not repeat to an operator.
    pub secrets: Secrets,
}

impl HttpSinkSettings {
    pub fn keys() -> Keys {
        let oauth2 = Keys::of::<OAuth2Settings>().into_table();
        let keys = Keys::of::<Settings>().and(Keys::of::<RequestKeys>()).and(Shape::keys());
        keys.with("oauth2", oauth2)
            .describe("oauth2", "A login by OAuth 2's client credentials, in place of any other.")
    }

    pub fn read(table: Table, format: MessageFormat) -> Result<Self, Invalid> {
        // Parsing a URL encodes its braces, so placeholders are looked for in the text.
        let endpoint = table.get("endpoint").map(ToString::to_string).unwrap_or_default();
        target::check_host(&endpoint)?;
        typed_part(table, |keys: RequestKeys, table| {
            let (shape, server) =
                Shape::read_with(table, format, |shape, table| Ok((shape, Settings::read(table)?)))?;
            keys.check_against(&server)?;
            let RequestKeys { compression, rate_limit, oauth2, signing_secret } = keys;
            let signing_secrets = signing_secret.map(SigningSecrets::new).transpose();
            let signing_secrets =
                signing_secrets.map_err(|problem| Invalid::new("signing_secret", problem))?;
            let issuer = oauth2.as_ref().map(|oauth2| oauth2.issuer(&server)).transpose();
            let issuer = issuer.map_err(|invalid| invalid.under("oauth2"))?;

            let mut secrets = shape.secrets.clone();
            secrets.add(server.secrets());
            secrets.add(signing_secrets.iter().flat_map(SigningSecrets::encoded_keys));
            secrets.add(oauth2.iter().map(|oauth2| oauth2.client_secret.expose()));
            Ok(Self {
                target: TargetTemplate::new(&endpoint, &server, format),
                servers: std::iter::once(server).chain(issuer).collect(),
                shape,
                compression,
                rate_limit,
                oauth2,
                signing_secrets,
                secrets,
            })
        })
    }
}

impl RequestKeys {
    /// Refuses a login or a header that these keys would override.
    fn check_against(&self, server: &Settings) -> Result<(), Invalid> {
        if self.oauth2.is_some() && server.has_login() {
            return Err(Invalid::new("oauth2", "is a login of its own; remove the sink's other login"));
        }
        for name in server.headers.keys() {
            let owner = match name.to_lowercase().as_str() {
                "content-encoding" if self.compression != Compression::None => "compression",
                name if self.signing_secret.is_some() && signature::HEADERS.contains(&name) => {
                    "signing_secret"
                }
                _ => continue,
            };
            return Err(Invalid::new(
                &format!("headers.{name}"),
                format!("is set by `{owner}`; remove this header"),
            ));
        }
        Ok(())
    }
}

impl SinkConfig for HttpSinkSettings {
    fn build(&self, context: &mut SinkContext<'_>) -> Result<Arc<dyn Sink>, Invalid> {
        let former = context.former.and_then(|former| (&**former as &dyn Any).downcast_ref());
        Ok(Arc::new(HttpSink::new(self, context.http, former)?))
    }

    fn warnings(&self) -> Vec<String> {
        let mut warnings = self.target.warnings.clone();
        let is_exposed =
            |server: &Settings| server.endpoint.expose().scheme() == "http" && !server.endpoint.is_loopback();
        if self.oauth2.is_some() && self.servers.iter().any(is_exposed) {
            warnings.push("its OAuth 2 secret or token crosses the network unencrypted; use https://".into());
        }
        warnings
    }

    fn http_servers(&self) -> &[Settings] {
        &self.servers
    }

    fn shape(&self) -> Option<&Shape> {
        Some(&self.shape)
    }

    fn placeholders(&self) -> Vec<&str> {
        self.shape.placeholders().chain(self.target.placeholders()).collect()
    }
}
