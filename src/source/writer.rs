//! Gathers what a source reads into journal frames, less the columns that nothing needs.

use std::time::{Duration, SystemTime};

use serde::Serialize;
use tokio::sync::watch;

use super::{Watchers, WatermarkTracker};
use crate::codec::payload::Decoded;
use crate::journal::{Checkpoints, FrameKind, Journal, PendingFrame, SyncAck};
use crate::matching::{Pattern, Selection};
use crate::metrics::{SourceMetrics, Warning};
use crate::model::{Batch, Batches, Kind, Kinds, PartitionId, Precision};
use crate::trace::{Step, StepKind, Subject, Tracer};

/// The size in bytes at which a frame counts as full.
const FRAME_LEN: usize = 256 << 10;
/// A frame of messages that seems older than this, or not yet begun, has seen the clock jump.
const MAX_FRAME_AGE: Duration = Duration::from_secs(1);
/// The least `linger` at which a source gathers points for one sync.
const MIN_GATHERING_LINGER: Duration = Duration::from_millis(100);
/// A `linger` beyond this does not let a source gather for longer.
const MAX_GATHERING_LINGER: Duration = Duration::from_secs(1);

/// The input that the triggers need from a source at present.
#[derive(Debug, Default)]
pub struct Demand {
    /// The series that are needed, each pattern with the kinds of change.
    pub paths: Vec<(Pattern, Kinds)>,
    /// The kind that the source's frames get.
    pub frame_kind: FrameKind,
    /// The kinds of change that the source's `store` cannot take.
    pub unstored: Vec<Kind>,
    /// The shortest `linger` among the source's triggers.
    pub linger: Duration,
}

impl Demand {
    /// Returns how long the source may gather points for one sync, which is a quarter of the triggers' `linger`.
    pub fn gather_time(&self) -> Duration {
        if self.linger < MIN_GATHERING_LINGER {
            Duration::ZERO
        } else {
            self.linger.min(MAX_GATHERING_LINGER) / 4
        }
    }
}

/// Collects one source's points and checkpoints, and appends them to the journal as frames.
pub struct SourceWriter {
    /// The source's name.
    pub source: String,
    journal: Journal,
    demand: watch::Receiver<Demand>,
    /// The columns that the current demand selects.
    needed: Selection,
    pub watchers: Watchers,
    /// The unit and the partition of `batches`.
    origin: (Precision, PartitionId),
    /// The sync acknowledgement of the last frame that ended early. Frames are
    /// synced in order, so it covers those before.
    earlier: Option<SyncAck>,
    /// The bytes of the frames that ended early since the last call of [`Self::submit`].
    earlier_len: usize,
    pub watermark: WatermarkTracker,
    frame_kind: FrameKind,
    unstored: Vec<Kind>,
    /// The points of the frame that is being built.
    batches: Batches,
    /// The checkpoints of the frame that is being built.
    checkpoints: Checkpoints,
    /// When the first of `batches` was taken.
    received: SystemTime,
}

impl SourceWriter {
    /// How many unsynced frames a source may have. The limit bounds memory.
    pub const MAX_OPEN_SYNC_ACKS: usize = 8;

    pub fn new(
        source: &str,
        journal: Journal,
        mut demand: watch::Receiver<Demand>,
        watermark: WatermarkTracker,
        watchers: Watchers,
    ) -> Self {
        demand.mark_changed();
        Self {
            watermark,
            watchers,
            demand,
            frame_kind: FrameKind::default(),
            unstored: Vec::new(),
            source: source.into(),
            journal,
            needed: Selection::new::<Pattern>([]),
            origin: Default::default(),
            earlier: None,
            earlier_len: 0,
            batches: Batches::default(),
            checkpoints: Checkpoints::new(),
            received: SystemTime::UNIX_EPOCH,
        }
    }

