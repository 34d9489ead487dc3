//! Reads the segments in rounds, and releases each once all of it is in the journal.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, anyhow, ensure};
use notify::{RecursiveMode, Watcher};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};
use uuid::Uuid;

use super::Settings;
use super::catalog::Catalog;
use super::folder::{self, ReadLimit, SegmentFiles, ignore_not_found};
use super::log::{CqlSchema, MutationDecoder, MutationError, Role, first_table, segment};
use super::metrics::CdcMetrics;
use super::segment_file::{SectionRead, SegmentFile, SegmentPosition};
use super::unindexed::Unindexed;
use crate::journal::Checkpoints;
use crate::metrics::{Health, Warning};
use crate::model::{Batches, PartitionId, Reader};
use crate::notifier::Notifier;
use crate::source::log::{BlockingWriter, Closed, run_blocking, watcher};
use crate::source::{FirstAttempt, HISTORY_WANTED_KEY, LogStart, QueryLock, SourceContext, SourceWriter};
use crate::throttle::Throttle;

/// The key of the checkpoint that holds the format of the others. Its presence also shows that the first run
/// is over.
const FORMAT_KEY: &str = "/cdc/format";
const FORMAT: &[u8] = b"1";
/// The prefix of the checkpoints that hold a segment's state, by its id.
const SEGMENT_KEY: &str = "/cdc/segment/";
/// The prefix of the checkpoints that hold a table's schema, by its id.
const TABLE_KEY: &str = "/cdc/table/";
/// How many segments are remembered after they have left the folder. After a crash Cassandra links again what
/// it has not flushed: 256 segments at most, by default.
const MAX_REMEMBERED: usize = 1024;
/// The longest extra pause after a round that has failed.
const MAX_FAILURE_PAUSE: Duration = Duration::from_millis(250);

/// How far a segment is read. Stored as JSON in a checkpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum SegmentState {
    /// The segment is read up to this position.
    At(SegmentPosition),
    /// The segment vanished at this position. It is counted as a gap, but may come back, as when a volume was
    /// not mounted.
    Missing(SegmentPosition),
    Finished,
}

impl SegmentState {
    /// Returns where reading goes on, or `None` for a finished segment.
    fn position(self) -> Option<SegmentPosition> {
        match self {
            Self::At(at) | Self::Missing(at) => Some(at),
            Self::Finished => None,
        }
    }
}

/// How fresh the schema is in this round. All that a round reads was written before it began, so one refresh
/// serves the whole round.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Freshness {
    /// The schema is from an earlier round.
    Earlier,
    /// The schema was checked for changes in this round.
    Checked,
    /// The schema was fetched in full in this round.
    Fetched,
}

/// Follows the segments in `cdc_raw`, and writes their changes to the journal.
struct CdcTailer {
    settings: Settings,
    writer: BlockingWriter,
    metrics: CdcMetrics,
    catalog: Catalog,
    decoder: MutationDecoder,
    /// The batches of the entry that was decoded last.
    scratch: Batches,
    segments: BTreeMap<u64, SegmentState>,
    unindexed: Unindexed,
    freshness: Freshness,
    /// Whether the schema may have changed since the last refresh.
    schema_may_be_stale: bool,
    /// Whether sections are skipped undecoded, as in the first round of a first run with `start = "end"`.
    is_skipping: bool,
    /// Whether this is a first run with `start = "history"`.
    wants_history: bool,
    /// Held while a segment is read, so that a query's result never follows a later write in the journal.
    query_lock: QueryLock,
    /// Whether the file system is known to count hard links.
    counts_links: bool,
    /// Whether the folder is known to be `cdc_raw`, by its name or by an index in it. The commit log's own
    /// folder has files of the same names, and deleting those would cost Cassandra its unflushed writes.
    is_cdc_raw: bool,
    /// The tables without a schema that were already reported as a gap.
    unknown_tables: BTreeSet<Uuid>,
    stop: CancellationToken,
    /// Limits the log lines about failures.
    failures: Throttle,
    /// Limits the log lines about damage.
    gaps: Throttle,
}

