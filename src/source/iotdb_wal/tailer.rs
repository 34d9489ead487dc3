//! Follows all WAL nodes under some roots, and hands their points to an outlet.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};

use notify::RecommendedWatcher;
use notify::event::{EventKind, ModifyKind};
use tokio_util::sync::CancellationToken;
use tracing::{Span, error};

use super::Plan;
use super::entry::Entry;
use super::holder::{Holder, Report};
use super::liveness::Database;
use super::node::Node;
use super::position::Position;
use crate::bell::Bell;
use crate::metrics::LogMetrics;
use crate::model::{Batch, Batches};
use crate::source::log::{self, Closed};

const LAG_INTERVAL: Duration = Duration::from_millis(250);
/// Under steady writes, one round and one sync take what came in this time. A lone write does not wait.
const MIN_ROUND: Duration = Duration::from_millis(3);
/// The longest that the tailer sleeps, and so how soon it notices a stop that rings no bell.
const IDLE_WAIT: Duration = Duration::from_secs(1);

/// Where a tailer's points go.
pub trait Outlet {
    fn take(&mut self, batch: &Batch<'_>);

    /// Whether enough was taken for a commit.
    fn is_full(&self) -> bool;

    /// Notes where a node would resume, once what was taken so far is committed.
    fn mark(&mut self, _node: &str, _position: &Position) {}

    /// All that was written before this time is committed. `None` says that the WAL or its database is down.
    fn caught_up_to(&mut self, _time: Option<SystemTime>) {}

    /// Passes on what was taken. It may wait, which slows the tailer.
    fn commit(&mut self) -> Result<(), Closed>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Until {
    Stopped,
    /// Reads the files that are there.
    CaughtUp,
}

pub struct Tailer {
    nodes: BTreeMap<String, Node>,
    holder: Option<Holder>,
    reports: mpsc::Receiver<Report>,
    /// Rung for the holder when files come and go.
    files_changed: Bell,
    /// Rung for the tailer when there may be more to read.
    more: Bell,
    plan: Plan,
    until: Until,
    metrics: LogMetrics,
}

impl Tailer {
    /// Takes hold of the files that are there. `saved` has the positions of an earlier run.
    pub fn open(
        plan: Plan,
        until: Until,
        saved: Option<BTreeMap<String, Position>>,
        metrics: LogMetrics,
    ) -> Self {
        let (files_changed, more) = (Bell::default(), Bell::default());
        let watcher =
            (until == Until::Stopped).then(|| watcher(files_changed.clone(), more.clone())).flatten();
        let (sender, reports) = mpsc::channel();
        let mut holder =
            Holder::new(plan.dirs.clone(), plan.max_held, watcher, sender, metrics.source.clone());
        holder.scan();

        let is_first_run = saved.is_none();
        let saved = saved.into_iter().flatten();
        let nodes = saved.map(|(key, position)| (key.clone(), Node::new(&key, Some(position)))).collect();
        let mut tailer =
            Self { nodes, holder: Some(holder), reports, files_changed, more, plan, until, metrics };
        tailer.take_reports();
        if is_first_run {
            tailer.nodes.values_mut().for_each(|node| node.start_first_run(tailer.plan.start_at_end));
        }
        tailer
    }

    /// What kept [`Self::open`] from seeing everything.
    pub fn problem(&self) -> Option<&str> {
        self.holder.as_ref()?.problem()
    }

    /// The nodes in which WAL files were seen.
    pub fn node_count(&self) -> usize {
        self.nodes.values().filter(|node| node.has_files()).count()
    }

    pub fn positions(&self) -> impl Iterator<Item = (&str, &Position)> {
        self.nodes
            .iter()
            .filter(|(_, node)| node.has_files())
            .map(|(key, node)| (key.as_str(), &node.position))
    }

    /// Ring it after cancelling, so that [`Self::run`] notices at once.
    pub fn bell(&self) -> Bell {
        self.more.clone()
    }

    pub fn run(mut self, outlet: &mut dyn Outlet, stop: &CancellationToken) -> Result<(), Closed> {
        let saw_everything = self.problem().is_none();
        let holding = stop.child_token();
        let _ends_with_this_call = holding.clone().drop_guard();
        if let Some(holder) = self.holder.take().filter(|_| self.until == Until::Stopped) {
            self.keep_holding(holder, holding);
        }
        let (replicated, until, metrics) = (self.plan.replicated, self.until, self.metrics.clone());
        let mut forwarder = Forwarder { outlet, metrics: &metrics, replicated, until, stop, state: Ok(()) };
        let mut first_round = true;
        let mut lag_measured = Instant::now();
        let mut database = Database::new(&self.plan.dirs);
        loop {
            let (began, round) = (SystemTime::now(), Instant::now());
            self.take_reports();
            let (mut more, mut has_moved) = (false, false);
            for (key, node) in &mut self.nodes {
                let before = node.position;
                if first_round && saw_everything {
                    node.check_presence(&forwarder);
                }
                more |= node.read(&mut forwarder);
                if node.position != before {
                    forwarder.outlet.mark(key, &node.position);
                    has_moved = true;
                }
            }
            forwarder.state?;
            forwarder.outlet.commit()?;
            if metrics.source.up.get() == 0 || database.has_stopped() {
                forwarder.outlet.caught_up_to(None);
            } else if !more && !stop.is_cancelled() {
                forwarder.outlet.caught_up_to(Some(began));
            }
            if std::mem::take(&mut first_round) || lag_measured.elapsed() > LAG_INTERVAL {
                self.metrics.lag.set(self.nodes.values().map(Node::unread_bytes).sum::<u64>() as i64);
                lag_measured = Instant::now();
            }
            if stop.is_cancelled() {
                return self.read_deleted_files(Forwarder { stop: &CancellationToken::new(), ..forwarder });
            } else if !more && until == Until::CaughtUp {
                return Ok(());
            } else if !more {
                if has_moved {
                    std::thread::sleep(MIN_ROUND.saturating_sub(round.elapsed()));
                }
                self.more.wait(IDLE_WAIT);
            }
        }
    }

    /// They end with our handles, so no later run could read them.
    fn read_deleted_files(&mut self, mut forwarder: Forwarder<'_>) -> Result<(), Closed> {
        self.take_reports();
        for (key, node) in self.nodes.iter_mut().filter(|(_, node)| node.holds_deleted_files()) {
            while node.read(&mut forwarder) && node.holds_deleted_files() {}
            forwarder.state?;
            forwarder.outlet.mark(key, &node.position);
        }
        forwarder.outlet.commit()
    }

    fn take_reports(&mut self) {
        for (key, sightings) in self.reports.try_iter() {
            let node = self.nodes.entry(key).or_insert_with_key(|key| Node::new(key, None));
            sightings.into_iter().for_each(|sighting| node.see(sighting));
        }
    }

    fn keep_holding(&self, mut holder: Holder, stop: CancellationToken) {
        let (files_changed, more, interval) =
            (self.files_changed.clone(), self.more.clone(), self.plan.rescan_interval);
        let span = Span::current();
        std::thread::spawn(move || {
            let _entered = span.enter();
            files_changed.wait(interval);
            // After the stop, the metrics that a scan sets may be its successor's.
            while !stop.is_cancelled() {
                holder.scan();
                more.ring();
                files_changed.wait(interval);
            }
        });
    }
}

fn watcher(files_changed: Bell, more: Bell) -> Option<RecommendedWatcher> {
    let ring = move |event: notify::Result<notify::Event>| match event.map(|event| event.kind) {
        Ok(EventKind::Modify(ModifyKind::Data(_))) => more.ring(),
        _ => files_changed.ring(),
    };
    log::watcher(ring)
}

/// Takes what the nodes find: it passes points on, and reports what could not be read.
pub(super) struct Forwarder<'a> {
    outlet: &'a mut dyn Outlet,
    metrics: &'a LogMetrics,
    replicated: bool,
    until: Until,
    stop: &'a CancellationToken,
    state: Result<(), Closed>,
}

impl Forwarder<'_> {
    pub fn is_stopping(&self) -> bool {
        self.state.is_err() || self.stop.is_cancelled()
    }

