//! Gives messages the shape that a receiver asks for, by a sink's `body` and `envelope`.
//!
//! Queues and dead letters hold the fixed template, and a message is shaped only as it is sent. So a corrected
//! `body` applies to the backlog too, and a secret in a body is never stored.

mod item;
mod payloads;
mod template;
#[cfg(test)]
mod tests;

use schemars::JsonSchema;
use serde::Deserialize;

pub use item::{ALERT_NAMES, Item, is_known_name};
pub use payloads::Payloads;

use super::{Encoder, Message, MessageFormat};
use crate::setting::table::{Table, typed_part};
use crate::setting::{Invalid, Keys, Secrets, suggest};
use template::JsonTemplate;

/// The placeholder in `envelope` that stands for the array of items.
const ITEMS: &str = "items";

#[derive(Deserialize, JsonSchema)]
struct ShapeKeys {
    /// The JSON of one point or alert, with placeholders within its strings, such as '{"v": "{{.value}}"}'.
    /// Without an `envelope`, each one is a message of its own. The default is the fixed template.
    body: Option<String>,
    /// The JSON of a batch, in which "{{.items}}" becomes the array of bodies, such as '{"records":
    /// "{{.items}}"}'.
    envelope: Option<String>,
}

/// A sink's `body` and `envelope`. The default is the fixed template in an array.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Shape {
    body: Option<JsonTemplate>,
    /// The envelope's parts before and after its items.
    envelope: Option<[JsonTemplate; 2]>,
    /// The texts in both templates that must not be shown.
    pub secrets: Secrets,
}

impl Shape {
    pub fn keys() -> Keys {
        Keys::of::<ShapeKeys>()
    }

    /// Reads `body` and `envelope`, and passes them and the rest of the table to `read`.
    pub fn read_with<T>(
        table: Table,
        format: MessageFormat,
        read: impl FnOnce(Self, Table) -> Result<T, Invalid>,
    ) -> Result<T, Invalid> {
        let mut secrets = Secrets::default();
        for value in ["body", "envelope"].into_iter().filter_map(|key| table.get(key)) {
            secrets.add(template::secrets_in(&value.to_string(), value.origin()));
        }
        typed_part(table, |ShapeKeys { body, envelope }, rest| {
            let parse = |key: &str, text: String| {
                let template = JsonTemplate::parse(&text).map_err(|problem| Invalid::new(key, problem))?;
                check_names(&template, key, format).map_err(|problem| Invalid::new(key, problem))?;
                Ok(template)
            };
            let body = body.map(|text| parse("body", text)).transpose()?;
            let envelope = envelope.map(|text| {
                let advice = r#"needs the string "{{.items}}" exactly once, as a value of its own"#;
                parse("envelope", text)?.split_at(ITEMS).ok_or_else(|| Invalid::new("envelope", advice))
            });
            read(Self { body, envelope: envelope.transpose()?, secrets }, rest)
        })
    }

    /// Whether messages are in the fixed template.
    pub fn is_fixed(&self) -> bool {
        self.body.is_none() && self.envelope.is_none()
    }

    /// Whether each point or alert is a message of its own.
    pub fn is_single(&self) -> bool {
        self.body.is_some() && self.envelope.is_none()
    }

    /// Returns the payload that carries just this object of the fixed template, with secrets masked.
    pub fn shown_alone(&self, object: &str) -> String {
        let message = Message::new(Encoder::default(), "[]".into(), Vec::new(), Vec::new());
        let masked = |template: &JsonTemplate| template.masked(&self.secrets);
        let envelope = self.envelope.as_ref().map(|parts| parts.each_ref().map(masked));
        let shape = Self { body: self.body.as_ref().map(masked), envelope, ..Self::default() };
        let mut payloads = Payloads::new(&shape, &message, [].into_iter());
        payloads.push((), &Item::new(object.as_bytes()), usize::MAX);
        let payload = payloads.finish().pop().unwrap_or_default().1;
        String::from_utf8_lossy(&payload).into()
    }

    /// Returns the names in the placeholders, less `items`.
    pub fn placeholders(&self) -> impl Iterator<Item = &str> {
        self.body.iter().chain(self.envelope.iter().flatten()).flat_map(JsonTemplate::names)
    }
}

/// Checks that the format has a value for each placeholder of the template under `key`.
fn check_names(template: &JsonTemplate, key: &str, format: MessageFormat) -> Result<(), String> {
    if format == MessageFormat::Iotdb {
        return Err("does not go with format = \"iotdb\", whose rows IoTDB must be able to read".into());
    }
    for name in template.names() {
        if name == ITEMS {
            if key != "envelope" {
                return Err("{{.items}} belongs in `envelope`; `body` is one point or alert".into());
            }
        } else if !is_known_name(name, format) {
            let advice = if ALERT_NAMES.contains(&name) || name == "alertname" {
                "; set format = \"alerts\" to send alerts".into()
            } else if is_known_name(name, MessageFormat::Changes) {
                "; format = \"changes\" has it".into()
            } else {
                suggest(name, item::POINT_NAMES.into_iter().chain(["node1, node2…"]))
            };
            return Err(format!("a point has no {{{{.{name}}}}}{advice}"));
        }
    }
    Ok(())
}
