//! A worker's position in the journal, and the batches that its stages want there.
//!
//! The worker moves its cursor. Retention reads the cursor to tell which frames are needed, and the metrics
//! to measure the lag.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;

use super::versions::StageVersions;
use crate::journal::{Frame, FrameKind, JournalReader, Lag, ReadResult};
use crate::matching::{Match, PatternTrie, ShapeCache};
use crate::metrics::{Metrics, StageMetrics};
use crate::model::{Batch, batches};
use crate::trigger::StageDefinition;

/// The input that one version of one stage wants.
struct Interest {
    /// The index of the stage's instance in the worker.
    instance: usize,
    /// The offsets of the frames that this version reads.
    frames: Range<u64>,
    definition: StageDefinition,
}

/// How far a worker has read, and how far it has saved.
struct Offsets {
    /// The offset of the first frame that the worker has not read.
    next: u64,
    /// When the last frame that the worker read was received from its source.
    received: Option<SystemTime>,
    /// The offset of the last checkpoint, where a restart would begin.
    saved: u64,
}

/// All cursors that hold frames in the journal.
#[derive(Clone, Default)]
pub struct Cursors {
    of_workers: Arc<Mutex<Vec<Arc<Cursor>>>>,
    /// One cursor for each stage that is set aside. Such a cursor does not move, and outlasts the stage's
    /// worker.
    set_aside: Arc<Mutex<Vec<Arc<Cursor>>>>,
}

impl Cursors {
    pub fn all(&self) -> Vec<Arc<Cursor>> {
        let mut all = self.of_workers.lock().clone();
        all.extend(self.set_aside());
        all
    }

    /// Replaces the cursors of all workers.
    pub(super) fn replace_worker_cursors(&self, cursors: Vec<Arc<Cursor>>) {
        *self.of_workers.lock() = cursors;
    }

    /// Returns the cursors of the stages that are set aside.
    pub(super) fn set_aside(&self) -> Vec<Arc<Cursor>> {
        self.set_aside.lock().clone()
    }

    pub(super) fn add_set_aside(&self, cursor: Arc<Cursor>) {
        self.set_aside.lock().push(cursor);
    }

    /// Keeps the cursor of a stage that is set aside only if `is_kept` accepts the stage's name.
    pub(super) fn retain_set_aside(&self, is_kept: impl Fn(&str) -> bool) {
        self.set_aside.lock().retain(|cursor| is_kept(cursor.first_stage()));
    }
}

/// A position in the journal that a group of stages shares, with the paths that those stages match.
pub struct Cursor {
    /// The name of the first stage, which stands for the whole group.
    first_stage: String,
    offsets: Mutex<Offsets>,
    /// One interest for each pattern of the trie, in the same order.
    interests: Vec<Interest>,
    trie: PatternTrie,
    /// The metrics of each stage, by the index of its instance.
    metrics: Vec<StageMetrics>,
}

impl Cursor {
    /// Makes a cursor for these stages, at the earliest offset that one of them needs.
    pub(super) fn new(all_versions: &[StageVersions], metrics: &Metrics) -> Self {
        let mut interests = Vec::new();
        for (instance, stage_versions) in all_versions.iter().enumerate() {
            for (frames, definition) in stage_versions.ranges_from(stage_versions.start(), u64::MAX) {
                interests.push(Interest { instance, frames, definition: definition.clone() });
            }
        }
        let paths = Vec::from_iter(
            interests.iter().map(|interest| (interest.definition.path(), interest.definition.kinds())),
        );
        let start = all_versions.iter().map(StageVersions::start).min().unwrap_or(0);
        Self {
            first_stage: all_versions
                .first()
                .map(|stage_versions| stage_versions.name.clone())
                .unwrap_or_default(),
            offsets: Mutex::new(Offsets { next: start, received: None, saved: start }),
            trie: PatternTrie::of_kinds(paths.iter().map(|(path, kinds)| (path, *kinds))),
            interests,
            metrics: all_versions.iter().map(|stage_versions| metrics.stage(&stage_versions.name)).collect(),
        }
    }

    pub fn first_stage(&self) -> &str {
        &self.first_stage
    }

    /// Places the cursor of a stage that is set aside, whose state is saved as of `offset`.
    pub(super) fn place_at(&self, offset: u64) {
        *self.offsets.lock() = Offsets { next: offset, received: Some(SystemTime::now()), saved: offset };
    }

    /// Whether one of the cursor's stages takes any of the batch.
    pub fn wants(&self, frame: &Frame, batch: &Batch<'_>, cache: &mut ShapeCache<[Match]>) -> bool {
        !matches!(frame.kind, FrameKind::Output { .. })
            && self.matches(batch, cache).iter().any(|found| self.instance_for(found, frame).is_some())
    }

