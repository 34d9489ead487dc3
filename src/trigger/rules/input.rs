//! A series that points come from, with all that follows from its name.

use std::borrow::Cow;
use std::cell::OnceCell;

use super::program::{GROUP_PREFIX, Program};
use crate::expression::{Attribute, Reading, Scope};
use crate::model::{Precision, Value};
use crate::trace;
use crate::trigger::alert::Subject;

/// A series that points come from, with its attributes.
pub struct InputSeries<'a> {
    pub device: &'a str,
    pub measurement: &'a str,
    attributes: Cow<'a, [Attribute]>,
    /// The series' group, or `None` without `group_by`.
    pub group: Option<Group>,
    /// The whole path, computed on first use.
    path: OnceCell<String>,
    /// The device and measurement that `into` gives each of the series' results, computed on first use.
    pub(super) renamed: OnceCell<Vec<(String, String)>>,
}

/// The group that a series belongs to.
pub struct Group {
    /// The group's key in the state table, which has its values as a JSON array.
    pub key: String,
    /// The value of each expression of `group_by`. `None` is NULL.
    pub values: Vec<Option<String>>,
}

impl<'a> InputSeries<'a> {
    #[inline]
    pub fn new(device: &'a str, measurement: &'a str, program: &'a Program) -> Self {
        let attributes = program.attributes.of(device, measurement);
        let mut series = Self {
            device,
            measurement,
            attributes,
            group: None,
            path: OnceCell::new(),
            renamed: OnceCell::new(),
        };
        if !program.group_by.is_empty() {
            let scope = series.scope();
            let values =
                program.group_by.iter().map(|one| Some(one.value(&scope).ok()??.text().into_owned()));
            let values = Vec::from_iter(values);
            let key = format!("{GROUP_PREFIX}{}", serde_json::to_string(&values).unwrap_or_default());
            series.group = Some(Group { key, values });
        }
        series
    }

    /// Returns a scope with the series' names and attributes, but no point.
    #[inline]
    pub fn scope(&self) -> Scope<'_> {
        Scope {
            device: self.device,
            measurement: self.measurement,
            attributes: &self.attributes,
            ..Scope::default()
        }
    }

    #[inline]
    pub fn path(&self) -> &str {
        self.path.get_or_init(|| [self.device, self.measurement].join("."))
    }

    /// Returns what tells this series' outputs and alert from those of others: its group, or else its names.
    pub fn origin(&self) -> (&str, &str) {
        self.group.as_ref().map_or((self.device, self.measurement), |group| (&group.key, ""))
    }

    /// Returns the values for the placeholders of an alert about this series or its group.
    pub fn subject<'b>(&'b self, program: &'b Program, reading: Option<&'b Reading>) -> Subject<'b> {
        Subject {
            device: self.device,
            measurement: self.measurement,
            group: self.group.as_ref().map(|group| group.values.as_slice()),
            timestamp: reading.map(|reading| reading.timestamp),
            value: reading.map(|reading| &reading.value),
            attribute_names: &program.attributes.names,
            attributes: &self.attributes,
        }
    }

    /// Returns one of the series' points or windows, as a trace names it.
    pub fn traced(
        &self,
        timestamp: Option<i64>,
        value: Option<&Value<'_>>,
        precision: Precision,
    ) -> trace::Subject {
        trace::Subject {
            device: self.device.into(),
            measurement: self.measurement.into(),
            timestamp,
            precision,
            value: value.map(trace::Subject::shown),
            group: self.group.as_ref().map(|group| group.key.clone()),
            ..trace::Subject::default()
        }
    }

    /// Returns the device and measurement of the result with this index.
    #[inline]
    pub fn destination(&self, program: &Program, result: usize) -> (&str, &str) {
        if program.into.is_empty() {
            return (self.device, self.measurement);
        }
        let renamed = self
            .renamed
            .get_or_init(|| program.into.iter().map(|into| into.of(self.device, self.measurement)).collect());
        renamed
            .get(result)
            .map_or((self.device, self.measurement), |(device, measurement)| (device, measurement))
    }
}

impl Program {
    /// Iterates over the paths of a series' results, if those differ from its own.
    pub fn renamed(&self, device: &str, measurement: &str) -> impl Iterator<Item = String> {
        self.into.iter().map(move |into| {
            let (device, measurement) = into.of(device, measurement);
            [device, measurement].join(".")
        })
    }
}
