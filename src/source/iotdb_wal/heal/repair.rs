//! Queries the spans of some gaps, and journals the points that are missing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::forwarded::Forwarded;
use super::ledger::GapRecord;
use super::{Cause, DeviceSpans, Ledger, Spans, join_spans};
use crate::journal::FrameKind;
use crate::metrics::Warning;
use crate::model::{Batch, Batches, batches};
use crate::source::gaps::GapState;
use crate::source::iotdb_wal::history::{
    Client, Cursor, Device, DeviceId, DeviceRange, RangeReader, find_devices,
};
use crate::source::iotdb_wal::metrics::WalMetrics;
use crate::source::log::BlockingWriter;
use crate::source::{HistoryError, QueryLock};

/// How often a repair that waits looks whether it can go on.
const POLL: Duration = Duration::from_millis(50);
/// How often the gaps' progress is saved.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
const JOURNAL_IS_FILLING: &str =
    "undelivered points fill half of the journal, so the heal waits for the sinks";

/// All that one heal works with.
pub struct Repair<'a> {
    pub client: &'a mut Client,
    pub writer: &'a mut BlockingWriter,
    pub ledger: &'a Ledger,
    pub query_lock: &'a QueryLock,
    pub metrics: &'a WalMetrics,
    /// How far any attempt at these gaps has come. Only a slice past that counts as progress.
    pub furthest: &'a mut Option<Cursor>,
    pub stop: &'a CancellationToken,
}

/// The state of a heal between two slices.
struct Work<'a> {
    gaps: &'a [(GapRecord, DeviceSpans)],
    forwarded: Forwarded,
    /// The devices that have been queried since the last slice that ended its devices, by their paths.
    unchecked: BTreeSet<String>,
    /// The devices of which no query has found a point yet, by their paths.
    not_found: BTreeSet<String>,
    /// The points that have been journalled since the progress was saved, by their devices' paths.
    unsaved_points: BTreeMap<String, u64>,
    /// By gap, the paths of its devices.
    paths: Vec<BTreeSet<String>>,
    saved_at: Instant,
}

