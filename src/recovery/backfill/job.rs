//! One backfill of one trigger from one source: what is stored of it, and how far it has come.

use std::ops::Range;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::matching::Pattern;
use crate::source::HistoryError;

/// The prefix of each job's checkpoint key. The prefix ends with the JSON's version.
const KEY_PREFIX: &str = "\0backfill-1/";

/// Names a job.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct JobKey {
    pub trigger: String,
    pub source: String,
}

impl JobKey {
    pub fn checkpoint(&self) -> String {
        format!("{KEY_PREFIX}{}\0{}", self.trigger, self.source)
    }

    pub fn from_checkpoint(key: &str) -> Option<Self> {
        let (trigger, source) = key.strip_prefix(KEY_PREFIX)?.split_once('\0')?;
        Some(Self { trigger: trigger.into(), source: source.into() })
    }
}

/// The part of a trigger's series that is to be sent. The default is all of them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    /// The points' own times. `to` is not included.
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
    pub path: Option<Pattern>,
}

impl Extent {
    pub(super) fn nanos(&self) -> Range<i128> {
        // These lie beyond all timestamps, and leave room to round them.
        const NO_BOUND: i128 = i128::MAX / 4;
        self.from.map_or(-NO_BOUND, Timestamp::as_nanosecond)
            ..self.to.map_or(NO_BOUND, Timestamp::as_nanosecond)
    }
}

/// A job as it is stored, in the frame that follows the outputs which it counts.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct JobRecord {
    pub extent: Extent,
    /// Where the source's history goes on. `None` before the first slice.
    pub cursor: Option<String>,
    /// The points that have been journalled, counted once for each sink.
    pub points: u64,
    /// The points that the trigger's logic has failed on.
    pub failed: u64,
}

impl JobRecord {
    pub(super) fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }
}

/// The phase that a job is in. A job is stored only while it is `Reading`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JobState {
    Reading,
    /// All is journalled, and the trigger's sinks have yet to come to this offset.
    Delivering(u64),
    Done,
    /// An operator has cancelled the job, or its trigger or source is gone.
    Cancelled,
}

impl JobState {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Done | Self::Cancelled)
    }
}

/// How far a job has come.
#[derive(Debug, Clone)]
pub struct JobStatus {
    /// The record as it is stored.
    pub record: JobRecord,
    /// The points that have been journalled so far, which can be more than the record has.
    pub points: u64,
    pub state: JobState,
    /// The share of the history that is read, from 0 to 1.
    pub progress: f64,
    /// Why the job does not advance.
    pub problem: Option<HistoryError>,
}

pub(super) struct Job {
    pub status: JobStatus,
    pub cancel: CancellationToken,
}

impl Job {
    pub fn new(record: JobRecord, stop: &CancellationToken) -> Self {
        let status = JobStatus {
            points: record.points,
            record,
            state: JobState::Reading,
            progress: 0.0,
            problem: None,
        };
        Self { status, cancel: stop.child_token() }
    }
}
