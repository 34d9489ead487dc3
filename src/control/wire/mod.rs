//! The requests and replies of the API. The comments here are its OpenAPI description.

mod status;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

pub use status::{
    Acknowledgement, DataWarning, Finding, FiringAlert, History, Level, Part, PartError, Samples, Status,
    Verdict,
};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SqlRequest {
    /// One statement.
    #[schema(example = "SHOW TRIGGERS")]
    pub sql: String,
}

/// A change has a `message`, and a question has `columns` and `rows`.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Reply {
    pub message: Option<String>,
    pub warnings: Vec<String>,
    pub columns: Vec<String>,
    /// Each has the columns as its keys.
    #[schema(value_type = Vec<Object>)]
    pub rows: Vec<Json>,
}

impl Reply {
    pub(super) fn with_message(message: String) -> Self {
        Self { message: Some(message), ..Self::default() }
    }

    pub(super) fn table(columns: &[&str], rows: impl Iterator<Item = Json>) -> Self {
        Self {
            columns: columns.iter().map(|name| (*name).into()).collect(),
            rows: rows.collect(),
            ..Self::default()
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub error: String,
    /// Where in the statement, in bytes from its start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at: Option<usize>,
}

/// One line of an answer that goes on. Blank lines mean nothing. The last is `done` or `error`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    /// The first line of a query. From here on it sees what is read.
    Columns(Vec<String>),
    #[schema(value_type = Object)]
    Row(Box<RawValue>),
    /// The caller was too slow for so many points, or messages of a stream.
    Missed(u64),
    /// The first line of a trace, with its path.
    Tracing(String),
    Step(TraceStep),
    Warning(String),
    Progress(ReplayProgress),
    Backfill(BackfillProgress),
    Done(String),
    Error(String),
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Progress)]
pub struct ReplayProgress {
    pub bytes_read: u64,
    /// The part of the journal that is to be read.
    pub bytes: u64,
    /// Delivered, or shown in a dry run.
    pub points: u64,
    /// Refused by a sink, or failed on by the trigger's logic.
    pub failed: u64,
    pub last_error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ReplayRequest {
    pub trigger: String,
    /// Points that were read from their source at this time or later.
    #[schema(value_type = String, format = DateTime)]
    pub from: Timestamp,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub to: Option<Timestamp>,
    /// Narrows the trigger's path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// Shows the outputs as rows, and sends nothing.
    #[serde(default)]
    pub dry_run: bool,
    /// For a dry run: TOML with the trigger's table as it might be.
    pub edited: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BackfillRequest {
    pub trigger: String,
    /// Points whose own time is this or later.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub from: Option<Timestamp>,
    /// Points whose own time is before this.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub to: Option<Timestamp>,
    /// Narrows the trigger's path.
    pub path: Option<String>,
    /// Shows the outputs as rows, and sends nothing.
    #[serde(default)]
    pub dry_run: bool,
    /// Ends the trigger's backfill.
    #[serde(default)]
    pub cancel: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct BackfillProgress {
    /// The share of the history that is read, from 0 to 1.
    pub done: f64,
    /// Handed to the sinks' queues, and counted once for each sink.
    pub points: u64,
    /// Failed on by the trigger's logic.
    pub failed: u64,
    /// Why the backfill waits.
    pub last_error: Option<String>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct GapList {
    /// For each source, the open gaps and the last 50 that were healed, oldest first.
    pub gaps: Vec<GapRow>,
}

/// Points that IoTDB's log could not show.
#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Gap)]
pub struct GapRow {
    pub source: String,
    pub id: u64,
    /// `open`, `healing` or `healed`.
    pub state: &'static str,
    /// `vanished`, `damaged`, `restarted` or `loaded`.
    pub reason: String,
    #[schema(value_type = String, format = DateTime)]
    pub found: Timestamp,
    /// The first timestamp that a missing point can have, once the data files show it.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub from: Option<Timestamp>,
    /// The last such timestamp.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub to: Option<Timestamp>,
    /// How many devices may lack points.
    pub device_count: usize,
    /// The first five of them.
    pub devices: Vec<String>,
    /// Forwarded to heal it.
    pub points: u64,
    /// Where in the log it is.
    pub place: String,
    /// Why it is not healed yet.
    pub problem: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LetterPage {
    /// The last id of the page before.
    pub after: Option<u64>,
    /// From 1 to 1000. The default is 100.
    pub limit: Option<usize>,
    /// A source or a stream.
    pub source: Option<String>,
    pub trigger: Option<String>,
    pub sink: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct LetterList {
    /// Oldest first, without their payloads.
    pub letters: Vec<Letter>,
    pub has_more: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Letter {
    pub id: u64,
    #[schema(value_type = String, format = DateTime)]
    pub time: Timestamp,
    pub source: Option<String>,
    pub topic: Option<String>,
    pub trigger: Option<String>,
    pub sink: Option<String>,
    pub reason: String,
    /// Of the payload, in bytes.
    pub size: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payload: Option<String>,
    /// For a payload that is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payload_base64: Option<String>,
}

/// The letters that fit all that is given. Something must be.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Chosen {
    pub ids: Vec<u64>,
    pub source: Option<String>,
    pub trigger: Option<String>,
    pub sink: Option<String>,
    pub all: bool,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Settled {
    /// Sent or dropped, and so removed.
    pub done: usize,
    /// Refused again.
    pub kept: usize,
    /// The reasons for the first 100 letters that were kept.
    pub reasons: Vec<KeptLetter>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct KeptLetter {
    pub id: u64,
    pub reason: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TraceRequest {
    #[schema(example = "root.plant.boiler")]
    pub path: String,
    /// Answers for the points that were read from their source at this time or later, and then ends.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub from: Option<Timestamp>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub to: Option<Timestamp>,
}

/// One step on a point's way.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct TraceStep {
    /// When the step was taken. In the past, that is when the point was read.
    #[schema(value_type = String, format = DateTime)]
    pub time: Timestamp,
    /// `read`, `matched`, `unmatched`, `skipped`, `window`, `alert`, `script`, `output`, `warning`, `queued`, `waiting`,
    /// `failed`, `delivered`, `refused` or `dropped`.
    pub step: String,
    /// A message that cannot be read has none.
    pub series: Option<String>,
    /// The point's or the window's timestamp, in its source's unit.
    pub timestamp: Option<i64>,
    /// The same as a time.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub point_time: Option<Timestamp>,
    pub trigger: Option<String>,
    pub text: String,
}
