//! A URL whose login, path or query may hold a secret.

use std::fmt;

use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::is_loopback;

/// A URL that prints only as its scheme, host and port.
#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct SecretUrl(Url);

impl SecretUrl {
    /// Returns the whole URL, secrets included.
    pub fn expose(&self) -> &Url {
        &self.0
    }

    pub fn is_loopback(&self) -> bool {
        self.0.host_str().is_some_and(is_loopback)
    }
}

impl TryFrom<String> for SecretUrl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match Url::parse(text.trim()) {
            Ok(url) if url.has_host() => Ok(Self(url)),
            Ok(_) | Err(url::ParseError::RelativeUrlWithoutBase) => {
                Err("expected a URL such as scheme://host:port, which begins with its scheme, such as http or mqtt".into())
            }
            Err(cause) => Err(format!("expected a URL such as scheme://host:port ({cause})")),
        }
    }
}

impl fmt::Display for SecretUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.0.scheme(), self.0.host_str().unwrap_or_default())?;
        if let Some(port) = self.0.port() {
            write!(f, ":{port}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for SecretUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