impl Repair<'_> {
    /// Heals gaps together, each with its spans. Returns once all points are in the journal.
    ///
    /// `has_deletes` says that IoTDB has deleted from the gaps' files, which explains a missing device.
    pub fn run(mut self, gaps: &[(GapRecord, DeviceSpans)], has_deletes: bool) -> Result<(), HistoryError> {
        let mut spans = DeviceSpans::new();
        for (record, own_spans) in gaps {
            for (id, own) in own_spans.iter().filter(|(id, _)| Some(*id) >= record.next_device.as_ref()) {
                let all = spans.entry(id.clone()).or_default();
                all.extend(own);
                join_spans(all);
            }
        }
        let devices = Vec::from_iter(find_devices(self.client, spans.keys())?.into_iter().map(Arc::new));
        if devices.is_empty() && !spans.is_empty() && !has_deletes {
            return Err(HistoryError::lasting(format!(
                "{} has none of the gap's devices; set `address` to the DataNode whose files are read",
                self.client.access.server.address
            )));
        }
        self.set_problem(gaps, None);
        self.await_log_ends()?;
        let mut work = Work {
            gaps,
            forwarded: self.look_up_forwarded(&spans)?,
            unchecked: BTreeSet::new(),
            not_found: spans.keys().map(DeviceId::path).collect(),
            unsaved_points: BTreeMap::new(),
            paths: gaps.iter().map(|(_, spans)| spans.keys().map(DeviceId::path).collect()).collect(),
            saved_at: Instant::now(),
        };
        let mut by_path = BTreeMap::<_, Vec<_>>::new();
        for device in &devices {
            by_path.entry(device.path.as_str()).or_default().push(device);
        }
        let mut reader =
            self.reader(devices.iter().filter_map(|device| Some((device, spans.get(&device.id)?))));
        while reader.cursor().is_some() {
            let ends_devices = self.heal_slice(&mut reader, &mut work, Forwarded::keep_new)?;
            if reader.cursor() > *self.furthest {
                *self.furthest = reader.cursor();
                self.ledger.state().is_stalled = false;
            }
            if !ends_devices {
                continue;
            }
            for path in std::mem::take(&mut work.unchecked) {
                // The runs of forwarded points whose checksums did not add up are queried again, and sent.
                let doubtful = work.forwarded.doubtful_spans(&path);
                let devices = by_path.get(path.as_str()).into_iter().flatten();
                let mut again = self.reader(devices.map(|device| (*device, &doubtful)));
                while again.cursor().is_some() {
                    self.heal_slice(&mut again, &mut work, Forwarded::keep_doubtful)?;
                }
            }
            work.unchecked.clear();
            if let Some(cursor) = reader.cursor()
                && work.saved_at.elapsed() > SAVE_INTERVAL
            {
                self.save_progress(&mut work, Some(&cursor.device));
            }
        }
        self.save_progress(&mut work, None);
        self.writer.sync().map_err(HistoryError::passing)?;
        if let Some(example) = work.not_found.first() {
            let count = work.not_found.len() as u64;
            self.metrics.source.warnings.report(Warning::GapNotFound, count, || example.clone());
        }
        *self.furthest = None;
        self.ledger.state().healed_spans = Some(spans);
        Ok(())
    }

    fn reader<'d>(&self, devices: impl Iterator<Item = (&'d Arc<Device>, &'d Spans)>) -> RangeReader {
        let mut ranges = Vec::new();
        for (device, spans) in devices {
            ranges.extend(spans.iter().map(|&(from, to)| DeviceRange { device: device.clone(), from, to }));
        }
        RangeReader::new(ranges, None, self.writer.journal().max_bulk_len(), self.client.access.max_rate)
    }

    /// Has the tailer note where its logs end, since the queries will show all that comes before.
    fn await_log_ends(&self) -> Result<(), HistoryError> {
        {
            let mut state = self.ledger.state();
            // The spans of an earlier heal must not be taken to reach up to the new ends.
            state.healed_spans = None;
            state.wants_log_ends = true;
        }
        self.ledger.wake_tailer.notify();
        loop {
            let state = self.ledger.state();
            if !state.wants_log_ends || state.has_tailer_ended {
                return Ok(());
            }
            drop(state);
            self.pause(POLL)?;
        }
    }

    /// Reads the journal for this source's points within the spans.
    fn look_up_forwarded(&self, spans: &DeviceSpans) -> Result<Forwarded, HistoryError> {
        let mut by_path = BTreeMap::<_, Option<Spans>>::new();
        for (id, spans) in spans {
            // The journal does not tell apart the devices that share a path, so all their points are sent.
            by_path.entry(id.path()).and_modify(|known| *known = None).or_insert_with(|| Some(spans.clone()));
        }
        let mut forwarded =
            Forwarded::new(by_path.into_iter().filter_map(|(path, spans)| Some((path, spans?))));
        if spans.is_empty() {
            return Ok(forwarded);
        }
        let journal = self.writer.journal();
        journal.settled().blocking_recv().map_err(HistoryError::passing)?;
        for frame in journal.reader().frames(journal.whole_from()..journal.head()) {
            self.check_stop()?;
            let frame =
                frame.map_err(|cause| HistoryError::passing(format!("cannot read the journal: {cause}")))?;
            if frame.kind == FrameKind::Input && frame.source == self.writer.source {
                for batch in batches(frame.batch_bytes()) {
                    forwarded.add(&batch);
                }
            }
        }
        forwarded.sort();
        Ok(forwarded)
    }

    /// Queries one slice, and journals the points that `keep` lets through. Returns whether the slice's
    /// devices are read to their end.
    fn heal_slice(
        &mut self,
        reader: &mut RangeReader,
        work: &mut Work<'_>,
        keep: fn(&mut Forwarded, &Batch<'_>, &mut Batches),
    ) -> Result<bool, HistoryError> {
        self.await_rate_and_room(work.gaps)?;
        reader.connect(self.client)?;
        let mut queried = Batches::default();
        let (ends_devices, _turn) =
            self.query_lock.query(true, self.stop, || reader.read(self.client, &mut queried))?;
        let mut kept = Batches::default();
        for batch in queried.iter() {
            self.query_lock.charge(batch.points() as u64, self.client.access.max_rate);
            self.metrics.queried.inc_by(batch.points() as u64);
            work.unchecked.insert(batch.device().into());
            work.not_found.remove(batch.device());
            keep(&mut work.forwarded, &batch, &mut kept);
        }
        for batch in kept.iter() {
            let points = self.writer.take(&batch, &self.metrics.source);
            self.metrics.healed_points.inc_by(points);
            *work.unsaved_points.entry(batch.device().into()).or_default() += points;
            if self.writer.is_full() {
                self.writer.commit().map_err(HistoryError::passing)?;
            }
        }
        self.writer.commit().map_err(HistoryError::passing)?;
        Ok(ends_devices)
    }

    /// Waits until the rate allows a query, and the journal has room for its result.
    fn await_rate_and_room(&self, gaps: &[(GapRecord, DeviceSpans)]) -> Result<(), HistoryError> {
        self.check_stop()?;
        while !self.query_lock.delay().is_zero() {
            self.pause(self.query_lock.delay())?;
        }
        let began = Instant::now();
        while self.writer.journal().is_backlog_over_half() {
            if began.elapsed() > SAVE_INTERVAL {
                self.ledger.state().is_stalled = true;
                self.set_problem(gaps, Some(JOURNAL_IS_FILLING));
            }
            self.pause(POLL)?;
        }
        self.set_problem(gaps, None);
        Ok(())
    }

    /// Marks the gaps as being healed, and says what that waits for, if anything.
    fn set_problem(&self, gaps: &[(GapRecord, DeviceSpans)], problem: Option<&str>) {
        for (record, _) in gaps {
            self.ledger.update(record.gap.id, |record| {
                record.gap.state = GapState::Healing;
                record.gap.problem = problem.map(Into::into);
            });
        }
    }

    /// Adds the journalled points to the gaps' counts, and notes the device from which a later heal goes on.
    fn save_progress(&self, work: &mut Work<'_>, next_device: Option<&DeviceId>) {
        for ((record, _), paths) in work.gaps.iter().zip(&work.paths) {
            // A point counts for the first gap that has its device.
            let points: u64 =
                work.unsaved_points.extract_if(.., |path, _| paths.contains(path)).map(|(_, n)| n).sum();
            self.ledger.update(record.gap.id, |record| {
                record.gap.points += points;
                if record.scope.cause != Cause::Loaded {
                    record.next_device = record.next_device.take().max(next_device.cloned());
                }
            });
        }
        work.saved_at = Instant::now();
    }

    fn pause(&self, wait: Duration) -> Result<(), HistoryError> {
        Handle::current().block_on(async {
            let _ = tokio::time::timeout(wait, self.stop.cancelled()).await;
        });
        self.check_stop()
    }

    fn check_stop(&self) -> Result<(), HistoryError> {
        if self.stop.is_cancelled() { Err(HistoryError::passing("the source has stopped")) } else { Ok(()) }
    }
}
