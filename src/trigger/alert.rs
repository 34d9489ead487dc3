//! An alert's settings, and the templates for its labels and annotations.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::attributes::Texts;
use crate::codec::placeholders::{self, node_number};
use crate::expression::Attribute;
use crate::model::{Alert, Micros, Precision, Value, path};
use crate::setting::{self, Invalid, Period, suggest};

/// The label that holds an alert's name.
const NAME: &str = "alertname";
/// The placeholders that are the same for every point of a series.
const SUBJECT: [&str; 3] = ["device", "measurement", "series"];
/// The placeholders that change from one point to the next.
const READING: [&str; 2] = ["value", "timestamp"];
/// A label or annotation is cut here, so that one long reading cannot make an alert too large to post.
const MAX_TEXT_LEN: usize = 16 << 10;
/// The most labels that an alert can have, and the most annotations.
const MAX_ENTRIES: usize = 100;

/// A trigger's `alert` table, as a user writes it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AlertSettings {
    /// The condition under which the alert fires, such as "value > 100". Each series or group fires on its
    /// own. Give this or `silent_for`.
    pub when: Option<String>,
    /// A condition such as "value < 95". The alert resolves once `when` is false and this is true. By default
    /// it resolves as soon as `when` is false.
    pub clear: Option<String>,
    /// How long `when` must hold before the alert fires, in the points' own time. The default is "0s".
    #[serde(rename = "for")]
    pub hold: Option<Period>,
    /// Fires when no point has come for so long, such as "10m", and resolves at the next. Give this or
    /// `when`.
    pub silent_for: Option<Period>,
    /// What must keep reporting for `silent_for`: each `device`, which is the default, or each `series`.
    #[serde(deserialize_with = "setting::any_case")]
    pub per: Per,
    /// The devices or series that `silent_for` watches even if they have never reported.
    #[serde(deserialize_with = "setting::list")]
    pub expected: Vec<String>,
    /// The alert's identity, besides `alertname` and `series` or `device`; an empty text removes a label.
    /// They can hold placeholders such as {{.device}}, but not {{.value}} or {{.timestamp}}.
    pub labels: Texts,
    /// The alert's texts, which are filled in when it fires. They can hold placeholders such as {{.series}}
    /// and {{.value}}.
    pub annotations: Texts,
}

/// Whether `silent_for` watches each device or each series.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Per {
    #[default]
    Device,
    Series,
}

/// An alert that was announced, with all that its resolution must repeat.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Firing {
    pub alert: Alert,
    /// With `measurement`, the series that carries the alert to sinks that take points.
    pub device: String,
    pub measurement: String,
    pub precision: Precision,
    /// The one sink that gets the alert, if a script has chosen one.
    pub only: Option<String>,
}

impl Firing {
    /// Estimates the alert's memory in bytes.
    pub fn size(&self) -> usize {
        let texts = self.alert.labels.iter().chain(&self.alert.annotations);
        // Each map has a node of its own.
        1200 + self.device.len()
            + self.measurement.len()
            + texts.map(|(name, text)| 64 + name.len() + text.len()).sum::<usize>()
    }
}

/// The series or device that an alert is about, with the values for its placeholders. A whole device has an
/// empty measurement.
pub struct Subject<'a> {
    pub device: &'a str,
    pub measurement: &'a str,
    /// The values of `group_by`, if the alert is about the series' group.
    pub group: Option<&'a [Option<String>]>,
    pub timestamp: Option<i64>,
    pub value: Option<&'a Value<'a>>,
    pub attribute_names: &'a [String],
    pub attributes: &'a [Attribute],
}

impl Subject<'_> {
    /// Returns the value of a placeholder.
    fn get(&self, name: &str) -> Option<Cow<'_, str>> {
        match name {
            "device" => Some(self.device.into()),
            "measurement" => Some(self.measurement.into()),
            "series" => {
                Some([self.device, self.measurement].join(".").trim_end_matches('.').to_owned().into())
            }
            "timestamp" => self.timestamp.map(|timestamp| timestamp.to_string().into()),
            "value" => self.value.map(Value::text),
            _ if let Some(number) = node_number(name) => {
                path::node(self.device, self.measurement, number).map(path::unquote)
            }
            _ => self
                .attribute_names
                .iter()
                .zip(self.attributes)
                .find(|(known, _)| *known == name)
                .map(|(_, one)| one.text.as_str().into()),
        }
    }
}

/// The templates for an alert's labels and annotations.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AlertText {
    pub labels: Texts,
    pub annotations: Texts,
}

