//! Follows all WAL nodes under some roots, and hands their points to a [`WalConsumer`].

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::deletes::{self, Deletes};
use super::entry::WalEntry;
use super::file_watcher::WatchedFiles;
use super::heal::{Cause, GapTracker};
use super::liveness::Liveness;
use super::metrics::WalMetrics;
use super::node::WalNode;
use super::position::WalPosition;
use super::replicas::Replicas;
use super::{TailOptions, Until};
use crate::metrics::{Health, Warning};
use crate::model::{Batch, Batches};
use crate::notifier::Notifier;
use crate::source::QueryLock;
use crate::source::log::Closed;

/// How often the lag is measured.
const LAG_INTERVAL: Duration = Duration::from_millis(250);
/// The least duration of a round that has read something. Under steady writes, one round and one sync take
/// what came in this time. A lone write does not wait.
const MIN_ROUND: Duration = Duration::from_millis(3);
/// How long the tailer keeps queries waiting while it has more to read, unless it has waited longer for them.
const MAX_TURN: Duration = Duration::from_secs(1);
/// The longest that the tailer sleeps, and so how soon it notices a stop that comes without a notification.
const IDLE_WAIT: Duration = Duration::from_secs(1);

/// The destination of a tailer's points.
pub trait WalConsumer {
    fn take(&mut self, batch: &Batch<'_>);

    /// Whether a trigger takes any of the batch.
    fn wants(&mut self, _batch: &Batch<'_>) -> bool {
        false
    }

    /// Whether enough was taken for a commit.
    fn is_full(&self) -> bool;

    /// How long the tailer may let steady writes gather for one commit.
    fn gather_time(&self) -> Duration {
        Duration::ZERO
    }

    /// Notes where a node would resume, once what was taken so far is committed.
    fn set_checkpoint(&mut self, _node: &str, _position: &WalPosition) {}

    /// Advances the watermark: all that was written before this time is committed. `None` says that the WAL
    /// or its database is down.
    fn caught_up_to(&mut self, _time: Option<SystemTime>) {}

    /// Passes on what was taken. A commit may wait, which slows the tailer.
    fn commit(&mut self) -> Result<(), Closed>;
}

/// Reads all WAL nodes in rounds, in which each node gets one turn.
pub struct WalTailer {
    nodes: BTreeMap<String, WalNode>,
    watched: WatchedFiles,
    /// Whether the first scan could read all folders.
    saw_everything: bool,
    database_has_stopped: bool,
    is_first_run: bool,
    options: TailOptions,
    until: Until,
    metrics: WalMetrics,
    /// Records gaps and holds back the entries after them. `None` for a tailer that only prints.
    gaps: Option<GapTracker>,
    query_lock: QueryLock,
}

/// The result of one round over all nodes.
struct RoundOutcome {
    /// Whether a node has more to read right now.
    has_more: bool,
    /// Whether a node's position has changed.
    has_moved: bool,
}

impl WalTailer {
    /// Creates a tailer for the watched files. `saved` has the positions of an earlier run, and is `None` on
    /// a first run.
    pub fn open(
        options: TailOptions,
        watched: WatchedFiles,
        until: Until,
        saved: Option<BTreeMap<String, WalPosition>>,
        metrics: WalMetrics,
    ) -> Self {
        let saw_everything = watched.problem().is_none();
        metrics.source.health.set(Health::up_if(saw_everything));
        let is_first_run = saved.is_none();
        let saved = saved.into_iter().flatten();
        let nodes = saved.map(|(key, position)| (key.clone(), WalNode::new(&key, Some(position)))).collect();
        let mut tailer = Self {
            nodes,
            watched,
            saw_everything,
            database_has_stopped: false,
            is_first_run,
            options,
            until,
            metrics,
            gaps: None,
            query_lock: QueryLock::default(),
        };
        tailer.take_reports();
        if is_first_run {
            for node in tailer.nodes.values_mut() {
                node.start_first_run(tailer.options.start_at_end);
            }
        }
        tailer
    }

    /// Has the tailer record its gaps, and take turns with the queries to its database.
    pub(super) fn track_gaps(&mut self, gaps: GapTracker, query_lock: QueryLock) {
        self.gaps = Some(gaps);
        self.query_lock = query_lock;
    }

    /// Returns the problem that keeps the tailer from seeing all files, if there is one.
    pub fn problem(&self) -> Option<String> {
        self.watched.problem()
    }

