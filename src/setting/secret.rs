//! Secrets, and how they are kept out of what is shown.

use std::borrow::Cow;

use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use url::{Position, Url};

const MASK: &str = "******";
const TELLING_WORDS: [&str; 8] =
    ["passw", "pwd", "secret", "token", "credential", "apikey", "privatekey", "authoriz"];
/// A shorter secret would mask parts of ordinary words and numbers.
const MIN_SOUGHT_LEN: usize = 4;

/// It does not print.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(transparent)]
pub struct Secret(SecretString);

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

/// For telling whether a setting has changed. It does not take constant time.
impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.expose() == other.expose()
    }
}

/// As far as an attribute's name tells.
pub fn is_secret(name: &str) -> bool {
    let name = name.to_lowercase().replace(['_', '-'], "");
    TELLING_WORDS.iter().any(|word| name.contains(word))
}

/// An attribute's value as it may be shown. A URL ends at its port.
pub fn shown<'a>(name: &str, value: &'a str) -> Cow<'a, str> {
    match Url::parse(value).ok().filter(Url::has_host) {
        _ if is_secret(name) => MASK.into(),
        Some(url) => format!("{}://{}", url.scheme(), &url[Position::BeforeHost..Position::AfterPort]).into(),
        None => value.into(),
    }
}

/// The attributes of one script that must not show in what it logs or throws.
#[derive(Clone, Default)]
pub struct Secrets(Vec<(String, String)>);

impl Secrets {
    pub fn among<'a>(attributes: impl Iterator<Item = (&'a String, &'a String)>) -> Self {
        let pairs = attributes.map(|(name, value)| (value.clone(), shown(name, value).into_owned()));
        let mut pairs =
            Vec::from_iter(pairs.filter(|(value, shown)| value != shown && value.len() >= MIN_SOUGHT_LEN));
        pairs.sort_by_key(|(value, _)| std::cmp::Reverse(value.len()));
        Self(pairs)
    }

    pub fn mask(&self, text: &str) -> String {
        self.0.iter().fold(text.into(), |text, (secret, shown)| text.replace(secret, shown))
    }
}
