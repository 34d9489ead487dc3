//! The gaps of one source, as its tailer and its healer share them. Each gap is also a checkpoint in the journal.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use prometheus::IntGauge;
use serde::{Deserialize, Serialize};

use super::DeviceSpans;
use crate::journal::Checkpoints;
use crate::notifier::Notifier;
use crate::source::gaps::{GAP_KEY_PREFIX, Gap, GapState};
use crate::source::iotdb_wal::history::DeviceId;
use crate::source::{CheckpointWriter, SourceWriter};

/// How many healed gaps are remembered.
const MAX_HEALED: usize = 50;
/// With this many open gaps, a new one that holds back no entries is left out if an earlier one covers it.
const MAX_OPEN: usize = 100;

/// Why points may be missing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    /// WAL files were deleted unread.
    Vanished,
    /// A stretch of a WAL file could not be read.
    Damaged,
    /// IoTDB has restarted, and may have flushed writes that it never logged.
    Restarted,
    /// TsFiles were loaded, which the WAL does not show.
    Loaded,
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Self::Vanished => "vanished",
            Self::Damaged => "damaged",
            Self::Restarted => "restarted",
            Self::Loaded => "loaded",
        }
    }
}

/// Says which data files may have a gap's points.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope {
    pub cause: Cause,
    /// `None` stands for all regions.
    pub region: Option<u64>,
    /// By region: the last search index that was read before the gap. Any file of another region may be in the gap.
    pub indexes: BTreeMap<u64, i64>,
    /// Whether the file positions were kept before the gap began. Otherwise they rule out no file.
    pub has_file_positions: bool,
}

impl Scope {
    pub fn has_region(&self, region: u64) -> bool {
        self.region.is_none_or(|own| own == region)
    }

    /// Whether healing this gap would also heal a later one.
    fn covers(&self, later: &Self) -> bool {
        let begins_no_later =
            |(region, index): (&u64, &i64)| later.indexes.get(region).is_some_and(|own| own >= index);
        self.cause == later.cause && self.region == later.region && self.indexes.iter().all(begins_no_later)
    }
}

/// A gap as it is stored.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GapRecord {
    #[serde(flatten)]
    pub gap: Gap,
    pub scope: Scope,
    /// The device from which a heal goes on. The devices before it are done.
    pub next_device: Option<DeviceId>,
}

/// What the tailer and the healer tell each other.
#[derive(Default)]
pub struct LedgerState {
    pub records: BTreeMap<u64, GapRecord>,
    /// Whether the file positions are older than any gap that can still be found.
    pub has_file_positions: bool,
    /// The open gaps for which the tailer holds back later entries.
    pub holding: BTreeSet<u64>,
    /// Whether the healer makes no progress, as it waits for IoTDB or for room in the journal.
    pub is_stalled: bool,
    /// All that was logged before this moment has been read.
    pub caught_up_to: Option<Instant>,
    /// How many deletes the tailer has read.
    pub deletes_read: u64,
    /// Whether the healer is about to query, and waits until the tailer has noted where each log ends.
    pub wants_log_ends: bool,
    /// The spans that the last heal has queried, until the tailer takes them.
    pub healed_spans: Option<DeviceSpans>,
    /// Whether the tailer has ended, after which the healer makes one last pass.
    pub has_tailer_ended: bool,
}

/// A handle to a source's gaps. Clones share them.
#[derive(Clone)]
pub struct Ledger {
    state: Arc<Mutex<LedgerState>>,
    pub(super) checkpoints: CheckpointWriter,
    open_gaps: IntGauge,
    pub(super) wake_tailer: Notifier,
    pub wake_healer: Notifier,
}

impl Ledger {
    /// Reads the gaps of earlier runs.
    pub fn load(
        writer: &SourceWriter,
        saved: &Checkpoints,
        open_gaps: IntGauge,
        wake_tailer: Notifier,
    ) -> anyhow::Result<Self> {
        let mut state = LedgerState::default();
        for (_, json) in writer.own_checkpoints(saved).filter(|(key, _)| key.starts_with(GAP_KEY_PREFIX)) {
            let record: GapRecord = serde_json::from_slice(json).context("cannot read a saved gap")?;
            state.records.insert(record.gap.id, record);
        }
        let ledger = Self {
            state: Arc::new(Mutex::new(state)),
            checkpoints: writer.checkpoint_writer(),
            open_gaps,
            wake_tailer,
            wake_healer: Notifier::default(),
        };
        ledger.open_gaps.set(ledger.open().len() as i64);
        Ok(ledger)
    }

    pub(super) fn state(&self) -> MutexGuard<'_, LedgerState> {
        self.state.lock()
    }

    /// Returns the gaps that are not healed, oldest first.
    pub(super) fn open(&self) -> Vec<GapRecord> {
        self.state().open().cloned().collect()
    }

    /// Records a new gap, which is journalled ahead of any position past the gap. With `holds`, the tailer
    /// holds back the later entries.
    pub(super) fn add(&self, scope: Scope, place: String, holds: bool) {
        let mut state = self.state();
        // A gap that holds back entries is always recorded, since a heal may be about to close the earlier
        // one.
        if !holds
            && state.open().count() >= MAX_OPEN
            && state.open().any(|earlier| earlier.scope.covers(&scope))
        {
            return;
        }
        let id = state.records.keys().next_back().map_or(1, |last| last + 1);
        let gap = Gap::new(id, scope.cause.name(), place, Timestamp::now());
        if holds {
            state.holding.insert(id);
        }
        self.store(&mut state, GapRecord { gap, scope, next_device: None });
        self.wake_healer.notify();
    }

    /// Changes a gap's record, and journals it if it differs.
    pub(super) fn update(&self, id: u64, change: impl FnOnce(&mut GapRecord)) {
        let mut state = self.state();
        let Some(mut record) = state.records.get(&id).cloned() else { return };
        change(&mut record);
        if state.records.get(&id) != Some(&record) {
            self.store(&mut state, record);
        }
    }

    /// Journals a record, and forgets the healed gaps beyond [`MAX_HEALED`].
    fn store(&self, state: &mut LedgerState, record: GapRecord) {
        let id = record.gap.id;
        self.checkpoints.save(&format!("{GAP_KEY_PREFIX}{id}"), &record);
        if record.gap.state == GapState::Healed {
            state.holding.remove(&id);
            self.wake_tailer.notify();
        }
        state.records.insert(id, record);
        let healed = state.records.values().filter(|record| record.gap.state == GapState::Healed);
        for old in Vec::from_iter(healed.rev().skip(MAX_HEALED).map(|record| record.gap.id)) {
            state.records.remove(&old);
            self.checkpoints.remove(&format!("{GAP_KEY_PREFIX}{old}"));
        }
        self.open_gaps.set(state.open().count() as i64);
    }

    /// Tells the healer that the tailer has ended.
    pub fn end(&self) {
        self.state().has_tailer_ended = true;
        self.wake_healer.notify();
    }
}

impl LedgerState {
    pub fn open(&self) -> impl Iterator<Item = &GapRecord> {
        self.records.values().filter(|record| record.gap.state != GapState::Healed)
    }
}
