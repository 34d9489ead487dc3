//! The thread that heals a source's gaps, and looks for loaded files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::Context;
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::data_files::{self, DataFiles, Listing, OpenFile, SealedFile};
use super::file_positions::FilePositions;
use super::ledger::{GapRecord, Scope};
use super::repair::Repair;
use super::{Cause, DeviceSpans, HealOptions, Ledger};
use crate::journal::Checkpoints;
use crate::metrics::Warning;
use crate::model::Precision;
use crate::net::iotdb::{Model, sql_name, sql_path};
use crate::source::gaps::GapState;
use crate::source::iotdb_wal::history::{Access, Client, Cursor, check_login};
use crate::source::iotdb_wal::is_internal;
use crate::source::iotdb_wal::metrics::WalMetrics;
use crate::source::log::BlockingWriter;
use crate::source::{HistoryError, QueryLock, SourceWriter};
use crate::throttle::Throttle;

/// The key of the checkpoint that holds the [`FilePositions`].
const FILE_POSITIONS_KEY: &str = "/file-positions-1";
/// How often the data folders are searched for loaded files.
const SCAN_INTERVAL: Duration = Duration::from_secs(5);
/// The waits between attempts double from the first of these to the second.
const RETRY_DELAYS: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(5));
/// The wait after an error that an operator must mend.
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(30);
/// How long a file may stay open before IoTDB is asked to seal it.
const FLUSH_AFTER: Duration = Duration::from_secs(2);
/// The wait of a healer that has nothing to do until it is woken.
const IDLE_WAIT: Duration = Duration::from_secs(3600);
const NEEDS_A_LOGIN: &str =
    "with `username` and `password` on the source, these points would be read from IoTDB and forwarded";

/// The open TsFiles that may have a gap's points, which must be sealed before it can be healed.
struct AwaitedFiles {
    paths: BTreeSet<PathBuf>,
    /// When to ask IoTDB to seal the files. `None` once IoTDB has been asked.
    flush_at: Option<Instant>,
}

/// Files that a heal has forwarded ahead of log entries that may be older than their loads.
///
/// A delete among those entries erases loaded points at the receiver. So the loads count as forwarded only once
/// the tailer has caught up without one, and are otherwise forwarded again.
struct EarlyLoads {
    files: Vec<Arc<SealedFile>>,
    /// The tailer's count of deletes before the heal.
    deletes_read: u64,
    healed_at: Instant,
}

/// Heals the gaps in a [`Ledger`], one batch of them after another.
pub struct Healer {
    ledger: Ledger,
    options: HealOptions,
    precision: Precision,
    files: DataFiles,
    /// `None` until the data folders have been listed for the first time.
    positions: Option<FilePositions>,
    /// The last search for loaded files: when it ended, and the files that it found.
    last_scan: Option<(Instant, Vec<Arc<SealedFile>>)>,
    next_scan: Instant,
    /// The positions past the loads that are older than all unread log entries.
    settled_loads: FilePositions,
    early_loads: Vec<EarlyLoads>,
    /// See [`Repair::furthest`].
    furthest: Option<Cursor>,
    /// The files that each gap waits for, by the gap's id.
    awaited: BTreeMap<u64, AwaitedFiles>,
    writer: BlockingWriter,
    query_lock: QueryLock,
    metrics: WalMetrics,
    failures: Throttle,
    /// Whether the source's last error was set by the healer.
    has_reported: bool,
    /// Whether IoTDB has said if the login works.
    is_login_checked: bool,
    stop: CancellationToken,
}

