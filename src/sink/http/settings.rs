//! How to reach one HTTP server.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Uri;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Deserialize;
use url::Position;

use crate::net::{SecretUrl, TlsSettings};
use crate::setting::table::{Table, typed};
use crate::setting::{Count, Invalid, Period, Secret};

/// The shortest part of a URL that is masked in a receiver's answer. Shorter ones are words such as `api`.
const MIN_URL_SECRET_LEN: usize = 12;

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The URL to post to, with http:// or https://. Redirects are not followed. For a sink of type `http`,
    /// its path and query can hold placeholders such as {{.device}}.
    pub(super) endpoint: SecretUrl,
    /// A table of further headers for each request.
    #[serde(default)]
    pub(super) headers: BTreeMap<String, Secret>,
    /// The user name for basic authentication.
    username: Option<String>,
    /// The password that goes with `username`.
    password: Option<Secret>,
    /// A token for bearer authentication, in place of `username` and `password`.
    bearer_token: Option<Secret>,
    /// PEM files for TLS: `ca_file` in place of the system's authorities, and the client's `cert_file` and
    /// `key_file`.
    #[serde(default)]
    pub(super) tls: TlsSettings,
    /// The longest that a whole request may take. The default is "30s".
    #[serde(default = "Period::seconds::<30>")]
    pub(super) timeout: Period,
    /// The longest that making a connection may take. The default is "5s".
    #[serde(default = "Period::seconds::<5>")]
    pub(super) connect_timeout: Period,
    /// The most requests that this sink has in flight. The default is an equal part of the pool that all HTTP
    /// sinks share.
    pub(super) pool_size: Option<Count<10_000>>,
}

impl Settings {
    pub fn read(table: Table) -> Result<Self, Invalid> {
        let settings: Self = typed(table)?;
        settings.validate()?;
        Ok(settings)
    }

    fn validate(&self) -> Result<(), Invalid> {
        let url = self.endpoint.expose();
        if !matches!(url.scheme(), "http" | "https") {
            return Err(Invalid::new("endpoint", "must start with http:// or https://"));
        }
        self.tls.check_scheme(url.scheme() == "https", "https")?;
        self.uri()?;
        self.timeout.positive("timeout")?;
        self.connect_timeout.positive("connect_timeout")?;
        if self.password.is_some() && self.username.is_none() {
            return Err(Invalid::new("password", "needs a username"));
        }
        if let Some(token) = &self.bearer_token {
            header_value("bearer_token", token)?;
        }
        let has_header = self.headers()?.contains_key(header::AUTHORIZATION);
        let logins =
            [self.username.is_some(), self.bearer_token.is_some(), has_header, !url.username().is_empty()];
        if logins.into_iter().filter(|given| *given).count() > 1 {
            return Err(Invalid::new(
                "",
                "give one login: username, bearer_token, an Authorization header, or one in the URL",
            ));
        }
        Ok(())
    }

    /// Names the keys that hold something like `{{.device}}`, which is sent as it is written.
    pub fn warnings(&self) -> Vec<String> {
        let endpoint = percent_decode_str(self.endpoint.expose().as_str()).decode_utf8_lossy();
        let headers = self.headers.iter().map(|(name, value)| (format!("headers.{name}"), value.expose()));
        let texts = [("endpoint".into(), &*endpoint)].into_iter().chain(headers);
        let with_placeholders = texts.filter(|(_, text)| text.contains("{{") && text.contains("}}"));
        with_placeholders
            .map(|(key, _): (String, _)| {
                format!("`{key}` has no placeholders, so its {{{{…}}}} is sent as it is written")
            })
            .collect()
    }

    /// Checks that some login is given, as IoTDB needs.
    pub fn require_login(&self) -> Result<(), Invalid> {
        if self.has_login() {
            return Ok(());
        }
        Err(Invalid::new("username", "is missing; IoTDB's REST service needs a login"))
    }

    pub(super) fn has_login(&self) -> bool {
        self.authorization().is_some()
            || self.headers.keys().any(|name| name.eq_ignore_ascii_case("authorization"))
    }

    /// Returns the settings for another server, with these timeouts, and with this `tls` unless it has its own.
    pub(super) fn for_other_server(
        &self,
        endpoint: &SecretUrl,
        tls: Option<&TlsSettings>,
    ) -> Result<Self, Invalid> {
        let inherited = (endpoint.expose().scheme() == "https").then_some(&self.tls);
        let settings = Self {
            endpoint: endpoint.clone(),
            headers: BTreeMap::new(),
            username: None,
            password: None,
            bearer_token: None,
            tls: tls.or(inherited).cloned().unwrap_or_default(),
            pool_size: Some(Count(1)),
            ..*self
        };
        settings.validate()?;
        Ok(settings)
    }