    /// Returns the number of nodes in which WAL files were seen.
    pub fn node_count(&self) -> usize {
        self.nodes.values().filter(|node| node.has_files()).count()
    }

    /// Returns the name and the position of each node that has files.
    pub fn positions(&self) -> impl Iterator<Item = (&str, &WalPosition)> {
        self.nodes
            .iter()
            .filter(|(_, node)| node.has_files())
            .map(|(key, node)| (key.as_str(), &node.position))
    }

    /// Returns the notifier that wakes the tailer. Notify it after cancelling, so that [`Self::run`] notices
    /// at once.
    pub fn notifier(&self) -> Notifier {
        self.watched.data_ready.clone()
    }

    /// Reads until `stop` is cancelled or, with [`Until::CaughtUp`], until nothing is left to read.
    pub fn run(mut self, consumer: &mut dyn WalConsumer, stop: &CancellationToken) -> Result<(), Closed> {
        let until = self.until;
        let metrics = self.metrics.clone();
        let mut handler = EntryHandler {
            consumer,
            metrics: &metrics,
            replicas: Replicas::new(self.options.replication.clone()),
            deletes: None,
            may_be_clustered: self.options.replication.may_be_clustered
                || self.options.replication.stated == Some(true),
            is_resuming: !self.is_first_run,
            skipped_deletes: BTreeMap::new(),
            gaps: self.gaps.take(),
            until,
            stop,
            commit_result: Ok(()),
        };
        let mut first_round = true;
        let mut lag_measured = Instant::now();
        let mut liveness = Liveness::new(&self.options.dirs);
        let query_lock = self.query_lock.clone();
        let mut turn = None;
        loop {
            // Only a stop leaves the tailer without the turn, and the round then reads nothing.
            let (_, turn_ends) = turn.get_or_insert_with(|| {
                let asked = Instant::now();
                (query_lock.take_turn(stop), Instant::now() + MAX_TURN.max(asked.elapsed()))
            });
            let is_turn_over = Instant::now() > *turn_ends;
            let began = SystemTime::now();
            let round_start = Instant::now();
            let RoundOutcome { has_more, has_moved } = self.read_round(&mut handler, first_round)?;
            let is_held = handler.gaps.as_ref().is_some_and(GapTracker::holds_any);
            let is_up = self.report_health(liveness.has_stopped());
            if !is_up {
                handler.consumer.caught_up_to(None);
            } else if !has_more && !is_held && !stop.is_cancelled() {
                handler.consumer.caught_up_to(Some(began));
                if let Some(gaps) = &mut handler.gaps {
                    gaps.caught_up_to(round_start);
                }
            }
            if first_round || lag_measured.elapsed() > LAG_INTERVAL {
                self.metrics.lag.set(self.nodes.values().map(WalNode::unread_bytes).sum::<u64>() as i64);
                lag_measured = Instant::now();
                self.watched.sizes.set_read(self.nodes.values().map(WalNode::read_bytes).sum());
            }
            first_round = false;
            if stop.is_cancelled() {
                drop(turn);
                // The last reads get a token of their own, so that the stop does not cut them short.
                let mut handler = EntryHandler { stop: &CancellationToken::new(), ..handler };
                if self.options.read_interval.is_some() {
                    let _turn = query_lock.take_turn(handler.stop);
                    self.read_round(&mut handler, false)?;
                }
                return self.read_deleted_files(handler);
            }
            if is_turn_over || !has_more {
                turn = None;
            }
            if has_more {
                continue;
            }
            if until == Until::CaughtUp && !is_held {
                return Ok(());
            }
            if has_moved
                && let Some(interval) = self.options.read_interval.filter(|_| until != Until::CaughtUp)
            {
                let is_heal_waiting = || handler.gaps.as_ref().is_some_and(GapTracker::is_heal_waiting);
                while round_start.elapsed() < interval && !stop.is_cancelled() && !is_heal_waiting() {
                    self.watched.data_ready.wait(interval.saturating_sub(round_start.elapsed()));
                }
                continue;
            }
            if has_moved {
                let round = MIN_ROUND.max(handler.consumer.gather_time());
                std::thread::sleep(round.saturating_sub(round_start.elapsed()));
            }
            self.watched.data_ready.wait(IDLE_WAIT);
        }
    }