impl Healer {
    /// Reads the saved file positions. `writer` must be for this thread alone.
    pub fn new(
        ledger: &Ledger,
        (options, precision): (HealOptions, Precision),
        (writer, saved): (SourceWriter, &Checkpoints),
        query_lock: QueryLock,
        metrics: WalMetrics,
        stop: CancellationToken,
    ) -> anyhow::Result<Self> {
        let positions = writer.own_checkpoints(saved).find(|(key, _)| *key == FILE_POSITIONS_KEY);
        let positions = positions.map(|(_, json)| serde_json::from_slice(json)).transpose();
        Ok(Self {
            ledger: ledger.clone(),
            files: DataFiles::new(&options.data_dirs),
            options,
            precision,
            positions: positions.context("cannot read which data files have been forwarded")?,
            last_scan: None,
            next_scan: Instant::now(),
            settled_loads: FilePositions::default(),
            early_loads: Vec::new(),
            furthest: None,
            awaited: BTreeMap::new(),
            writer: BlockingWriter::new(writer, || {}),
            query_lock,
            metrics,
            failures: Throttle::default(),
            has_reported: false,
            is_login_checked: false,
            stop,
        })
    }

    /// Sets the file positions for a start. Positions that are set only now say nothing about a gap from the time
    /// before, unless this is the source's first run.
    pub fn start(&mut self, is_first_run: bool) {
        let had_positions = self.positions.is_some();
        self.set_first_positions();
        self.ledger.state().has_file_positions = had_positions || (is_first_run && self.positions.is_some());
    }

    /// Takes the files that are there now as forwarded, if there is a login and that has not been done.
    fn set_first_positions(&mut self) {
        if self.options.access.is_some() && self.positions.is_none() {
            match self.files.list_quickly() {
                Ok(listing) => self.save_positions(FilePositions::after(&listing.sealed)),
                Err(error) => self.report("cannot look for loaded files", &error),
            }
        }
    }

    /// Works until the source is stopped, or until one pass after the tailer has ended.
    pub fn run(mut self) {
        let mut delay = RETRY_DELAYS.0;
        while !self.stop.is_cancelled() {
            let is_last_pass = self.ledger.state().has_tailer_ended;
            let wait = match self.options.access.clone() {
                None => {
                    self.describe_open_gaps();
                    IDLE_WAIT
                }
                Some(access) => {
                    if is_last_pass || Instant::now() >= self.next_scan {
                        self.scan(is_last_pass);
                    }
                    self.heal_or_wait(access, &mut delay)
                }
            };
            if is_last_pass {
                return;
            }
            self.ledger.wake_healer.wait(wait);
        }
    }

    /// Tells the operator of a login that does not work, before a gap needs it. A refused login is not tried again,
    /// since IoTDB may lock its user.
    fn check_login(&mut self, access: Access) {
        match check_login(&mut Client::new(access, self.stop.clone())) {
            Err(error) if error.may_pass || self.stop.is_cancelled() => return,
            Err(error) => self.metrics.source.warnings.report(Warning::LoginRefused, 1, || error.message),
            Ok(()) => {}
        }
        self.is_login_checked = true;
    }

    /// Makes one attempt at the open gaps, and returns how long to wait before the next.
    fn heal_or_wait(&mut self, access: Access, delay: &mut Duration) -> Duration {
        let gaps = self.ledger.open();
        if gaps.is_empty() && !self.is_login_checked {
            self.check_login(access.clone());
        }
        let outcome = if gaps.is_empty() { Ok(()) } else { self.heal(&gaps, access) };
        self.ledger.state().is_stalled = outcome.is_err();
        let Err(error) = outcome else {
            *delay = RETRY_DELAYS.0;
            return self.next_scan.saturating_duration_since(Instant::now());
        };
        if self.stop.is_cancelled() {
            return Duration::ZERO;
        }
        for record in self.ledger.open() {
            self.ledger.update(record.gap.id, |record| {
                record.gap.state = GapState::Open;
                record.gap.problem = Some(error.message.clone());
            });
        }
        if !error.may_pass {
            self.report("cannot heal a gap; live points go on", &error);
            self.ledger.state().holding.clear();
            self.ledger.wake_tailer.notify();
            return RETRY_AFTER_REFUSAL;
        }
        // The first failures are usual: IoTDB is starting, or is about to seal a file.
        if *delay == RETRY_DELAYS.1 {
            self.report("cannot heal a gap yet", &error);
        }
        let wait = *delay;
        *delay = RETRY_DELAYS.1.min(2 * wait);
        wait
    }

