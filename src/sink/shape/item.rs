//! The values that one point, change or alert has for placeholders.

use std::borrow::Cow;
use std::cell::OnceCell;

use serde::Deserialize;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use crate::codec::placeholders::node_number;
use crate::model::{Members, Text, path, put_text};
use crate::sink::MessageFormat;

/// The placeholders of a point, besides `node1` and its like.
pub(super) const POINT_NAMES: [&str; 5] = ["device", "measurement", "series", "timestamp", "value"];
/// The further members of a change. Most changes lack some of them, which is no cause for a warning.
const CHANGE_NAMES: [&str; 14] = [
    "op",
    "type",
    "precision",
    "range",
    "not_null",
    "key",
    "cql_type",
    "write_time",
    "ttl",
    "expires",
    "marks_row",
    "element",
    "elements",
    "rows",
];
/// The placeholders that every alert has. They win over a label or an annotation of the same name.
pub const ALERT_NAMES: [&str; 7] =
    ["status", "action", "fingerprint", "labels", "annotations", "startsAt", "endsAt"];

/// Whether an item in this format can have a value for the placeholder. An alert's labels can have any name.
pub fn is_known_name(name: &str, format: MessageFormat) -> bool {
    format == MessageFormat::Alerts
        || POINT_NAMES.contains(&name)
        || node_number(name).is_some()
        || (format == MessageFormat::Changes && CHANGE_NAMES.contains(&name))
}

/// The value of one placeholder.
pub enum Field<'a> {
    Text(Cow<'a, str>),
    /// A value as the fixed template spells it, so that a number keeps all its digits.
    Json(&'a RawValue),
}

impl<'a> Field<'a> {
    /// Returns the value as text, which is empty for a null.
    pub fn into_text(self) -> Cow<'a, str> {
        match self {
            Self::Text(text) => text,
            Self::Json(json) if json.get() == "null" => "".into(),
            Self::Json(json) if json.get().starts_with('"') => {
                Text::deserialize(json).map(|text| text.0).unwrap_or_default()
            }
            Self::Json(json) => json.get().into(),
        }
    }

    /// Appends the value as JSON.
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Text(text) => put_text(out, text),
            Self::Json(json) => out.extend_from_slice(json.get().as_bytes()),
        }
    }
}

/// One object of a message in the fixed template. It is parsed when a placeholder first asks for a value.
pub struct Item<'a> {
    pub json: &'a [u8],
    members: OnceCell<Members<'a>>,
    /// An alert's labels and then its annotations. `None` for a point.
    alert_texts: OnceCell<Option<Members<'a>>>,
    /// The first placeholder that had no value.
    missing: OnceCell<String>,
}

impl<'a> Item<'a> {
    pub fn new(json: &'a [u8]) -> Self {
        Self { json, members: OnceCell::new(), alert_texts: OnceCell::new(), missing: OnceCell::new() }
    }

    /// Returns a placeholder's value, and notes it if there is none.
    pub fn get(&self, name: &str) -> Option<Field<'a>> {
        let field = match self.alert_texts() {
            Some(texts) => self.of_alert(texts, name),
            None => self.of_point(name),
        };
        if field.is_none() && (self.alert_texts().is_some() || !CHANGE_NAMES.contains(&name)) {
            self.missing.get_or_init(|| name.into());
        }
        field
    }

    /// Returns a placeholder's value as text, which is empty if there is none.
    pub fn text(&self, name: &str) -> Cow<'a, str> {
        self.get(name).map(Field::into_text).unwrap_or_default()
    }

    /// Names the first placeholder that had no value, and the item.
    pub(super) fn missing(&self) -> Option<String> {
        let name = self.missing.get()?;
        let subject = self.text(if self.alert_texts().is_some() { "alertname" } else { "series" });
        Some(format!("{{{{.{name}}}}} of {subject}"))
    }

    fn members(&self) -> &Members<'a> {
        self.members.get_or_init(|| serde_json::from_slice(self.json).unwrap_or_default())
    }

    fn alert_texts(&self) -> Option<&Members<'a>> {
        let read = || {
            let mut texts = Members::deserialize(self.members().get("labels")?).ok()?;
            texts.0.extend(Members::deserialize(self.members().get("annotations")?).ok()?.0);
            Some(texts)
        };
        self.alert_texts.get_or_init(read).as_ref()
    }

    fn of_point(&self, name: &str) -> Option<Field<'a>> {
        if let Some(json) = self.members().get(name) {
            return Some(Field::Json(json));
        }
        let text = |name| self.members().get(name).map(|json| Field::Json(json).into_text());
        of_series(&text("device")?, &text("measurement")?, name)
    }

    fn of_alert(&self, texts: &Members<'a>, name: &str) -> Option<Field<'a>> {
        match name {
            // These are the words that paging services have for the status.
            "action" => {
                Some(Field::Text(if self.text("status") == "firing" { "trigger" } else { "resolve" }.into()))
            }
            // Labels are written in the order of their names, so an alert's firing and its end agree in this.
            "fingerprint" => {
                let digest = Sha256::digest(self.members().get("labels")?.get());
                Some(Field::Text(hex::encode(digest.get(..16)?).into()))
            }
            _ if let Some(json) = self.members().get(name).or_else(|| texts.get(name)) => {
                Some(Field::Json(json))
            }
            _ if let Some(series) = texts.get("series") => {
                let series = Field::Json(series).into_text();
                let (device, measurement) = path::split_last(&series);
                of_series(device, measurement, name)
            }
            "series" if let Some(group) = texts.get("group") => Some(Field::Json(group)),
            _ => of_series(&Field::Json(texts.get("device")?).into_text(), "", name),
        }
    }
}

/// Returns a part of a series' path. A whole device has an empty measurement.
fn of_series(device: &str, measurement: &str, name: &str) -> Option<Field<'static>> {
    let text = match name {
        "device" => device.into(),
        "measurement" => measurement.into(),
        "series" if measurement.is_empty() => device.into(),
        "series" => format!("{device}.{measurement}"),
        _ => path::unquote(path::node(device, measurement, node_number(name)?)?).into_owned(),
    };
    (!text.is_empty()).then(|| Field::Text(text.into()))
}