    /// Gives each node one turn to read, and commits what they have read.
    fn read_round(
        &mut self,
        handler: &mut EntryHandler<'_>,
        is_first_round: bool,
    ) -> Result<RoundOutcome, Closed> {
        self.take_reports();
        if let Some(gaps) = &mut handler.gaps {
            gaps.begin_round(&self.nodes);
        }
        if self.nodes.len() > 1 {
            handler.deletes.get_or_insert_default();
        }
        let mut has_more = false;
        let mut has_moved = false;
        for (key, node) in &mut self.nodes {
            let before = node.position;
            if is_first_round && self.saw_everything {
                node.check_presence(handler);
            }
            has_more |= node.read(handler);
            if node.position != before {
                handler.consumer.set_checkpoint(key, &node.position);
                has_moved = true;
            }
        }
        handler.commit_result?;
        handler.consumer.commit()?;
        if !has_more && !handler.gaps.as_ref().is_some_and(GapTracker::holds_any) {
            handler.is_resuming = false;
            if let Some(deletes) = &mut handler.deletes {
                deletes.forget_old();
            }
        }
        Ok(RoundOutcome { has_more, has_moved })
    }

    /// Sets the source's health, and logs when the DataNode stops or comes back. Returns whether the source
    /// is up.
    fn report_health(&mut self, database_has_stopped: bool) -> bool {
        if database_has_stopped && !self.database_has_stopped {
            let problem = "the DataNode has stopped, as it no longer holds the lock in its WAL folder";
            warn!("{problem}; timers wait until it is back");
            self.metrics.source.last_error.set(problem);
        } else if !database_has_stopped && self.database_has_stopped {
            info!("the DataNode runs again");
        }
        self.database_has_stopped = database_has_stopped;
        let is_up = !database_has_stopped && self.problem().is_none();
        self.metrics.source.health.set(Health::up_if(is_up));
        is_up
    }

    /// Reads the files that IoTDB has deleted, before the tailer stops. They vanish with our handles, so no
    /// later run could read them.
    fn read_deleted_files(&mut self, mut handler: EntryHandler<'_>) -> Result<(), Closed> {
        self.take_reports();
        for (key, node) in self.nodes.iter_mut().filter(|(_, node)| node.holds_deleted_files()) {
            let _turn = self.query_lock.take_turn(handler.stop);
            while node.read(&mut handler) && node.holds_deleted_files() {}
            handler.commit_result?;
            handler.consumer.set_checkpoint(key, &node.position);
        }
        handler.consumer.commit()
    }

    /// Applies the file watcher's reports to the nodes, and adds nodes that are new.
    fn take_reports(&mut self) {
        for (key, events) in self.watched.reports.try_iter() {
            let node = self.nodes.entry(key).or_insert_with_key(|key| WalNode::new(key, None));
            for event in events {
                node.apply_event(event);
            }
        }
    }
}

/// Handles the entries that the nodes read: filters them, passes their points to the consumer, and reports
/// gaps.
pub(super) struct EntryHandler<'a> {
    consumer: &'a mut dyn WalConsumer,
    metrics: &'a WalMetrics,
    replicas: Replicas,
    /// Keeps a delete that several regions log from undoing later writes. `None` while there is only one node.
    deletes: Option<Deletes>,
    may_be_clustered: bool,
    /// Whether the tailer has yet to catch up after a restart. Another region's copy of a delete may have
    /// been forwarded before that restart.
    is_resuming: bool,
    /// By node: the path of a delete that was left out as a replica's copy since the node's last own request.
    skipped_deletes: BTreeMap<String, String>,
    gaps: Option<GapTracker>,
    until: Until,
    stop: &'a CancellationToken,
    /// Holds the error once a commit has failed.
    commit_result: Result<(), Closed>,
}

