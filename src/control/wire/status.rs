//! The status, as the API gives it. The comments here are its OpenAPI description.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{BackfillProgress, GapRow};

/// What the status page shows. Counts are since the start of the process.
#[derive(Debug, Serialize, ToSchema)]
pub struct Status {
    pub version: &'static str,
    pub uptime_seconds: f64,
    /// Who is logged in.
    pub user: Option<String>,
    pub verdict: Verdict,
    /// What needs attention, the worst first.
    pub findings: Vec<Finding>,
    /// The part of the journal that a sink still needs.
    pub backlog_bytes: i64,
    pub journal_max_bytes: i64,
    /// Set while the journal cannot be written.
    pub journal_error: Option<String>,
    pub dead_letters: i64,
    /// Set while an older configuration runs than the files hold.
    pub reload_error: Option<String>,
    pub sources: Vec<Part>,
    /// The triggers that SHOW TRIGGERS shows.
    pub triggers: Vec<Part>,
    pub sinks: Vec<Part>,
    /// How many further triggers there are.
    pub hidden_triggers: usize,
    /// The newest 100 of those that SHOW ALERTS shows.
    pub alerts: Vec<FiringAlert>,
    pub alerts_firing: u64,
    /// Those that SHOW GAPS shows, if the caller may run that.
    pub gaps: Vec<GapRow>,
    /// The paths on which the caller has READ_DATA.
    pub readable_paths: Vec<String>,
    /// Whether the caller may work on dead letters, and acknowledge losses.
    pub has_dead_letters_privilege: bool,
}

/// A source, a trigger or a sink.
#[derive(Debug, Default, Serialize, ToSchema)]
pub struct Part {
    pub name: String,
    pub summary: String,
    /// `up` or `down`, or a state of SHOW TRIGGERS.
    pub state: String,
    /// Read by a source, taken by a trigger, or acknowledged by a sink.
    pub points: u64,
    /// The age of the oldest point that is not delivered. A source has none.
    pub lag_seconds: Option<f64>,
    pub gaps: u64,
    /// Points that a full journal dropped.
    pub dropped: u64,
    /// How long a sink has kept its oldest send waiting.
    pub unanswered_seconds: f64,
    /// The points or windows that a trigger's logic has left out, by reason.
    pub skipped: BTreeMap<String, u64>,
    /// Set while a trigger has a backfill.
    pub backfill: Option<BackfillProgress>,
    /// The time and the cause of `error`, as one line.
    pub last_error: Option<String>,
    pub error: Option<PartError>,
    /// The data that the part has skipped, merged or guessed at.
    pub warnings: Vec<DataWarning>,
    /// Whether the caller may stop it now, or start it.
    pub can_switch: bool,
}

/// One way in which points were skipped, merged or guessed at.
#[derive(Debug, Serialize, ToSchema)]
pub struct DataWarning {
    /// The `reason` label of its metric.
    pub reason: &'static str,
    pub message: &'static str,
    /// Names the setting that would mend it.
    pub advice: &'static str,
    pub count: u64,
    /// A series that it happened to. A source's or a sink's needs READ_DATA on root.
    pub example: Option<String>,
    /// Since it last happened.
    pub age_seconds: f64,
}

/// The last error of a source, a trigger or a sink.
#[derive(Debug, Serialize, ToSchema)]
pub struct PartError {
    #[schema(value_type = String, format = DateTime)]
    pub time: Timestamp,
    pub cause: String,
    /// Whether the part works again.
    pub has_passed: bool,
}

/// `bad` means that points are lost or do not move, and `warn` that somebody should look.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Good,
    Warn,
    Bad,
}

/// The status page's headline.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Verdict {
    pub level: Level,
    pub text: String,
}

/// One thing that needs attention.
#[derive(Debug, Serialize, ToSchema)]
pub struct Finding {
    /// Stays the same for as long as the finding lasts.
    pub key: String,
    pub level: Level,
    /// Names the trouble in one clause.
    pub summary: String,
    /// Also gives the next step and the cause.
    pub text: String,
    /// When it last happened, if that is known.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub time: Option<Timestamp>,
    /// Whether it stays until it is acknowledged.
    pub is_loss: bool,
    /// The kind and the name of the part that it is about.
    #[serde(skip)]
    pub part: Option<(&'static str, String)>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Acknowledgement {
    /// The key of a finding that is a loss.
    pub key: String,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct FiringAlert {
    pub trigger: String,
    #[schema(value_type = String, format = DateTime)]
    pub since: Timestamp,
    pub labels: BTreeMap<String, String>,
    /// Filled in with the present reading.
    pub annotations: BTreeMap<String, String>,
}

/// A sample for every 15 seconds of the last hour, oldest first. A part that has been idle throughout is left out.
#[derive(Debug, Serialize, ToSchema)]
pub struct History {
    /// When each sample was taken.
    pub uptime_seconds: Vec<f64>,
    pub backlog_bytes: Vec<i64>,
    pub sources: BTreeMap<String, Samples>,
    pub triggers: BTreeMap<String, Samples>,
    pub sinks: BTreeMap<String, Samples>,
}

/// The samples of one part. They end with the newest, and those that are missing at the start are zero.
#[derive(Debug, Serialize, ToSchema)]
pub struct Samples {
    /// In points a second.
    pub rates: Vec<f32>,
    /// In seconds.
    pub lags: Vec<f32>,
}