/// Tails the commit log into the journal. Returns after `stop`, when all that was read is synced.
pub async fn run(settings: Settings, context: SourceContext) -> anyhow::Result<()> {
    let SourceContext { writer, checkpoints, metrics, first_attempt, query_lock, stop, .. } = context;
    let metrics = CdcMetrics::new(&metrics, &writer.source);
    let tailer = CdcTailer::new(settings, writer, &checkpoints, metrics, query_lock, stop.clone())?;
    let notifier = Notifier::default();
    run_blocking(notifier.clone(), &stop, move || tailer.run(&notifier, &first_attempt)).await
}

impl CdcTailer {
    /// Creates a tailer that resumes from the saved segment states and schema.
    fn new(
        settings: Settings,
        mut writer: SourceWriter,
        checkpoints: &Checkpoints,
        metrics: CdcMetrics,
        query_lock: QueryLock,
        stop: CancellationToken,
    ) -> anyhow::Result<Self> {
        let mut segments = BTreeMap::new();
        let mut saved = CqlSchema::default();
        let mut is_first_run = true;
        for (key, checkpoint) in writer.own_checkpoints(checkpoints) {
            let mut read = || {
                if let Some(id) = key.strip_prefix(SEGMENT_KEY) {
                    segments.insert(id.parse()?, serde_json::from_slice(checkpoint)?);
                } else if let Some(id) = key.strip_prefix(TABLE_KEY) {
                    saved.insert(id.parse()?, serde_json::from_slice(checkpoint)?);
                } else if key == FORMAT_KEY {
                    ensure!(
                        checkpoint == FORMAT,
                        "a newer afterwrite saved it; run that version on this data_dir"
                    );
                    is_first_run = false;
                }
                Ok(())
            };
            read().with_context(|| format!("cannot read the saved {key}"))?;
        }
        writer.set_origin(settings.precision, PartitionId::default());
        let dir = settings.dir.clone();
        let size = metrics.size.clone();
        let lag = metrics.lag.clone();
        // While the journal keeps the tailer waiting, any growth of the folder is unread.
        let measure = move || {
            if let Ok(listing) = folder::list(&dir, &mut false) {
                lag.add((folder::size(&listing) - size.get()).max(0));
                size.set(folder::size(&listing));
            }
        };
        Ok(Self {
            writer: BlockingWriter::new(writer, measure),
            is_cdc_raw: settings.dir_is_named("cdc") || !segments.is_empty(),
            catalog: Catalog::new(&settings, saved, stop.clone()),
            decoder: MutationDecoder::new(settings.precision),
            unindexed: Unindexed::default(),
            freshness: Freshness::Earlier,
            schema_may_be_stale: true,
            counts_links: false,
            is_skipping: is_first_run && settings.start == LogStart::End,
            wants_history: is_first_run && settings.start == LogStart::History,
            query_lock,
            settings,
            metrics,
            scratch: Batches::default(),
            segments,
            unknown_tables: BTreeSet::new(),
            stop,
            failures: Throttle::default(),
            gaps: Throttle::default(),
        })
    }

    /// Runs a round whenever the folder changes or `rescan_interval` passes, until a stop or until the
    /// journal closes.
    fn run(mut self, notifier: &Notifier, first_attempt: &FirstAttempt) {
        info!(dir = %self.settings.dir.display(), "reading Cassandra's commit log");
        let on_change = notifier.clone();
        let mut watcher = watcher(move |_| on_change.notify());
        let mut is_watching = false;
        if self.is_skipping {
            // Skipping is tried only once. If this round fails, the next one reports the cause, and what
            // is not skipped yet is forwarded.
            let _ = self.round();
        }
        self.is_skipping = false;
        self.writer.set_checkpoint(FORMAT_KEY, FORMAT.into());
        if self.wants_history {
            self.writer.set_checkpoint(HISTORY_WANTED_KEY, b"1".into());
        }
        // The next round notices a journal that has closed.
        let _ = self.writer.sync();
        first_attempt.done();
        while !self.stop.is_cancelled() {
            if !is_watching && let Some(watcher) = &mut watcher {
                is_watching = watcher.watch(&self.settings.dir, RecursiveMode::NonRecursive).is_ok();
            }
            let outcome = self.round();
            self.metrics.source.health.set(Health::up_if(outcome.is_ok()));
            match outcome {
                Err(cause) if cause.is::<Closed>() => return,
                Err(cause) if !self.stop.is_cancelled() => {
                    is_watching = false;
                    self.writer.watermark.down();
                    self.report_failure(&cause);
                    // The notifier cannot end this pause, so a busy folder does not make the loop spin.
                    std::thread::sleep(self.settings.rescan_interval.0.min(MAX_FAILURE_PAUSE));
                }
                _ => {}
            }
            notifier.wait(self.settings.rescan_interval.0);
        }
        // If the journal has closed, the next run resumes from the last sync.
        let _ = self.writer.sync();
    }

