//! Collects the changes of all stages' state as of one position of the journal.

use std::collections::BTreeSet;
use std::time::Duration;

use parking_lot::Mutex;

use crate::model::PartitionId;
use crate::store::StateRows;

/// The changes of one stage's state for one lease, since the last barrier.
pub struct StageSnapshot {
    pub lease: PartitionId,
    pub stage: String,
    /// Whether the rows are all of the state, so that any other row is gone.
    pub is_whole: bool,
    pub rows: StateRows,
}

/// What the stages have answered to a [`Barrier`].
#[derive(Default)]
pub struct BarrierResult {
    pub snapshots: Vec<StageSnapshot>,
    /// The journal's offset before which all points and outputs up to the barrier lie.
    pub end: u64,
    /// The time that the stages have spent on their snapshots.
    pub cost: Duration,
}

/// A request to the stages that read a source.
///
/// The source posts it when all its frames are synced, and before it appends another. So each stage meets it
/// exactly between the records before the offsets that are to be committed, and those after.
pub struct Barrier {
    pub leases: Vec<PartitionId>,
    /// Whether the leases are being handed over, so that their stages must do nothing more.
    pub is_final: bool,
    state: Mutex<BarrierState>,
}

struct BarrierState {
    /// The offset at which the stages whose turn it is must answer.
    offset: u64,
    /// The source's BEFORE stage, until it has answered. The other stages read its outputs, and so wait for
    /// it.
    first: Option<String>,
    /// The stages that have yet to answer.
    waiting: BTreeSet<String>,
    /// Whether a stage that has yet to answer is set aside.
    is_stuck: bool,
    result: BarrierResult,
}

impl Barrier {
    pub(super) fn new(
        leases: Vec<PartitionId>,
        is_final: bool,
        offset: u64,
        first: Option<String>,
        waiting: BTreeSet<String>,
    ) -> Self {
        let result = BarrierResult { end: offset, ..BarrierResult::default() };
        Self {
            leases,
            is_final,
            state: Mutex::new(BarrierState { offset, first, waiting, is_stuck: false, result }),
        }
    }

    /// Returns the offset at which a stage must answer, or `None` if it is not that stage's turn.
    pub fn offset_for(&self, stage: &str) -> Option<u64> {
        let state = self.state.lock();
        let has_turn = match &state.first {
            Some(first) => first == stage,
            None => state.waiting.contains(stage),
        };
        has_turn.then_some(state.offset)
    }

    /// Records the answer of some stages. Returns whether it is now the turn of others.
    pub(super) fn answer<'a>(&self, stages: impl Iterator<Item = &'a str>, answer: BarrierResult) -> bool {
        let mut state = self.state.lock();
        state.result.snapshots.extend(answer.snapshots);
        state.result.end = state.result.end.max(answer.end);
        state.result.cost += answer.cost;
        let mut was_first = false;
        for stage in stages {
            state.waiting.remove(stage);
            was_first |= state.first.take_if(|first| first == stage).is_some();
        }
        if was_first {
            state.offset = state.result.end;
        }
        was_first
    }

    /// Records that a stage whose turn it is will not answer until it is mended.
    pub fn mark_stuck(&self) {
        self.state.lock().is_stuck = true;
    }

    pub fn is_stuck(&self) -> bool {
        self.state.lock().is_stuck
    }

    /// Takes the result, once all stages have answered. The error names one that has not.
    pub fn take_result(&self) -> Result<BarrierResult, String> {
        let mut state = self.state.lock();
        match state.first.as_ref().or(state.waiting.first()) {
            Some(stage) => Err(stage.clone()),
            None => Ok(std::mem::take(&mut state.result)),
        }
    }
}