    /// Returns a further writer for the same source and origin, for another thread.
    pub fn fork(&self) -> Self {
        let journal = self.journal.clone();
        let fork = Self::new(
            &self.source,
            journal,
            self.demand.clone(),
            self.watermark.clone(),
            self.watchers.clone(),
        );
        Self { origin: self.origin, ..fork }
    }

    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    pub fn checkpoint_writer(&self) -> CheckpointWriter {
        CheckpointWriter { source: self.source.clone(), journal: self.journal.clone() }
    }

    /// Whether the source's frames are addressed to its BEFORE triggers.
    pub fn is_for_before_stage(&self) -> bool {
        self.demand.borrow().frame_kind == FrameKind::BeforeInput
    }

    pub fn gather_time(&self) -> Duration {
        self.demand.borrow().gather_time()
    }

    pub fn wants_deletes(&self) -> bool {
        self.demand.borrow().paths.iter().any(|(_, kinds)| kinds.has(Kind::Delete))
    }

    /// Whether a trigger could take any series of a device.
    pub fn may_want(&self, device: &str) -> bool {
        self.demand.borrow().paths.iter().any(|(path, _)| path.may_match_device(device))
    }

    /// Sets the unit and the partition of the points that are taken from now on. A frame has only one origin,
    /// so a change ends the current frame.
    pub fn set_origin(&mut self, precision: Precision, partition_id: PartitionId) {
        if self.origin != (precision, partition_id) {
            self.end_frame_early();
        }
        self.origin = (precision, partition_id);
    }

    /// Ends the current frame if our clock has jumped since it began. Triggers compare a point's time with
    /// its frame's, so a row that is stamped after the jump would seem late, or from the future.
    pub fn follow_clock(&mut self) {
        if !self.received.elapsed().is_ok_and(|age| age <= MAX_FRAME_AGE) {
            self.end_frame_early();
        }
    }

    /// Appends the current frame, if it has points, and leaves its acknowledgement for [`Self::submit`].
    fn end_frame_early(&mut self) {
        if self.has_points() {
            let len = self.earlier_len + self.batches.as_bytes().len();
            self.earlier = self.submit();
            self.earlier_len = len;
        }
    }

    /// Takes all batches of a decoded message. `precision` is the unit of timestamps that do not state their
    /// own.
    pub fn take_decoded(
        &mut self,
        message: &mut Decoded,
        precision: Precision,
        partition_id: PartitionId,
        metrics: &SourceMetrics,
    ) {
        self.follow_clock();
        for (batch, precision) in message.each(precision) {
            self.set_origin(precision, partition_id);
            self.take(&batch, metrics);
        }
    }

    /// Counts a batch, shows it to live queries and traces, and adds its needed columns to the current frame.
    /// Returns how many points those have.
    pub fn take(&mut self, batch: &Batch<'_>, metrics: &SourceMetrics) -> u64 {
        self.follow_demand();
        self.watchers.show_batch(&self.source, batch);
        trace_read(batch, &self.source, self.origin.0, &metrics.tracer);
        let needed = self.needed.columns(batch);
        let mut columns = 0;
        let mut points = 0;
        let mut kept = 0;
        let mut has_needed_delete = false;
        for (column, is_needed) in batch.flagged_columns(&needed) {
            if column.kind == Kind::Delete {
                metrics.deletes.inc();
                has_needed_delete |= is_needed;
            } else {
                points += column.points() as u64;
                if is_needed {
                    kept += column.points() as u64;
                }
            }
            columns += 1;
        }
        if !self.unstored.is_empty() && !batch.has_only_values() {
            report_unstored(batch, &self.unstored, metrics);
        }
        let (precision, _) = self.origin;
        if kept > 0
            && let Some(time) = batch.times().next()
            && precision.seems_wrong_for(time)
        {
            metrics
                .warnings
                .report(Warning::TimeUnit, kept, || format!("{} at {time} {precision}", batch.device()));
        }
        metrics.points_in.inc_by(points);
        metrics.journalled.inc_by(kept);
        if points > kept {
            metrics.unmatched.inc_by(points - kept);
        }
        if kept == 0 && !has_needed_delete {
            return 0;
        }
        if self.batches.is_empty() {
            self.received = SystemTime::now();
        }
        if needed.len() == columns {
            self.batches.push(batch);
        } else {
            self.batches.push_columns(batch, &needed);
        }
        kept
    }

