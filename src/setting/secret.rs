//! Secrets, and how they are kept out of what is shown.

use std::borrow::Cow;

use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use url::{Position, Url};

pub const MASK: &str = "******";
/// Words that mark an attribute as a secret if its name contains one.
const SECRET_WORDS: [&str; 12] = [
    "passw",
    "pwd",
    "secret",
    "token",
    "credential",
    "apikey",
    "api_key",
    "api-key",
    "privatekey",
    "private_key",
    "private-key",
    "authoriz",
];
/// The shortest secret that is masked in a script's output. A shorter one would mask parts of ordinary words
/// and numbers.
const MIN_MASKED_LEN: usize = 4;

/// A text that is hidden from `Debug` output.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Secret(#[schemars(with = "String")] SecretString);

impl Secret {
    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

/// Tells whether a setting has changed. The comparison does not take constant time.
impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.expose() == other.expose()
    }
}

/// Whether an attribute's name suggests that its value is a secret.
pub fn is_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    SECRET_WORDS.iter().any(|word| name.contains(word))
}

/// Returns the earliest offset at which a secret could begin, in text of any kind.
pub fn secret_start(text: &str) -> Option<usize> {
    let text = text.to_ascii_lowercase();
    SECRET_WORDS.iter().chain(&["://"]).filter_map(|word| Some(text.find(word)? + word.len())).min()
}

/// Returns an attribute's value as it may be shown. A secret is masked, and a URL is cut after its port.
pub fn shown<'a>(name: &str, value: &'a str) -> Cow<'a, str> {
    if is_secret(name) {
        return MASK.into();
    }
    let is_clear = |url: &Url| url.has_host() && !url[Position::AfterPort..].contains('@');
    match Url::parse(value).ok().filter(is_clear) {
        Some(url) => format!("{}://{}", url.scheme(), &url[Position::BeforeHost..Position::AfterPort]).into(),
        None if value.contains("://") => MASK.into(),
        None => value.into(),
    }
}

/// Texts that must not show in what a script logs or a receiver answers, each with the form that may.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Secrets(Vec<(Secret, String)>);

impl Secrets {
    /// Picks the secrets among pairs of names and values.
    pub fn among<'a>(attributes: impl Iterator<Item = (&'a String, &'a String)>) -> Self {
        let mut secrets = Self::default();
        secrets.add_pairs(attributes.map(|(name, value)| (value.clone(), shown(name, value).into_owned())));
        secrets
    }

    /// Adds texts that are masked whole.
    pub fn add(&mut self, texts: impl IntoIterator<Item = impl Into<String>>) {
        self.add_pairs(texts.into_iter().map(|text| (text.into(), MASK.into())));
    }

    fn add_pairs(&mut self, pairs: impl Iterator<Item = (String, String)>) {
        let masked = pairs.filter(|(value, shown)| value != shown && value.len() >= MIN_MASKED_LEN);
        self.0.extend(masked.map(|(value, shown)| (value.into(), shown)));
        self.0.sort_by_key(|(value, _)| std::cmp::Reverse(value.expose().len()));
    }

    /// Replaces each secret in the text with its shown form, the longest first.
    pub fn mask(&self, text: &str) -> String {
        self.0.iter().fold(text.into(), |text, (secret, shown)| text.replace(secret.expose(), shown))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_shown_up_to_its_port_or_not_at_all() {
        assert_eq!(shown("url", "https://u:hunter2@host:8/hunter2?k=hunter2"), "https://host:8");
        for unclear in
            ["jdbc:iotdb://u:hunter2@host/", "http://u:12#34@host/a", "http://a:1,http://b:2/hunter2"]
        {
            assert_eq!(shown("url", unclear), MASK);
        }
    }
}