impl EntryHandler<'_> {
    /// Whether reading should end, because of a stop or a failed commit.
    pub fn is_stopping(&self) -> bool {
        self.commit_result.is_err() || self.stop.is_cancelled()
    }

    /// Whether a node's next entries must wait for a heal.
    pub fn holds(&self, node: &str) -> bool {
        self.gaps.as_ref().is_some_and(|gaps| gaps.holds(node))
    }

    /// Whether files are to be taken as they are, with no wait for more.
    pub fn is_at_rest(&self) -> bool {
        self.until == Until::CaughtUp
    }

    /// Passes on the batches of one entry, less replicas' copies and internal series. Breaks if reading
    /// should end.
    ///
    /// `before` is the node's position before this entry.
    pub fn entry(
        &mut self,
        node: &str,
        before: &WalPosition,
        entry: &WalEntry,
        batches: &Batches,
    ) -> ControlFlow<()> {
        let is_copy =
            entry.search_index.is_none() && !batches.is_empty() && self.replicas.is_copy(node, before);
        if entry.search_index.is_some()
            && let Some(path) = self.skipped_deletes.remove(node)
            && before.skips_an_index_before(entry)
        {
            self.metrics.source.warnings.report(Warning::PipedDelete, 1, || path);
        }
        let mut flow = ControlFlow::Continue(());
        for batch in batches.iter() {
            if batch.details.is_some() && self.consumer.wants(&batch) {
                self.check_deletes(node, &batch, is_copy);
            }
            let left_out = if is_copy {
                Some(&self.metrics.replica)
            } else if is_internal(batch.device()) {
                Some(&self.metrics.internal)
            } else if self.gaps.as_mut().is_some_and(|gaps| gaps.is_superseded(node, before, &batch)) {
                Some(&self.metrics.superseded)
            } else {
                None
            };
            if let Some(reason) = left_out {
                self.metrics.source.points_in.inc_by(batch.points() as u64);
                reason.inc_by(batch.points() as u64);
                continue;
            }
            if self.consumer.is_full() {
                self.consumer.set_checkpoint(node, before);
                if self.commit_result.is_ok() {
                    self.commit_result = self.consumer.commit();
                }
                if self.is_stopping() {
                    flow = ControlFlow::Break(());
                }
            }
            match &mut self.deletes {
                Some(deletes) if batch.details.is_some() => {
                    let mut narrowed = Batches::default();
                    deletes.narrow(node, &batch, &mut narrowed, &self.metrics.source.warnings);
                    for batch in narrowed.iter() {
                        self.consumer.take(&batch);
                    }
                }
                Some(deletes) => {
                    deletes.note_points(node, &batch, &self.metrics.source.warnings);
                    self.consumer.take(&batch);
                }
                None => self.consumer.take(&batch),
            }
        }
        flow
    }

    /// Remembers deletes that are left out, and reports those whose copies in other regions cannot be
    /// narrowed.
    fn check_deletes(&mut self, node: &str, batch: &Batch<'_>, is_copy: bool) {
        if is_copy {
            self.skipped_deletes.insert(node.into(), batch.device().into());
        } else if (self.may_be_clustered || (self.is_resuming && self.deletes.is_some()))
            && let Some(path) = deletes::first_wide(batch)
        {
            self.metrics.source.warnings.report(Warning::DeleteOrder, 1, || path);
        }
    }

    /// Counts, logs and records a gap from files that vanished unread. `index` is the last search index before it.
    pub fn vanished(&mut self, node: &str, from_version: u64, index: Option<i64>, cause: &str) {
        self.metrics.vanished.inc();
        error!(
            node,
            from_version,
            cause,
            "gap: WAL files vanished unread; the log cannot show their points; for a running source, `afterwrite sql 'SHOW GAPS'` lists the gap's times and devices"
        );
        if let Some(gaps) = &mut self.gaps {
            gaps.found(Cause::Vanished, node, index, format!("{node}, from file {from_version} on: {cause}"));
        }
    }

    /// Counts, logs and records a gap from a damaged file. `index` is the last search index before it.
    pub fn damaged(&mut self, node: &str, file: &Path, offset: u64, index: Option<i64>, cause: &str) {
        self.metrics.damaged.inc();
        error!(file = %file.display(), offset, cause, "gap: a WAL file is damaged; reading goes on at the next safe place; for a running source, `afterwrite sql 'SHOW GAPS'` lists the gap's times and devices");
        if let Some(gaps) = &mut self.gaps {
            gaps.found(Cause::Damaged, node, index, format!("{} at {offset}: {cause}", file.display()));
        }
    }
}

/// Whether a device is in one of the databases where IoTDB keeps metrics, audit logs and password history.
pub(super) fn is_internal(device: &str) -> bool {
    let below_root = device.strip_prefix("root.__").and_then(|rest| rest.split('.').next());
    matches!(below_root, Some("system" | "audit"))
}