    /// Heals those of the gaps whose files are sealed. Fails if any is left open.
    fn heal(&mut self, gaps: &[GapRecord], access: Access) -> Result<(), HistoryError> {
        self.ledger.state().is_stalled = true;
        let mut client = Client::new(access, self.stop.clone());
        // IoTDB answers only once it has recovered its files, so this comes before the listing.
        client.connect(Model::Tree).inspect_err(|_| self.describe_open_gaps())?;
        let listing =
            self.files.list_steadily(|region| gaps.iter().any(|gap| gap.scope.has_region(region)))?;
        self.awaited.retain(|id, _| gaps.iter().any(|record| record.gap.id == *id));
        let mut ready = Vec::new();
        let mut chosen = Vec::new();
        let mut has_deletes = false;
        for record in gaps {
            let files = self.choose(&record.scope, &listing);
            let spans = self.describe(record, &files)?;
            if self.are_files_sealed(record, &listing, &mut client) {
                ready.push((record.clone(), spans));
                has_deletes = has_deletes || files.iter().any(|file| file.has_deletes());
                // A heal that resumes passes over devices, so a load that has come since would be missed.
                if record.next_device.is_none() {
                    chosen.extend(files);
                }
            }
        }
        if !ready.is_empty() {
            let deletes_read = self.ledger.state().deletes_read;
            let repair = Repair {
                client: &mut client,
                writer: &mut self.writer,
                ledger: &self.ledger,
                query_lock: &self.query_lock,
                metrics: &self.metrics,
                furthest: &mut self.furthest,
                stop: &self.stop,
            };
            repair.run(&ready, has_deletes)?;
            if let Some(mut positions) = self.positions.clone() {
                let (early, settled): (Vec<_>, Vec<_>) =
                    chosen.into_iter().partition(|file| self.settled_loads.has_new_load(file));
                self.early_loads.push(EarlyLoads { files: early, deletes_read, healed_at: Instant::now() });
                positions.pass_loads(&settled);
                self.save_positions(positions);
            }
            for (record, _) in &ready {
                self.close(record);
            }
        }
        if ready.len() < gaps.len() {
            return Err(HistoryError::passing(
                "IoTDB has yet to seal a data file; run FLUSH in IoTDB, or grant the source's login SYSTEM so that afterwrite can",
            ));
        }
        self.clear_report();
        Ok(())
    }

    /// Marks a gap as healed, and warns if it may have had deletes, which no query shows.
    fn close(&self, record: &GapRecord) {
        self.metrics.gaps_healed.inc();
        if matches!(record.scope.cause, Cause::Vanished | Cause::Damaged) && self.writer.wants_deletes() {
            self.metrics.source.warnings.report(Warning::GapDeletes, 1, || record.gap.place.clone());
        }
        self.ledger.update(record.gap.id, |record| {
            record.gap.state = GapState::Healed;
            record.gap.problem = None;
            record.next_device = None;
            let gap = &record.gap;
            info!(
                gap = gap.id,
                reason = gap.reason,
                devices = gap.device_count,
                points = gap.points,
                "a gap is healed"
            );
        });
    }