    /// Whether files are to be taken as they are, with no wait for more.
    pub fn is_at_rest(&self) -> bool {
        self.until == Until::CaughtUp
    }

    /// `before` is the node's position before this entry.
    pub fn entry(
        &mut self,
        node: &str,
        before: &Position,
        entry: &Entry,
        batches: &Batches,
    ) -> ControlFlow<()> {
        let is_copy = self.replicated && entry.search_index.is_none();
        let mut flow = ControlFlow::Continue(());
        for batch in batches.iter() {
            if is_copy || is_internal(batch.device()) {
                let reason = if is_copy { &self.metrics.replica } else { &self.metrics.internal };
                self.metrics.source.points_in.inc_by(batch.points() as u64);
                reason.inc_by(batch.points() as u64);
                continue;
            }
            if self.outlet.is_full() {
                self.outlet.mark(node, before);
                self.state = self.state.and_then(|()| self.outlet.commit());
                flow = if self.is_stopping() { ControlFlow::Break(()) } else { flow };
            }
            self.outlet.take(&batch);
        }
        flow
    }

    pub fn vanished(&self, node: &str, from_version: u64, cause: &str) {
        self.metrics.vanished.inc();
        error!(
            node,
            from_version, cause, "gap: WAL files vanished unread; their points, if any, were not forwarded"
        );
    }

    pub fn damaged(&self, file: &Path, offset: u64, cause: &str) {
        self.metrics.damaged.inc();
        error!(file = %file.display(), offset, cause, "gap: a WAL file is damaged; reading goes on at the next safe place");
    }
}

/// IoTDB keeps metrics, audit logs and password history there.
fn is_internal(device: &str) -> bool {
    let below_root = device.strip_prefix("root.__").and_then(|rest| rest.split('.').next());
    matches!(below_root, Some("system" | "audit"))
}
