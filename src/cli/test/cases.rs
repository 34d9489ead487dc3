//! Reads a file of test cases.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value as Json;
use toml::Spanned;

use super::messages::CaseMessage;
use crate::codec::payload::{self, Decoded};
use crate::model::{Batches, DataType, Point, PointWriter, Precision, Value, path};
use crate::setting::{Period, suggest};
use crate::trigger::Simulated;

/// The keys allowed in `expect`: those of an output, and `times` for how often it comes.
const EXPECTED_KEYS: [&str; 14] = [
    "trigger",
    "sink",
    "series",
    "timestamp",
    "value",
    "op",
    "status",
    "labels",
    "annotations",
    "startsAt",
    "endsAt",
    "body",
    "dead_letter",
    "times",
];
/// The keys allowed in `decoded`.
const DECODED_KEYS: [&str; 7] = ["source", "series", "timestamp", "value", "warning", "dead_letter", "times"];
/// The most rows that one step may write.
pub const MAX_ROWS: usize = 100_000_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CaseFile {
    #[serde(default)]
    case: Vec<Case>,
}

/// One `[[case]]`: steps that run in order on one simulated clock.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Case {
    pub name: String,
    pub start: Option<toml::value::Datetime>,
    /// Statements that add streams and triggers to the configuration, for this case.
    #[serde(default)]
    pub statements: Vec<Spanned<String>>,
    pub step: Vec<Spanned<CaseStep>>,
}

/// One step of a case: what is written, how much time passes, and which outputs are expected.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CaseStep {
    #[serde(default)]
    write: BTreeMap<String, toml::Value>,
    #[serde(default)]
    changes: Vec<toml::Table>,
    #[serde(default)]
    pub messages: Vec<CaseMessage>,
    #[serde(default)]
    types: BTreeMap<String, String>,
    #[serde(default)]
    pub timestamps: Vec<i64>,
    #[serde(default = "Period::seconds::<1>")]
    pub every: Period,
    pub repeat: Option<usize>,
    pub source: Option<String>,
    pub wait: Option<Period>,
    pub down: Option<Period>,
    expect: Option<Vec<toml::Table>>,
    decoded: Option<Vec<toml::Table>>,
}

/// Outputs, each with how often it should come.
type Expected = Vec<(Simulated, usize)>;

impl Case {
    pub fn expects_bodies(&self) -> bool {
        self.step
            .iter()
            .flat_map(|step| step.get_ref().expect.iter().flatten())
            .any(|table| table.contains_key("body"))
    }

    /// Whether the case says what its triggers put out. Otherwise it tests only its streams.
    pub fn has_expect(&self) -> bool {
        self.step.iter().any(|step| step.get_ref().expect.is_some())
    }
}

/// The cases of one file, with its name and text for locating errors.
pub struct Cases {
    pub all: Vec<Case>,
    name: String,
    text: String,
}

impl Cases {
    pub fn load(path: &Path) -> Result<Self, String> {
        let name = path.display().to_string();
        let text = std::fs::read_to_string(path).map_err(|cause| format!("cannot read {name}: {cause}"))?;
        let mut cases = Self { all: Vec::new(), name, text };
        let file: CaseFile = toml::from_str(&cases.text).map_err(|error| {
            format!("{}: {}", cases.place(error.span().unwrap_or_default().start), error.message())
        })?;
        if file.case.is_empty() {
            return Err(format!("{} has no [[case]]", cases.name));
        }
        if let Some(case) = file
            .case
            .iter()
            .find(|case| !case.has_expect() && case.step.iter().all(|step| step.get_ref().decoded.is_none()))
        {
            return Err(format!(
                "{}: the case {:?} has no `expect`, and so would check nothing",
                cases.name, case.name
            ));
        }
        cases.all = file.case;
        Ok(cases)
    }

    /// Returns `file:line` for a byte offset.
    pub fn place(&self, offset: usize) -> String {
        format!("{}:{}", self.name, 1 + self.text.get(..offset).unwrap_or_default().matches('\n').count())
    }
}