    /// Returns the files that may have points of a gap.
    fn choose(&self, scope: &Scope, listing: &Listing) -> Vec<Arc<SealedFile>> {
        let no_positions = FilePositions::default();
        let positions = self.positions.as_ref().filter(|_| scope.has_file_positions).unwrap_or(&no_positions);
        let own_id = self.options.data_node_id();
        let is_chosen = |file: &SealedFile| {
            let region = file.partition.region;
            let first_index = scope.indexes.get(&region).copied().unwrap_or(i64::MIN);
            // A failed request's index is used again, so a file with the last index that was read counts too.
            let is_own_and_later =
                |(node, index): &(i32, i64)| own_id.is_none_or(|own| own == *node) && *index >= first_index;
            let has_later_writes =
                file.progress.iot.iter().any(is_own_and_later) || positions.has_later_writes(file);
            scope.has_region(region)
                && (positions.has_new_load(file) || (scope.cause != Cause::Loaded && has_later_writes))
        };
        listing.sealed.iter().filter(|file| is_chosen(file)).cloned().collect()
    }

    /// Returns the spans in these files that a trigger needs, and notes their times and devices in the gap's record.
    fn describe(
        &mut self,
        record: &GapRecord,
        files: &[Arc<SealedFile>],
    ) -> Result<DeviceSpans, HistoryError> {
        let mut spans = data_files::spans_of(files.iter().map(|file| &**file))?;
        spans.retain(|id, _| {
            let path = id.path();
            !is_internal(&path) && self.writer.may_want(&path)
        });
        let times = spans.values().flatten();
        let first = times.clone().map(|(from, _)| self.precision.nanos(*from)).min();
        let last = times.map(|(_, to)| self.precision.nanos(*to)).max();
        self.ledger.update(record.gap.id, |record| {
            let gap = &mut record.gap;
            let was_unknown = gap.device_count == 0;
            gap.set_extent(first.zip(last), spans.len(), spans.keys().map(|id| id.path()));
            if was_unknown && let Some((from, to)) = gap.from.zip(gap.to) {
                let device_count = gap.device_count;
                let devices = gap.devices.join(", ");
                warn!(gap = gap.id, %from, %to, device_count, devices, "the gap may lack points of these times and devices");
            }
        });
        Ok(spans)
    }

    /// Notes the times and devices of the gaps that have none yet, as far as the data files can be read.
    fn describe_open_gaps(&mut self) {
        for record in self.ledger.open().iter().filter(|record| record.gap.device_count == 0) {
            if let Ok(listing) = self.files.list_steadily(|region| record.scope.has_region(region)) {
                // The gap's problem is the missing login or connection, whatever the files show.
                let _ = self.describe(record, &self.choose(&record.scope, &listing));
            }
            if self.options.access.is_none() && record.gap.problem.is_none() {
                warn!(
                    gap = record.gap.id,
                    "the gap stays open, and SHOW GAPS lists its times and devices; {NEEDS_A_LOGIN}"
                );
                self.ledger.update(record.gap.id, |record| record.gap.problem = Some(NEEDS_A_LOGIN.into()));
            }
        }
    }

    /// Whether the files that were open at the first look at a gap, and may have its points, are sealed.
    /// If they take long, asks IoTDB once to seal them.
    fn are_files_sealed(&mut self, record: &GapRecord, listing: &Listing, client: &mut Client) -> bool {
        let started = self.options.starts_file().and_then(|file| fs::metadata(file).ok()?.modified().ok());
        let started =
            started.and_then(|time| time.duration_since(UNIX_EPOCH).ok()).map(|time| time.as_millis());
        let may_have_points = |file: &&OpenFile| {
            record.scope.has_region(file.partition.region)
                && match record.scope.cause {
                    Cause::Vanished => file.has_points(),
                    Cause::Damaged => true,
                    Cause::Restarted => file.created() <= started,
                    Cause::Loaded => false,
                }
        };
        let awaited = self.awaited.entry(record.gap.id).or_insert_with(|| AwaitedFiles {
            paths: listing.open.iter().filter(may_have_points).map(|file| file.path.clone()).collect(),
            flush_at: Some(Instant::now() + FLUSH_AFTER),
        });
        let open = listing.open.iter().filter(|file| awaited.paths.contains(&file.path));
        let databases = BTreeSet::from_iter(open.map(|file| &file.partition.database));
        if !databases.is_empty() && awaited.flush_at.take_if(|time| Instant::now() >= *time).is_some() {
            for database in &databases {
                let is_tree = database.starts_with("root.");
                let (model, name) = if is_tree {
                    (Model::Tree, sql_path(database))
                } else {
                    (Model::Table, sql_name(database))
                };
                // Most logins may not flush. The heal then follows once IoTDB has done so by itself.
                let _ = client
                    .run(model, async |session| session.execute(&format!("FLUSH {name} ON LOCAL")).await);
            }
        }
        databases.is_empty()
    }

