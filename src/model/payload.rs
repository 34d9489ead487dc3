//! What the readers of payloads share.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;

/// A JSON string, borrowed unless it has escapes.
#[derive(Debug, Deserialize, PartialEq)]
#[serde(transparent)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// One object of a message in [`super::Format::Typed`].
#[derive(Deserialize)]
pub struct Typed<'a> {
    #[serde(borrow)]
    pub device: Cow<'a, str>,
    #[serde(borrow)]
    pub measurement: Cow<'a, str>,
    pub timestamp: i64,
    pub value: &'a RawValue,
    #[serde(rename = "type")]
    pub type_name: &'a str,
}

pub fn without_bom(payload: &[u8]) -> &[u8] {
    payload.strip_prefix("\u{feff}".as_bytes()).unwrap_or(payload)
}
