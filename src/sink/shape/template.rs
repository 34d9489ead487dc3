//! JSON with placeholders in its strings. Whatever their values are, the result is JSON.

use serde::de::IgnoredAny;
use serde_json::Value as Json;

use super::Item;
use crate::codec::placeholders::{self, Piece};
use crate::model::put_text;
use crate::setting::{Secrets, is_secret};

/// The longest template, in bytes.
const MAX_LEN: usize = 256 << 10;

/// One part of a [`JsonTemplate`].
#[derive(Clone, PartialEq)]
enum Part {
    /// JSON text that is written as it is.
    Literal(Vec<u8>),
    /// A placeholder that is a whole string, and so gives way to a value of any type.
    Value(String),
    /// A placeholder within a longer string or in a member's name.
    Text(String),
}

/// A parsed `body`, or a part of an `envelope`.
#[derive(Clone, Default, PartialEq)]
pub(super) struct JsonTemplate(Vec<Part>);

/// Shows only the placeholders, since the rest can hold secrets.
impl std::fmt::Debug for JsonTemplate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.names()).finish()
    }
}

impl JsonTemplate {
    /// Parses a template, and drops the white space between its tokens. The error quotes none of the text.
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.len() > MAX_LEN {
            return Err(format!("has more than {} KiB", MAX_LEN >> 10));
        }
        serde_json::from_str::<IgnoredAny>(text).map_err(|cause| {
            let line = text.lines().nth(cause.line().saturating_sub(1)).unwrap_or_default();
            let at_fault = line.get(cause.column().saturating_sub(2)..).unwrap_or_default();
            let advice = if at_fault.starts_with("{{") {
                r#"; a placeholder stands within quotes, as in "{{.value}}", and still gives a number"#
            } else {
                ""
            };
            format!("is not JSON: {cause} of this text{advice}")
        })?;
        let mut template = Self::default();
        let mut rest = text;
        while !rest.is_empty() {
            let (tokens, from_string) = rest.split_at(rest.find('"').unwrap_or(rest.len()));
            template.push_literal(tokens.bytes().filter(|byte| !byte.is_ascii_whitespace()));
            let mut strings = serde_json::Deserializer::from_str(from_string).into_iter::<String>();
            let Some(string) = strings.next() else { break };
            let string = string.map_err(|cause| format!("has a string that is not JSON: {cause}"))?;
            rest = from_string.get(strings.byte_offset()..).unwrap_or_default();
            template.push_string(&string, rest.trim_start().starts_with(':'))?;
        }
        Ok(template)
    }

    /// Appends the parts of one string, which is a member's name if `is_name`.
    fn push_string(&mut self, string: &str, is_name: bool) -> Result<(), String> {
        let pieces = Vec::from_iter(placeholders::pieces(string));
        if let [Piece::Name(name)] = pieces.as_slice()
            && !is_name
        {
            self.0.push(Part::Value((*name).into()));
            return Ok(());
        }
        self.push_literal([b'"']);
        for piece in pieces {
            match piece {
                Piece::Name(name) => self.0.push(Part::Text(name.into())),
                Piece::Text(text) if placeholders::has_misspelt(text) => {
                    return Err("a placeholder is written like {{.series}}, with a dot and one name".into());
                }
                Piece::Text(text) => {
                    let mut escaped = Vec::new();
                    put_unquoted(&mut escaped, text);
                    self.push_literal(escaped);
                }
            }
        }
        self.push_literal([b'"']);
        Ok(())
    }

    /// Appends JSON text, and joins it to any that the template ends with.
    fn push_literal(&mut self, text: impl IntoIterator<Item = u8>) {
        match self.0.last_mut() {
            Some(Part::Literal(last)) => last.extend(text),
            _ => self.0.push(Part::Literal(text.into_iter().collect())),
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|part| match part {
            Part::Literal(_) => None,
            Part::Value(name) | Part::Text(name) => Some(name.as_str()),
        })
    }

    /// Returns a copy whose own text has these secrets masked.
    pub fn masked(&self, secrets: &Secrets) -> Self {
        let mask = |part: &Part| match part {
            Part::Literal(text) => Part::Literal(secrets.mask(&String::from_utf8_lossy(text)).into()),
            other => other.clone(),
        };
        Self(self.0.iter().map(mask).collect())
    }

    /// Returns the parts before and after a placeholder, if that occurs just once, as a whole string.
    pub fn split_at(mut self, name: &str) -> Option<[Self; 2]> {
        if self.names().filter(|one| *one == name).count() != 1 {
            return None;
        }
        let at = self.0.iter().position(|part| *part == Part::Value(name.into()))?;
        let after = Self(self.0.split_off(at + 1));
        self.0.pop();
        Some([self, after])
    }

    /// Appends the template with the item's values. A placeholder without a value gives null or empty text.
    pub fn write(&self, item: &Item<'_>, out: &mut Vec<u8>) {
        for part in &self.0 {
            match part {
                Part::Literal(text) => out.extend_from_slice(text),
                Part::Text(name) => put_unquoted(out, &item.text(name)),
                Part::Value(name) => match item.get(name) {
                    Some(field) => field.write(out),
                    None => out.extend_from_slice(b"null"),
                },
            }
        }
    }
}

/// Appends text as the inside of a JSON string.
fn put_unquoted(out: &mut Vec<u8>, text: &str) {
    let start = out.len();
    put_text(out, text);
    out.pop();
    out.remove(start);
}

/// Returns the secrets in a template: the words that came from a variable, and the values of members with
/// names such as `token` or `routing_key`. `written` is the text before its variables were replaced.
pub(super) fn secrets_in(text: &str, written: Option<&str>) -> Vec<String> {
    let mut secrets = Vec::new();
    let mut open = Vec::from_iter(serde_json::from_str::<Json>(text));
    while let Some(json) = open.pop() {
        match json {
            Json::String(text) => {
                let words = text.split(|c: char| c.is_whitespace() || "\"\\{}".contains(c));
                let from_variables =
                    words.filter(|word| written.is_some_and(|written| !written.contains(word)));
                secrets.extend(from_variables.map(String::from));
            }
            Json::Array(elements) => open.extend(elements),
            Json::Object(members) => {
                for (name, value) in members {
                    match value {
                        Json::String(text) if is_secret(&name) || name.ends_with("_key") => {
                            secrets.push(text);
                        }
                        other => open.push(other),
                    }
                }
            }
            _ => {}
        }
    }
    secrets
}
