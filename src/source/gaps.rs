//! A stored gap, as operators are shown it. A source keeps each of its gaps as a checkpoint in the journal.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::writer::checkpoints_of;
use crate::journal::Checkpoints;

/// The prefix of each gap's checkpoint key. The prefix ends with the JSON's version, and the gap's id
/// follows.
pub(super) const GAP_KEY_PREFIX: &str = "/gaps-1/";
/// How many of a gap's devices are named.
const MAX_NAMED_DEVICES: usize = 5;

/// How far a gap is from being healed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GapState {
    Open,
    Healing,
    Healed,
}

impl GapState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::Healing => "healing",
            Self::Healed => "healed",
        }
    }
}

/// Points that a database's log could not show.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Gap {
    /// Numbers the gaps of one source.
    pub id: u64,
    pub reason: String,
    /// Where in the log the gap is.
    pub place: String,
    pub found: Timestamp,
    pub state: GapState,
    /// The first and last timestamp that a missing point can have, if those are known.
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
    pub device_count: usize,
    /// The first few devices.
    pub devices: Vec<String>,
    /// The points that have been forwarded to heal the gap.
    pub points: u64,
    /// Why the gap is not healed yet.
    pub problem: Option<String>,
}

impl Gap {
    pub(super) fn new(id: u64, reason: &str, place: String, found: Timestamp) -> Self {
        Self {
            id,
            reason: reason.into(),
            place,
            found,
            state: GapState::Open,
            from: None,
            to: None,
            device_count: 0,
            devices: Vec::new(),
            points: 0,
            problem: None,
        }
    }

    /// Sets the gap's first and last time, which are in nanoseconds, and its devices.
    pub(super) fn set_extent(
        &mut self,
        nanos: Option<(i128, i128)>,
        device_count: usize,
        devices: impl Iterator<Item = String>,
    ) {
        let time = |nanos: i128| {
            Timestamp::from_nanosecond(
                nanos.clamp(Timestamp::MIN.as_nanosecond(), Timestamp::MAX.as_nanosecond()),
            )
            .ok()
        };
        self.from = nanos.and_then(|(first, _)| time(first));
        self.to = nanos.and_then(|(_, last)| time(last));
        self.device_count = device_count;
        self.devices = devices.take(MAX_NAMED_DEVICES).collect();
    }

    /// Returns a source's gaps, oldest first.
    pub fn all_of(source: &str, checkpoints: &Checkpoints) -> Vec<Self> {
        let stored = checkpoints_of(source, checkpoints).filter(|(key, _)| key.starts_with(GAP_KEY_PREFIX));
        let mut gaps: Vec<Self> = stored.filter_map(|(_, json)| serde_json::from_slice(json).ok()).collect();
        gaps.sort_by_key(|gap| gap.id);
        gaps
    }
}