    /// Records a failure as the last error, and logs it with a rate limit.
    fn report_failure(&self, cause: &anyhow::Error) {
        let cause = format!("{cause:#}");
        self.metrics.source.last_error.set(&cause);
        if self.failures.allows() {
            error!(cause, "cannot follow Cassandra, which refuses writes once cdc_raw is full; trying again");
        }
    }

    /// Lists the folder, reads what is new in each segment, and advances the watermark. A segment that cannot
    /// be read holds back the later ones, which keeps the order.
    fn round(&mut self) -> anyhow::Result<()> {
        let began = SystemTime::now();
        let listed_at = Instant::now();
        let dir = &self.settings.dir;
        let mut listing = folder::list(dir, &mut self.counts_links)
            .with_context(|| format!("cannot read {}", dir.display()))?;
        self.freshness = Freshness::Earlier;
        self.metrics.size.set(folder::size(&listing));
        self.is_cdc_raw |= listing.values().any(|listed| listed.index.is_some());
        if !self.is_cdc_raw {
            ensure!(
                self.unindexed.closed(&listing, listed_at).is_empty(),
                "{} has closed segments and no sign of CDC, so none is deleted; name cdc_raw, and mount it under a name with `cdc` in it",
                dir.display()
            );
            listing.clear();
        }
        self.forget_missing(&listing);
        if self.settings.release && self.is_cdc_raw {
            for listed in self.unindexed.closed(&listing, listed_at) {
                if let Err(cause) = folder::release(listed) {
                    self.report_failure(&anyhow!(
                        "cannot delete a segment that has no changes for CDC: {cause}"
                    ));
                }
            }
        }
        let mut is_caught_up = true;
        self.metrics.lag.set(listing.iter().map(|(id, listed)| self.unread(*id, listed)).sum());
        for (id, listed) in &listing {
            if self.stop.is_cancelled() || listed.extent == ReadLimit::Unknown {
                is_caught_up = false;
                break;
            }
            let unread = self.unread(*id, listed);
            self.follow(*id, listed).with_context(|| format!("segment {id}"))?;
            self.metrics.lag.sub(unread - self.unread(*id, listed));
        }
        self.writer.commit()?;
        let refreshed = self.catalog.refresh_if_due();
        self.metrics.max_size.set(self.catalog.cdc_space.unwrap_or_default());
        self.save_tables()?;
        refreshed.map_err(anyhow::Error::msg)?;
        if is_caught_up && let Some(until) = began.checked_sub(self.catalog.delay) {
            self.catalog.forget_expired_tables(until);
            self.writer.watermark.caught_up_to(until);
        }
        Ok(())
    }

    /// Returns where reading goes on in a segment, or `None` once the segment is finished.
    fn position(&self, id: u64) -> Option<SegmentPosition> {
        match self.segments.get(&id) {
            Some(state) => state.position(),
            None => Some(SegmentPosition::default()),
        }
    }

    /// Returns how many bytes of a segment are ready and not yet read.
    fn unread(&self, id: u64, listed: &SegmentFiles) -> i64 {
        let Some(at) = self.position(id) else { return 0 };
        let unread = match listed.extent {
            ReadLimit::UpTo(end) => end.saturating_sub(at.logical),
            ReadLimit::Final => listed.len.saturating_sub(at.marker),
            ReadLimit::Unindexed | ReadLimit::Unknown => 0,
        };
        unread as i64
    }