    /// The offset of the first frame that the worker has not read.
    pub fn next(&self) -> u64 {
        self.offsets.lock().next
    }

    /// The offset of the last checkpoint, where a restart would begin.
    pub fn saved(&self) -> u64 {
        self.offsets.lock().saved
    }

    /// Records a checkpoint at `offset`. The saved offset never moves back.
    pub(super) fn set_saved(&self, offset: u64) {
        let mut offsets = self.offsets.lock();
        offsets.saved = offsets.saved.max(offset);
    }

    /// Moves the cursor past all frames, so that it holds none in the journal any more.
    pub(super) fn release(&self) {
        *self.offsets.lock() = Offsets { next: u64::MAX, received: None, saved: u64::MAX };
    }

    /// Reads the next frame and moves past it. The lock keeps the frame's segment from being removed
    /// meanwhile.
    pub(super) fn read_next(&self, reader: &mut JournalReader) -> io::Result<ReadResult> {
        let mut offsets = self.offsets.lock();
        let found = reader.read_for_stages(offsets.next)?;
        match &found {
            ReadResult::Frame(frame) => {
                offsets.next = frame.end();
                offsets.received = Some(frame.received);
            }
            ReadResult::SkipTo(next) => {
                offsets.next = *next;
                offsets.received = None;
            }
            ReadResult::Nothing => offsets.received = None,
        }
        Ok(found)
    }

    /// Matches a batch against the paths of all versions of the cursor's stages.
    pub(super) fn matches(&self, batch: &Batch<'_>, cache: &mut ShapeCache<[Match]>) -> Arc<[Match]> {
        cache.get(&self.trie, batch, || self.trie.matches(batch).into())
    }

    /// Returns the index of the instance that takes a match. `None` if the frame is not for the matching
    /// version, because of its kind, its source or its offset.
    pub(super) fn instance_for(&self, found: &Match, frame: &Frame) -> Option<usize> {
        let Interest { instance, frames, definition } = self.interests.get(found.pattern)?;
        let sees = || definition.sees(&frame.source);
        let takes_frame = match (definition, &frame.kind) {
            (StageDefinition::Before { .. }, FrameKind::BeforeInput)
            | (StageDefinition::After { .. }, FrameKind::Input) => sees(),
            (StageDefinition::Before { .. }, FrameKind::Resent { .. }) => sees(),
            (StageDefinition::After { trigger: own, .. }, FrameKind::Resent { trigger }) => {
                own.name == *trigger && frame.source.is_empty()
            }
            _ => false,
        };
        (takes_frame && frames.contains(&frame.offset)).then_some(*instance)
    }

    /// Gives up the frames before `floor`, and counts the points that were still to be read there.
    pub fn drop_before(&self, floor: u64, reader: &mut JournalReader) -> io::Result<()> {
        let mut offsets = self.offsets.lock();
        while offsets.next < floor {
            offsets.next = match reader.read(offsets.next)? {
                ReadResult::Frame(frame) => {
                    self.count_dropped(&frame);
                    frame.end()
                }
                ReadResult::SkipTo(next) => next,
                ReadResult::Nothing => floor,
            };
        }
        offsets.saved = offsets.saved.max(floor);
        Ok(())
    }

    /// Counts the points that the stages would have taken from a frame as dropped.
    fn count_dropped(&self, frame: &Frame) {
        for batch in batches(frame.batch_bytes()) {
            for found in self.trie.matches(&batch) {
                if let Some(metrics) =
                    self.instance_for(&found, frame).and_then(|instance| self.metrics.get(instance))
                {
                    metrics.dropped_journal_full.inc_by(batch.points_from(&found.columns, 0) as u64);
                }
            }
        }
    }

    /// Sets the stages' lag gauges, and calls `note` with the name and the lag of each trigger.
    /// Returns the bytes that the journal must keep for this cursor.
    pub fn measure(&self, head: u64, note: &mut dyn FnMut(&str, Lag)) -> u64 {
        let Offsets { next, received, saved } = *self.offsets.lock();
        let lag = Lag {
            bytes: head.saturating_sub(next),
            age: received.and_then(|time| time.elapsed().ok()).unwrap_or_default(),
        };
        for metrics in &self.metrics {
            metrics.lag.set(lag.bytes as i64);
        }
        for trigger in self.interests.iter().flat_map(|interest| interest.definition.triggers()) {
            note(&trigger.name, lag);
        }
        head.saturating_sub(saved)
    }
}
