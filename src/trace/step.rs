//! One step on a point's way, as a trace shows it.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::model::{Batch, Column, Kind, Point, Precision, Value, put_value};

/// What has happened in a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum StepKind {
    Read,
    Matched,
    Unmatched,
    Skipped,
    Window,
    Alert,
    Script,
    Output,
    Warning,
    Queued,
    Waiting,
    Failed,
    Delivered,
    Refused,
    Dropped,
}

impl StepKind {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// The point, window or silent device that a step is about.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Subject {
    pub device: String,
    /// Empty for a whole device.
    pub measurement: String,
    pub timestamp: Option<i64>,
    pub precision: Precision,
    /// A point's value, as [`Subject::shown`] gives it.
    pub value: Option<String>,
    /// The kind of change, as [`Kind::from_code`] takes it.
    pub kind: u8,
    /// The key of the group that the series belongs to in the step's trigger.
    pub group: Option<String>,
}

impl Subject {
    pub fn of(point: &Point<'_>, precision: Precision) -> Self {
        Self {
            device: point.device.into(),
            measurement: point.measurement.into(),
            timestamp: Some(point.timestamp),
            precision,
            value: Some(Self::shown(&point.value)),
            kind: Kind::Value as u8,
            group: None,
        }
    }

    /// Returns the subject for one cell of a batch, unless that is null.
    pub fn at(batch: &Batch<'_>, column: &Column<'_>, row: usize, precision: Precision) -> Option<Self> {
        let (timestamp, value) = batch.times().nth(row).zip(column.get(row))?;
        let point = Point { device: batch.device(), measurement: column.name(), timestamp, value };
        Some(Self { kind: column.kind as u8, ..Self::of(&point, precision) })
    }

    /// Iterates over the points of some columns of a batch, row by row.
    pub fn each<'a>(
        batch: &'a Batch<'a>,
        columns: &[u32],
        precision: Precision,
    ) -> impl Iterator<Item = Self> + use<'a> {
        let chosen = batch.flagged_columns(columns).filter(|(_, is_chosen)| *is_chosen);
        let chosen = Vec::from_iter(chosen.map(|(column, _)| column));
        let cells = 0..batch.rows() * chosen.len();
        cells.filter_map(move |cell| {
            Self::at(batch, chosen.get(cell % chosen.len())?, cell / chosen.len(), precision)
        })
    }

    /// Spells a value as JSON, and cuts a long one.
    pub fn shown(value: &Value<'_>) -> String {
        let mut json = Vec::new();
        match value {
            Value::Text(text) => put_value(&mut json, &Value::Text(format!("{text:.200}").into())),
            other => put_value(&mut json, other),
        }
        format!("{:.200}", String::from_utf8_lossy(&json))
    }

    /// Returns the series' whole path, or the device's.
    pub fn series(&self) -> String {
        if self.measurement.is_empty() {
            self.device.clone()
        } else {
            [&*self.device, &self.measurement].join(".")
        }
    }
}

/// One line of a trace.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Step {
    pub time: SystemTime,
    pub kind: StepKind,
    /// The trigger whose step this is. Empty for a source's.
    pub trigger: String,
    pub subject: Subject,
    /// Whether the step is on the way from the trigger to a sink, where the subject can be an output.
    pub is_at_sink: bool,
    /// Says what has happened. For [`StepKind::Read`] it is only the source's name.
    pub text: String,
    /// The trigger's setting that has decided, such as `where`.
    pub setting: Option<String>,
    /// The words of a receiver or a script, which can quote other points.
    pub cause: Option<String>,
    /// The series of an output that the subject has caused, which the trace follows from now on.
    pub output: Option<String>,
}

impl Step {
    /// Makes a step that is taken now.
    pub fn new(kind: StepKind, trigger: &str, subject: Subject, text: String) -> Self {
        Self {
            time: SystemTime::now(),
            kind,
            trigger: trigger.into(),
            subject,
            is_at_sink: false,
            text,
            setting: None,
            cause: None,
            output: None,
        }
    }

    /// Makes a step that is taken now, on the way from the trigger to a sink.
    pub fn at_sink(kind: StepKind, trigger: &str, subject: Subject, text: String) -> Self {
        Self { is_at_sink: true, ..Self::new(kind, trigger, subject, text) }
    }
}