    /// Returns the texts that may be secrets: the login, the headers' words, and the long parts of the URL.
    pub(super) fn secrets(&self) -> Vec<String> {
        let url = self.endpoint.expose();
        let of_url = url[Position::BeforePath..]
            .split(['/', '?', '&', '='])
            .filter(|part| part.len() >= MIN_URL_SECRET_LEN);
        let authorization = self.authorization();
        let own_headers = self.headers.iter().filter(|(name, _)| {
            !["content-type", "accept", "user-agent"].iter().any(|plain| name.eq_ignore_ascii_case(plain))
        });
        let of_headers = own_headers.map(|(_, value)| value.expose()).chain(authorization.as_deref());
        let words =
            of_headers.flat_map(str::split_whitespace).filter(|word| !["Basic", "Bearer"].contains(word));
        let passwords = self.password.as_ref().map(Secret::expose).into_iter().chain(url.password());
        of_url.chain(words).chain(passwords).map(String::from).collect()
    }

    /// Returns the endpoint without its login.
    pub(super) fn uri(&self) -> Result<Uri, Invalid> {
        let url = self.endpoint.expose();
        let text = format!("{}://{}", url.scheme(), &url[Position::BeforeHost..Position::AfterQuery]);
        text.parse().map_err(|cause| Invalid::new("endpoint", cause))
    }

    /// Returns the headers of each request, with the login among them.
    pub(super) fn headers_with_login(&self) -> Result<HeaderMap, Invalid> {
        let mut headers = self.headers()?;
        if !headers.contains_key(header::AUTHORIZATION)
            && let Some(login) = self.authorization()
        {
            let login = header_value("bearer_token", &login.into())?;
            headers
                .try_insert(header::AUTHORIZATION, login)
                .map_err(|cause| Invalid::new("headers", cause))?;
        }
        Ok(headers)
    }

    /// The value of the Authorization header for `username`, `bearer_token` or the URL's login, if one is given.
    fn authorization(&self) -> Option<String> {
        let basic = |parts: [&[u8]; 2]| format!("Basic {}", BASE64_STANDARD.encode(parts.join(&b':')));
        if let Some(name) = &self.username {
            let password = self.password.as_ref().map_or("", Secret::expose);
            return Some(basic([name.as_bytes(), password.as_bytes()]));
        }
        if let Some(token) = &self.bearer_token {
            return Some(format!("Bearer {}", token.expose()));
        }
        let url = self.endpoint.expose();
        let name = Vec::from_iter(percent_decode_str(url.username()));
        let password = Vec::from_iter(percent_decode_str(url.password().unwrap_or_default()));
        if name.is_empty() && password.is_empty() {
            return None;
        }
        Some(basic([&name, &password]))
    }

    /// Returns our default headers, overridden by the configured ones.
    fn headers(&self) -> Result<HeaderMap, Invalid> {
        let json = HeaderValue::from_static("application/json");
        let agent = HeaderValue::from_static(concat!("afterwrite/", env!("CARGO_PKG_VERSION")));
        let mut headers = HeaderMap::from_iter([
            (header::CONTENT_TYPE, json.clone()),
            (header::ACCEPT, json),
            (header::USER_AGENT, agent),
        ]);
        for (name, value) in &self.headers {
            let key = format!("headers.{name}");
            let name =
                HeaderName::try_from(name).map_err(|_| Invalid::new(&key, "is not a valid header name"))?;
            if [header::CONTENT_LENGTH, header::TRANSFER_ENCODING].contains(&name) {
                return Err(Invalid::new(&key, "is set by afterwrite for each message; remove this header"));
            }
            headers
                .try_insert(name, header_value(&key, value)?)
                .map_err(|cause| Invalid::new(&key, cause))?;
        }
        Ok(headers)
    }
}

/// Makes a header's value, and marks it as sensitive.
fn header_value(key: &str, text: &Secret) -> Result<HeaderValue, Invalid> {
    let value = HeaderValue::try_from(text.expose());
    let mut value = value.map_err(|_| Invalid::new(key, "cannot hold line breaks or control characters"))?;
    value.set_sensitive(true);
    Ok(value)
}