/// A step's series, each with its values.
pub struct Writes(Vec<(String, Vec<Value<'static>>)>);

impl Writes {
    /// Returns the number of rows, which is the length of the longest list of values.
    pub fn rows(&self) -> usize {
        self.0.iter().map(|(_, values)| values.len()).max().unwrap_or(0)
    }

    /// Builds the batches for one row, from each series that has a value in it.
    pub fn row(&self, row: usize, timestamp: i64) -> Batches {
        let mut writer = PointWriter::default();
        for (series, value) in self.0.iter().filter_map(|(series, values)| Some((series, values.get(row)?))) {
            let (device, measurement) = path::split_last(series);
            writer.push(&Point { device, measurement, timestamp, value: value.borrowed() });
        }
        writer.take()
    }
}

impl CaseStep {
    /// Checks the step's `write`, and gives its values their types.
    pub fn writes(&self) -> Result<Writes, String> {
        if let Some(series) = self.types.keys().find(|series| !self.write.contains_key(*series)) {
            return Err(format!("`types` names {series}, which the step does not write"));
        }
        let column = |(series, given): (&String, &toml::Value)| {
            let canonical = path::canonical_device(series)
                .map_err(|cause| format!("{series}: {cause}; write a series in quotes"))?;
            path::canonical_device(path::split_last(&canonical).0)
                .map_err(|_| format!("{series}: a series is a device and a measurement"))?;
            let data_type = self
                .types
                .get(series)
                .map(|name| DataType::from_name(name).ok_or_else(|| format!("unknown type {name}")))
                .transpose()?;
            let values = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice).iter();
            let values = values.map(|given| {
                value(given, data_type).ok_or_else(|| format!("{series} cannot have the value {given}"))
            });
            Ok((canonical.into_owned(), values.collect::<Result<_, String>>()?))
        };
        let writes = Writes(self.write.iter().map(column).collect::<Result<_, String>>()?);
        let rows = writes.rows().saturating_mul(self.repeat.unwrap_or(1));
        if rows.max(self.messages.len().saturating_mul(self.repeat.unwrap_or(1))) > MAX_ROWS {
            Err(format!("a step writes at most {MAX_ROWS} rows"))
        } else if !self.timestamps.is_empty() && self.timestamps.len() != rows {
            Err(format!("there are {} timestamps for {rows} rows", self.timestamps.len()))
        } else {
            Ok(writes)
        }
    }

    /// Decodes the step's `changes`. Keys that an object leaves out default to those of an insert at
    /// `timestamp`.
    pub fn changes(&self, timestamp: i64, precision: Precision) -> Result<Decoded, String> {
        let objects = self.changes.iter().map(|given| {
            let defaults = [
                ("op", "insert".into()),
                ("timestamp", timestamp.into()),
                ("precision", precision.name().into()),
            ];
            let given = given.iter().map(|(key, value)| (key.as_str(), json(value)));
            Json::from_iter(defaults.into_iter().chain(given))
        });
        let mut decoded = Decoded::default();
        let outcome = payload::decode(Json::from_iter(objects).to_string().as_bytes(), &mut decoded);
        outcome.map(|()| decoded).map_err(|problem| format!("changes: {problem}"))
    }

    /// Returns the expected outputs of the triggers. `None` if the step has no `expect`.
    pub fn expected(&self) -> Result<Option<Expected>, String> {
        self.expect.as_deref().map(|tables| expected("expect", tables, &EXPECTED_KEYS)).transpose()
    }

    /// Returns what the step's messages should give. `None` if the step has no `decoded`.
    pub fn expected_of_messages(&self) -> Result<Option<Expected>, String> {
        self.decoded.as_deref().map(|tables| expected("decoded", tables, &DECODED_KEYS)).transpose()
    }
}

/// Reads the list `name`, whose tables may have the `keys`.
fn expected(name: &str, tables: &[toml::Table], keys: &[&str]) -> Result<Expected, String> {
    let one = |table: &toml::Table| {
        if let Some(key) = table.keys().find(|key| !keys.contains(&key.as_str())) {
            return Err(format!(
                "`{name}` has the unknown key `{key}`{}",
                suggest(key, keys.iter().copied())
            ));
        }
        let mut fields: Simulated = table.iter().map(|(key, given)| (key.clone(), json(given))).collect();
        if let Some(body) = fields.get_mut("body") {
            let json: Json = match &*body {
                Json::String(text) => {
                    serde_json::from_str(text).map_err(|cause| format!("`body` is not JSON: {cause}"))?
                }
                other => other.clone(),
            };
            *body = json.to_string().into();
        }
        let times = fields
            .remove("times")
            .map_or(Some(1), |times| times.as_u64())
            .ok_or("`times` is a whole number")?;
        Ok((fields, times as usize))
    };
    tables.iter().map(one).collect()
}

/// Converts a TOML value to a point's value, of `data_type` if that is given.
fn value(given: &toml::Value, data_type: Option<DataType>) -> Option<Value<'static>> {
    let natural = match given {
        toml::Value::Integer(number) => Value::Int64(*number),
        toml::Value::Float(number) => Value::Double(*number),
        toml::Value::Boolean(truth) => Value::Boolean(*truth),
        toml::Value::String(text) => Value::Text(text.clone().into()),
        toml::Value::Datetime(date) => Value::parse(date.to_string().into(), DataType::Date)?,
        toml::Value::Array(_) | toml::Value::Table(_) => return None,
    };
    match data_type {
        Some(data_type) => Value::parse(natural.text().into_owned().into(), data_type),
        None => Some(natural.owned()),
    }
}

/// Converts a TOML value to JSON, spelt as it would be in a message.
fn json(given: &toml::Value) -> Json {
    match given {
        toml::Value::Float(number) if !number.is_finite() => Value::Double(*number).text().into(),
        toml::Value::Datetime(time) => time.to_string().into(),
        other => serde_json::to_value(other).unwrap_or_default(),
    }
}