    /// Whether a trigger takes any of the batch.
    pub fn wants(&mut self, batch: &Batch<'_>) -> bool {
        self.follow_demand();
        !self.needed.columns(batch).is_empty()
    }

    /// Applies the latest demand. A source that has been replaced gets no further ones, and keeps the last.
    fn follow_demand(&mut self) {
        // This check takes no lock.
        if self.demand.has_changed().is_ok_and(|has_changed| !has_changed) {
            return;
        }
        let demand = self.demand.borrow_and_update();
        if demand.has_changed() {
            self.needed = Selection::of_kinds(demand.paths.iter().map(|(path, kinds)| (path, *kinds)));
            self.frame_kind = demand.frame_kind.clone();
            self.unstored.clone_from(&demand.unstored);
        }
    }

    /// Records where the source would resume once all that was taken so far is in the journal. An empty value
    /// removes the key.
    pub fn set_checkpoint(&mut self, key: &str, value: Vec<u8>) {
        self.checkpoints.insert(checkpoint_key(&self.source, key), value);
    }

    /// Picks this source's checkpoints from all in the journal, by the keys given to
    /// [`Self::set_checkpoint`].
    pub fn own_checkpoints<'a>(
        &self,
        all: &'a Checkpoints,
    ) -> impl Iterator<Item = (&'a str, &'a [u8])> + use<'a> {
        checkpoints_of(&self.source, all)
    }

    pub fn has_points(&self) -> bool {
        !self.batches.is_empty()
    }

    /// Whether enough was taken that the source should submit it.
    pub fn is_full(&self) -> bool {
        self.earlier_len + self.batches.as_bytes().len() >= FRAME_LEN
    }

    /// Returns how many frames may be unsynced: [`Self::MAX_OPEN_SYNC_ACKS`], or fewer if a large batch has
    /// made this frame large.
    pub fn max_open_sync_acks(&self) -> usize {
        (Self::MAX_OPEN_SYNC_ACKS * FRAME_LEN).div_ceil(self.batches.as_bytes().len().max(FRAME_LEN))
    }

    /// Appends the points and checkpoints as one frame, if there are any. Returns the sync acknowledgement
    /// that covers all that was taken since the last call.
    pub fn submit(&mut self) -> Option<SyncAck> {
        let earlier = self.earlier.take();
        self.earlier_len = 0;
        if self.batches.is_empty() && self.checkpoints.is_empty() {
            return earlier;
        }
        let received = if self.has_points() { self.received } else { SystemTime::now() };
        let pending = PendingFrame::new(
            &self.source,
            &self.frame_kind,
            self.origin,
            received,
            std::mem::take(&mut self.checkpoints),
            &self.batches,
        );
        self.batches.clear();
        Some(self.journal.append(pending))
    }
}

/// Journals a source's checkpoints at once, each in a frame of its own. Any thread can have one.
#[derive(Clone)]
pub struct CheckpointWriter {
    source: String,
    journal: Journal,
}

impl CheckpointWriter {
    /// Appends a value as JSON. Frames are synced in order, so no later frame outlasts a crash without it.
    pub fn save(&self, key: &str, value: &impl Serialize) {
        if let Ok(json) = serde_json::to_vec(value) {
            self.append(key, json);
        }
    }

    pub fn remove(&self, key: &str) {
        self.append(key, Vec::new());
    }