    /// Writes the schemas of changed tables to the journal, and waits for the sync.
    fn save_tables(&mut self) -> anyhow::Result<()> {
        let unsaved = std::mem::take(&mut self.catalog.unsaved);
        if unsaved.is_empty() {
            return Ok(());
        }
        for (id, table) in &unsaved {
            let checkpoint = match table {
                Some(table) => serde_json::to_vec(table)?,
                // An empty value removes the checkpoint.
                None => Vec::new(),
            };
            self.writer.set_checkpoint(&format!("{TABLE_KEY}{id}"), checkpoint);
        }
        Ok(self.writer.sync()?)
    }

    /// Reports unfinished segments that have left the folder, and forgets the oldest absent ones beyond
    /// [`MAX_REMEMBERED`].
    fn forget_missing(&mut self, listing: &BTreeMap<u64, SegmentFiles>) {
        let is_gone = |id: &u64| !listing.contains_key(id);
        let unfinished =
            self.segments.iter().filter(|(id, state)| matches!(state, SegmentState::At(_)) && is_gone(id));
        for id in Vec::from_iter(unfinished.map(|(id, _)| *id)) {
            self.vanished(id);
        }
        let excess = self.segments.len().saturating_sub(MAX_REMEMBERED + listing.len());
        for id in Vec::from_iter(self.segments.keys().copied().filter(is_gone).take(excess)) {
            self.segments.remove(&id);
            self.writer.set_checkpoint(&format!("{SEGMENT_KEY}{id}"), Vec::new());
        }
    }

    /// Marks a segment as missing, and reports the gap once.
    fn vanished(&mut self, id: u64) {
        if !matches!(self.segments.get(&id), Some(SegmentState::Missing(_))) {
            self.metrics.vanished.inc();
            error!(
                segment = id,
                "gap: a segment was deleted before it was read to its end; `afterwrite backfill` sends what the tables hold now"
            );
            self.set_state(id, SegmentState::Missing(self.position(id).unwrap_or_default()));
        }
    }

    /// Sets a segment's state, in memory and as a checkpoint.
    fn set_state(&mut self, id: u64, state: SegmentState) {
        self.segments.insert(id, state);
        self.writer
            .set_checkpoint(&format!("{SEGMENT_KEY}{id}"), serde_json::to_vec(&state).unwrap_or_default());
    }

    /// Reads what is new in a segment, and releases the segment once it is finished and synced.
    fn follow(&mut self, id: u64, listed: &SegmentFiles) -> anyhow::Result<()> {
        let is_wanted = listed.extent == ReadLimit::Final || self.unread(id, listed) > 0;
        if is_wanted && let Some(at) = self.position(id) {
            // Segments without CDC vanish, and with them any sign of a changed schema.
            self.schema_may_be_stale |= !self.segments.contains_key(&id);
            if let Some(path) = &listed.log
                && let Some(file) = ignore_not_found(File::open(path))?
            {
                let query_lock = self.query_lock.clone();
                let Some(_turn) = query_lock.take_turn(&self.stop) else { return Ok(()) };
                self.read(id, SegmentFile::new(file, id, listed.extent)?, at, path, listed.extent)?;
            } else if listed.index.is_some() {
                self.vanished(id);
            }
            if self.position(id).is_none() {
                self.writer.sync()?;
            }
        }
        let is_done = self.position(id).is_none() && listed.extent == ReadLimit::Final;
        if self.settings.release
            && (is_done || listed.log.is_none())
            && let Err(cause) = folder::release(listed)
        {
            self.report_failure(&anyhow!("cannot delete segment {id}, which has been read: {cause}"));
        }
        Ok(())
    }

    /// Reads a segment's sections from `at` on, and checkpoints after each.
    fn read(
        &mut self,
        id: u64,
        mut file: SegmentFile,
        mut at: SegmentPosition,
        path: &Path,
        extent: ReadLimit,
    ) -> anyhow::Result<()> {
        while !self.stop.is_cancelled() {
            let after = match file.next(at)? {
                SectionRead::Section { after, .. } if self.is_skipping => Some(after),
                SectionRead::Section { entries, after } => {
                    self.read_section(id, &entries, at, path)?;
                    Some(after)
                }
                SectionRead::Damage { cause, after } => {
                    self.damaged(path, at, cause);
                    after
                }
                SectionRead::Nothing if extent == ReadLimit::Final => None,
                SectionRead::Nothing => break,
            };
            self.set_state(id, after.map_or(SegmentState::Finished, SegmentState::At));
            let Some(after) = after else { break };
            at = after;
        }
        Ok(())
    }