    /// Looks for loaded files, and moves the file positions past what the WAL has shown.
    ///
    /// Both steps use the files of the previous search, and wait until the tailer has caught up since then.
    /// So no older write can follow a loaded point, and a write that was flushed before it was logged has had
    /// time to show.
    fn scan(&mut self, is_last_pass: bool) {
        self.next_scan = Instant::now() + SCAN_INTERVAL;
        self.set_first_positions();
        let Some(mut positions) = self.positions.clone() else { return };
        let state = self.ledger.state();
        let caught_up_to = state.caught_up_to;
        let deletes_read = state.deletes_read;
        let causes = Vec::from_iter(state.open().map(|record| record.scope.cause));
        drop(state);
        let files = match self.files.list_quickly() {
            Ok(listing) => listing.sealed,
            Err(error) => {
                self.report("cannot look for loaded files", &error);
                return;
            }
        };
        if causes.is_empty() {
            self.clear_report();
        }
        let healed_at = self.early_loads.last().map(|loads| loads.healed_at);
        let earlier = match self.last_scan.take() {
            Some((time, earlier)) if caught_up_to >= Some(time).max(healed_at) => {
                // Any gap that is found from now on begins after the positions were first set.
                self.ledger.state().has_file_positions = true;
                earlier
            }
            Some(pending) if !is_last_pass => {
                self.last_scan = Some(pending);
                return;
            }
            _ => Vec::new(),
        };
        for loads in self.early_loads.drain(..).filter(|loads| loads.deletes_read == deletes_read) {
            positions.pass_loads(&loads.files);
        }
        if causes.iter().all(|cause| *cause == Cause::Loaded) {
            positions.pass_writes(&earlier);
            if !self.options.can_tell_loads {
                positions.pass_loads(&earlier);
            }
        }
        // After the last pass no entry is read.
        let settled = if is_last_pass { &files } else { &earlier };
        self.settled_loads = positions.clone();
        self.settled_loads.pass_loads(settled);
        let loaded = settled.iter().filter(|file| positions.has_new_load(file)).count();
        let is_covered = causes.iter().any(|cause| matches!(cause, Cause::Loaded | Cause::Restarted));
        if loaded > 0 && self.options.can_tell_loads && !is_covered {
            let scope = Scope {
                cause: Cause::Loaded,
                region: None,
                indexes: BTreeMap::new(),
                has_file_positions: true,
            };
            self.ledger.add(scope, format!("TsFiles that were loaded: {loaded}"), false);
        }
        positions.fold_loads(&files);
        self.save_positions(positions);
        self.last_scan = Some((Instant::now(), files));
    }

    fn save_positions(&mut self, positions: FilePositions) {
        if self.positions.as_ref() != Some(&positions) {
            self.ledger.checkpoints.save(FILE_POSITIONS_KEY, &positions);
            self.positions = Some(positions);
        }
    }

    /// Clears the source's last error, if the healer has set it.
    fn clear_report(&mut self) {
        if std::mem::take(&mut self.has_reported) {
            self.metrics.source.last_error.clear();
        }
    }

    fn report(&mut self, what: &str, error: &HistoryError) {
        self.has_reported = true;
        self.metrics.source.last_error.set(&format!("{what}: {error}"));
        if self.failures.allows() {
            error!(cause = error.message, "{what}");
        }
    }
}