    fn append(&self, key: &str, value: Vec<u8>) {
        let checkpoints = Checkpoints::from([(checkpoint_key(&self.source, key), value)]);
        drop(self.journal.append(PendingFrame::only_checkpoints(checkpoints)));
    }
}

/// Returns the key in the journal of one of a source's checkpoints.
pub fn checkpoint_key(source: &str, key: &str) -> String {
    format!("{source}\0{key}")
}

/// Picks a source's checkpoints from all in the journal, by their own keys.
pub(super) fn checkpoints_of<'a>(
    source: &str,
    all: &'a Checkpoints,
) -> impl Iterator<Item = (&'a str, &'a [u8])> + use<'a> {
    let prefix = checkpoint_key(source, "");
    all.iter().filter_map(move |(key, value)| Some((key.strip_prefix(&prefix)?, value.as_slice())))
}

/// Records that a source has read the traced points of a batch, for as long as the traces have room.
#[inline]
pub fn trace_read(batch: &Batch<'_>, source: &str, precision: Precision, tracer: &Tracer) {
    let columns = tracer.columns(batch, None);
    if columns.is_empty() {
        return;
    }
    for subject in Subject::each(batch, &columns, precision) {
        if !tracer.record(&Step::new(StepKind::Read, "", subject, source.into())) {
            break;
        }
    }
}

/// Reports the changes of the kinds that a store cannot apply.
fn report_unstored(batch: &Batch<'_>, unstored: &[Kind], metrics: &SourceMetrics) {
    for column in batch.columns().filter(|column| unstored.contains(&column.kind)) {
        let warning = if column.kind == Kind::Delete {
            metrics.deletes_dropped.inc();
            Warning::DeleteDropped
        } else {
            Warning::PartDropped
        };
        metrics.warnings.report(warning, 1, || format!("{}.{}", batch.device(), column.name()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metrics::Metrics;
    use crate::testing::row;

    #[test]
    fn a_source_that_is_replaced_before_its_first_point_still_keeps_what_is_needed() {
        let dir = tempfile::tempdir().unwrap();
        let metrics = Metrics::default();
        let journal = Journal::open(dir.path(), 1 << 20, 0, metrics.journal(), |_| {}).unwrap();
        let paths = vec![(Pattern::everything(), Kinds::VALUES)];
        let (_, demand) = watch::channel(Demand { paths, ..Demand::default() });
        let mut writer =
            SourceWriter::new("in", journal, demand, WatermarkTracker::default(), Watchers::default());
        writer.take(&row("root.d", &["s"], 1).iter().next().unwrap(), &metrics.source("in"));
        assert!(writer.has_points());
    }

    #[test]
    fn a_jump_of_the_clock_either_way_ends_a_frame_of_messages() {
        let dir = tempfile::tempdir().unwrap();
        let metrics = Metrics::default();
        let journal = Journal::open(dir.path(), 1 << 20, 0, metrics.journal(), |_| {}).unwrap();
        let paths = vec![(Pattern::everything(), Kinds::VALUES)];
        let (_, demand) = watch::channel(Demand { paths, ..Demand::default() });
        let mut writer = SourceWriter::new(
            "in",
            journal.clone(),
            demand,
            WatermarkTracker::default(),
            Watchers::default(),
        );
        let hour = Duration::from_secs(3600);
        for began in [SystemTime::now() + hour, SystemTime::now() - hour] {
            writer.take(&row("root.d", &["s"], 1).iter().next().unwrap(), &metrics.source("in"));
            writer.received = began;
            writer.take_decoded(
                &mut Decoded::default(),
                Precision::default(),
                PartitionId::default(),
                &metrics.source("in"),
            );
            assert!(!writer.has_points());
        }
        writer.submit().unwrap().blocking_recv().unwrap();
        let reader = journal.reader();
        let frames = reader.frames(0..journal.head());
        assert_eq!(frames.filter(|frame| !frame.as_ref().unwrap().batch_bytes().is_empty()).count(), 2);
    }
}
