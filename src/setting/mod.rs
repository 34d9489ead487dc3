//! Kinds of value that the settings of several parts share.

mod file;
mod keys;
mod secret;
pub mod table;

use std::any::Any;
use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use schemars::JsonSchema;
use serde::de::{self, DeserializeOwned, IntoDeserializer};
use serde::{Deserialize, Deserializer, Serialize};

pub use file::{FilePath, FileRecorder, ReadFiles};
pub use keys::{Keys, key_names};
pub use secret::{MASK, Secret, Secrets, is_secret, secret_start, shown};

/// The longest [`Period`]: more than any setting needs, and short enough to add to any clock.
const MAX_DURATION: Duration = Duration::from_secs(100 * 366 * 86_400);

/// A setting that is well-formed but cannot work.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{key}{}{problem}", if key.is_empty() { "" } else { ": " })]
pub struct Invalid {
    pub key: String,
    pub problem: String,
}

impl Invalid {
    /// Refuses a setting that this build cannot serve.
    #[cfg(not(feature = "full"))]
    pub fn needs_feature(key: &str, feature: &str) -> Self {
        let advice = format!("build it with `--features {feature}`, or without `--no-default-features`");
        Self::new(
            key,
            format!("needs the Cargo feature `{feature}`, which this build of afterwrite lacks; {advice}"),
        )
    }

    pub fn new(key: &str, problem: impl fmt::Display) -> Self {
        Self { key: key.into(), problem: problem.to_string() }
    }

    /// Prefixes the key with the name of its table.
    pub fn under(self, table: &str) -> Self {
        Self { key: format!("{table}.{}", self.key).trim_end_matches('.').into(), ..self }
    }
}

/// Equality for settings behind a trait, by which a reload tells what has changed. Deriving `PartialEq` gives it.
pub trait Comparable: Any {
    fn equals(&self, other: &dyn Any) -> bool;
}

impl<T: Any + PartialEq> Comparable for T {
    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

/// Returns the end of an error about an unknown name: the closest of the `known` names, or else a list of
/// them.
pub fn suggest<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> String {
    // Comparing two names takes the product of their lengths.
    const MAX_LEN: usize = 100;
    let name = format!("{name:.MAX_LEN$}");
    let known = Vec::from_iter(known.filter(|known| known.len() <= MAX_LEN));
    let scored = known
        .iter()
        .map(|candidate| (strsim::jaro_winkler(&name.to_lowercase(), &candidate.to_lowercase()), candidate));
    match scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((_, closest)) => format!("; did you mean `{closest}`?"),
        None if known.is_empty() || known.len() > MAX_LEN => String::new(),
        None => format!("; expected one of: {}", known.join(", ")),
    }
}

/// Reads one of an enum's lower-case names in any letter case.
pub fn any_case<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<T, D::Error> {
    T::deserialize(String::deserialize(deserializer)?.to_lowercase().into_deserializer())
}

/// [`any_case`] for a setting that may be left out.
pub fn some_any_case<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    any_case(deserializer).map(Some)
}

/// Reads a list, or one text of comma-separated items, as an environment variable has to give it.
pub fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    struct Items;
    impl<'de> de::Visitor<'de> for Items {
        type Value = Vec<String>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list of texts")
        }

        fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
            Ok(text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(String::from).collect())
        }

        fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
            Vec::deserialize(de::value::SeqAccessDeserializer::new(items))
        }
    }
    deserializer
        .deserialize_any(Items)?
        .into_iter()
        .map(|item| T::deserialize(item.into_deserializer()))
        .collect()
}

/// [`list`] for a setting that may be left out.
pub fn some_list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Option<Vec<T>>, D::Error> {
    list(deserializer).map(Some)
}

/// A setting that is a list of texts, or one text that its reader splits at the commas between its items.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a text or a list of texts")]
pub enum TextOrList {
    Text(String),
    List(Vec<String>),
}

/// A whole number from 1 to `MAX`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(extend("type" = "integer", "minimum" = 1, "maximum" = MAX))]
pub struct Count<const MAX: usize>(pub usize);

impl<const MAX: usize> Count<MAX> {
    /// Returns a constant count. It takes no argument, so that `#[serde(default = "…")]` can name it.
    pub fn of<const NUMBER: usize>() -> Self {
        Self(NUMBER)
    }
}

impl<const MAX: usize> TryFrom<String> for Count<MAX> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let number = text.trim().parse().ok().filter(|number| (1..=MAX).contains(number));
        number.map(Self).ok_or_else(|| format!("expected a whole number from 1 to {MAX}"))
    }
}

/// A duration with its unit, such as `5ms` or `24h`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Period(pub Duration);

impl Period {
    pub const fn millis(millis: u64) -> Self {
        Self(Duration::from_millis(millis))
    }

    pub fn seconds<const SECONDS: u64>() -> Self {
        Self(Duration::from_secs(SECONDS))
    }

    /// Returns the duration, or an error for `key` if it is zero.
    pub fn positive(self, key: &str) -> Result<Duration, Invalid> {
        if self.0.is_zero() {
            return Err(Invalid::new(key, "must be above zero"));
        }
        Ok(self.0)
    }
}

impl TryFrom<String> for Period {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match humantime::parse_duration(text.trim()) {
            Ok(duration) if duration <= MAX_DURATION => Ok(Self(duration)),
            Ok(_) => Err("a duration is at most 100 years".into()),
            Err(cause) => Err(format!("expected a duration such as \"5ms\" or \"24h\": {cause}")),
        }
    }
}

impl From<Period> for String {
    fn from(period: Period) -> Self {
        humantime::format_duration(period.0).to_string()
    }
}

/// A number of bytes, such as `512KiB` or `10GB`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(extend("type" = ["string", "integer"]))]
pub struct Size(pub u64);

impl Size {
    pub fn bytes<const BYTES: u64>() -> Self {
        Self(BYTES)
    }

    /// Returns the size, or an error for `key` if it is not from `min` to `max`.
    pub fn within(self, key: &str, min: u64, max: u64) -> Result<u64, Invalid> {
        if !(min..=max).contains(&self.0) {
            return Err(Invalid::new(key, format!("must be from {} to {}", ByteSize(min), ByteSize(max))));
        }
        Ok(self.0)
    }
}

impl TryFrom<String> for Size {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let size = text.trim().parse::<ByteSize>();
        size.map(|size| Self(size.0.min(i64::MAX as u64 / 2)))
            .map_err(|_| "expected a size such as \"512KiB\" or \"10GiB\"")
    }
}

impl From<Size> for String {
    fn from(size: Size) -> Self {
        size.0.to_string()
    }
}