impl AlertText {
    /// Checks the number and names of the entries, and that no label depends on the reading.
    pub fn check(&self) -> Result<(), Invalid> {
        for (kind, texts) in [("labels", &self.labels), ("annotations", &self.annotations)] {
            let is_plain = |name: &str| {
                name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
                    && name.starts_with(|c: char| !c.is_ascii_digit())
            };
            if texts.len() > MAX_ENTRIES {
                return Err(Invalid::new(kind, format!("has more than {MAX_ENTRIES} entries")));
            }
            if let Some(name) = texts.keys().find(|name| !is_plain(name) || name.len() > 256) {
                let rule = "a name has up to 256 ASCII letters, digits and _, and starts with no digit";
                return Err(Invalid::new(&format!("{kind}.{name:.256}"), rule));
            }
        }
        for (name, text) in &self.labels {
            if placeholders::names(text).any(|placeholder| READING.contains(&placeholder)) {
                return Err(Invalid::new(
                    &format!("labels.{name}"),
                    "labels are an alert's identity, so each reading would be a new alert; put it in an annotation",
                ));
            }
        }
        Ok(())
    }

    /// Returns the names in the placeholders of the labels and annotations.
    pub fn placeholders(&self) -> impl Iterator<Item = &str> {
        self.labels.values().chain(self.annotations.values()).flat_map(|text| placeholders::names(text))
    }

    /// Warns of the placeholders that will always be empty.
    pub fn warnings(&self, attributes: &[String], has_groups: bool) -> Vec<String> {
        let mut warnings = Vec::new();
        let mut warn_of_unknown = |texts: &Texts, known: &[&str]| {
            for name in texts.values().flat_map(|text| placeholders::names(text)) {
                if !known.contains(&name) && node_number(name).is_none() {
                    let suggestion = suggest(name, known.iter().copied());
                    warnings.push(format!("{{{{.{name}}}}} in its alert will be empty{suggestion}"));
                }
            }
        };
        let mut known = Vec::from(SUBJECT);
        known.extend(attributes.iter().map(String::as_str));
        warn_of_unknown(&self.labels, &known);

        // Annotations can also use the reading and the labels.
        known.extend(READING);
        known.push(NAME);
        known.extend(has_groups.then_some("group"));
        known.extend(self.labels.keys().map(String::as_str));
        warn_of_unknown(&self.annotations, &known);
        warnings
    }

    /// Fills in the labels, on top of the default ones. As in Alertmanager, an empty label counts as absent.
    pub fn labels(&self, trigger: &str, subject: &Subject<'_>) -> Texts {
        let about = if subject.measurement.is_empty() { "device" } else { "series" };
        let mut labels = Texts::new();
        labels.insert(NAME.into(), trigger.into());
        match subject.group {
            Some(values) => {
                let values = Vec::from_iter(values.iter().map(|value| value.as_deref().unwrap_or("null")));
                labels.insert("group".into(), values.join(", "))
            }
            None => labels.insert(about.into(), subject.get(about).unwrap_or_default().into_owned()),
        };
        for (name, text) in &self.labels {
            labels.insert(name.clone(), filled(text, |name| subject.get(name)));
        }
        labels.retain(|_, text| !text.is_empty());
        labels.entry(NAME.into()).or_insert_with(|| trigger.into());
        labels
    }

    /// Fills in the annotations, and returns an alert that fires from `clock` on.
    pub fn alert(&self, labels: Texts, subject: &Subject<'_>, clock: Micros) -> Alert {
        let annotations = self.annotations(&labels, subject);
        Alert::firing(labels, annotations, clock)
    }

    pub fn annotations(&self, labels: &Texts, subject: &Subject<'_>) -> Texts {
        let value_of = |name: &str| labels.get(name).map(Cow::from).or_else(|| subject.get(name));
        self.annotations.iter().map(|(name, text)| (name.clone(), filled(text, value_of))).collect()
    }

    /// Whether an annotation changes from one reading to the next.
    pub fn shows_reading(&self) -> bool {
        self.annotations
            .values()
            .flat_map(|text| placeholders::names(text))
            .any(|name| READING.contains(&name))
    }
}

/// Fills in a template, and cuts the result at [`MAX_TEXT_LEN`].
fn filled<'a>(text: &str, value_of: impl Fn(&str) -> Option<Cow<'a, str>>) -> String {
    let mut filled = placeholders::fill(text, value_of);
    filled.truncate(filled.floor_char_boundary(MAX_TEXT_LEN));
    filled
}