    /// Decodes a section's entries from `at` on, and commits whenever the frame is full.
    fn read_section(
        &mut self,
        id: u64,
        entries: &[u8],
        at: SegmentPosition,
        path: &Path,
    ) -> anyhow::Result<()> {
        let mut rest = Reader::new(entries.get(at.done..).unwrap_or_default());
        loop {
            let before = SegmentState::At(SegmentPosition { done: entries.len() - rest.rest().len(), ..at });
            if self.writer.is_full() {
                self.set_state(id, before);
                self.writer.commit()?;
                ensure!(!self.stop.is_cancelled(), "stopped");
            }
            match segment::entry(&mut rest) {
                None => return Ok(()),
                Some(Err(_)) => self.damaged(path, at, "an entry's checksum is wrong"),
                Some(Ok(entry)) => match self.decode(entry) {
                    Ok(Ok(())) => self.take_decoded(),
                    Ok(Err(MutationError::Invalid(cause))) => self.damaged(path, at, &cause),
                    Ok(Err(MutationError::UnknownTable(table))) => {
                        self.take_decoded();
                        self.unknown_table(table);
                    }
                    Err(cause) => {
                        // The next round begins with this entry.
                        self.set_state(id, before);
                        return Err(cause);
                    }
                },
            }
        }
    }

    /// Counts and logs a gap from a table whose schema is not known, once for each table.
    fn unknown_table(&mut self, table: Uuid) {
        if self.unknown_tables.insert(table) {
            self.metrics.unknown_table.inc();
            warn!(%table, "gap: a table was dropped before its schema was read; any changes to it are passed over");
        }
    }

    /// Writes the decoded batches, and reports their warnings if a trigger takes any of them.
    fn take_decoded(&mut self) {
        let warnings = &self.metrics.source.warnings;
        let mut is_wanted = false;
        for batch in self.scratch.iter() {
            self.writer.take(&batch, &self.metrics.source);
            is_wanted |= !self.decoder.warnings.is_empty() && self.writer.wants(&batch);
            if self.catalog.has_partial_counters(batch.device()) && self.writer.wants(&batch) {
                warnings.report(Warning::PartialCounter, batch.points() as u64, || batch.device().into());
            }
        }
        let pending = std::mem::take(&mut self.decoder.warnings);
        if is_wanted {
            pending.report(None, warnings);
        }
    }

    /// Decodes an entry into `scratch`, and refreshes the schema if need be.
    ///
    /// The outer error says that the schema cannot be fetched, and the inner one that the entry cannot be
    /// decoded.
    fn decode(&mut self, entry: &[u8]) -> anyhow::Result<Result<(), MutationError>> {
        self.scratch.clear();
        let table = first_table(entry).ok().and_then(|id| self.catalog.schema.get(&id));
        match table.map(|table| table.role) {
            Some(Role::Cue) => self.schema_may_be_stale = true,
            Some(Role::System) => {}
            _ => {
                if self.schema_may_be_stale {
                    self.refresh_schema(Freshness::Checked)?;
                }
                let outcome = self.decoder.decode(entry, &self.catalog.schema, &mut self.scratch);
                if outcome.is_err() && self.freshness < Freshness::Fetched {
                    self.refresh_schema(Freshness::Fetched)?;
                    return self.decode(entry);
                }
                return Ok(outcome);
            }
        }
        Ok(Ok(()))
    }

    /// Refreshes the schema, unless it is as fresh as `wanted` already.
    fn refresh_schema(&mut self, wanted: Freshness) -> anyhow::Result<()> {
        if self.freshness < wanted {
            self.catalog.refresh(wanted == Freshness::Fetched).map_err(anyhow::Error::msg)?;
        }
        self.freshness = self.freshness.max(wanted);
        self.schema_may_be_stale = false;
        Ok(())
    }

    /// Counts and logs a gap from a damaged part of a segment.
    fn damaged(&self, file: &Path, at: SegmentPosition, cause: &str) {
        self.metrics.damaged.inc();
        if self.gaps.allows() {
            error!(file = %file.display(), section = at.marker, cause, "gap: part of a segment cannot be read, and is passed over; `afterwrite backfill` sends what the tables hold now");
        }
    }
}
