//! The tailer's side of healing: it records gaps, and holds back the entries after them until they are healed.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use tracing::{info, warn};

use super::ledger::Scope;
use super::{Cause, DeviceSpans, HealOptions, Ledger, Spans, is_within};
use crate::journal::Checkpoints;
use crate::model::{Batch, Layout};
use crate::source::SourceWriter;
use crate::source::iotdb_wal::history::DeviceId;
use crate::source::iotdb_wal::node::WalNode;
use crate::source::iotdb_wal::position::WalPosition;
use crate::source::iotdb_wal::replicas::Replicas;

/// The key of the checkpoint that holds how often IoTDB had started.
const STARTS_KEY: &str = "/iotdb-starts-1";
/// The least time between two looks at that count.
const STARTS_INTERVAL: Duration = Duration::from_millis(200);

/// Records the gaps that a tailer finds, and tells it which nodes must wait.
pub struct GapTracker {
    ledger: Ledger,
    has_login: bool,
    timeout: Duration,
    /// The regions whose entries are held back. `None` stands for all.
    held: Vec<Option<u64>>,
    /// Since when entries have waited for a healer that makes no progress.
    stalled_since: Option<Instant>,
    /// The file in which IoTDB counts its starts, if restarts are to be noticed.
    starts_file: Option<PathBuf>,
    starts: Option<u64>,
    next_starts_check: Instant,
    replicas: Replicas,
    /// By node: the file and offset at which its log ended before the last heal made its first query.
    log_ends: BTreeMap<String, (u64, u64)>,
    /// The spans that the last heal has queried, by device path: first in the tree model, then in tables.
    superseded: [HashMap<String, Spans>; 2],
}

impl GapTracker {
    pub fn new(
        ledger: &Ledger,
        options: &HealOptions,
        (writer, saved): (&SourceWriter, &Checkpoints),
        replicas: Replicas,
    ) -> Self {
        let has_login = options.access.is_some();
        if has_login {
            let waiting = ledger.open().into_iter().filter(|record| record.scope.cause != Cause::Loaded);
            ledger.state().holding.extend(waiting.map(|record| record.gap.id));
        }
        let starts = writer.own_checkpoints(saved).find(|(key, _)| *key == STARTS_KEY);
        Self {
            ledger: ledger.clone(),
            has_login,
            timeout: options.timeout,
            held: Vec::new(),
            stalled_since: None,
            starts_file: if has_login { options.starts_file() } else { None },
            starts: starts.and_then(|(_, json)| serde_json::from_slice(json).ok()),
            next_starts_check: Instant::now(),
            replicas,
            log_ends: BTreeMap::new(),
            superseded: [HashMap::default(), HashMap::default()],
        }
    }

    /// Records a gap in a node. `index` is the last search index that was read before it.
    pub fn found(&mut self, cause: Cause, node: &str, index: Option<i64>, place: String) {
        let region = region_of(node);
        self.add(cause, region, BTreeMap::from_iter(region.zip(index)), place);
    }

    fn add(&mut self, cause: Cause, region: Option<u64>, indexes: BTreeMap<u64, i64>, place: String) {
        let has_file_positions = self.ledger.state().has_file_positions;
        let scope = Scope { cause, region, indexes, has_file_positions };
        self.ledger.add(scope, place, self.has_login);
        if self.has_login {
            self.held.push(region);
        }
        // The log may have begun anew, and its positions with it.
        self.log_ends.clear();
    }

    /// Whether a node's next entries must wait for a heal.
    pub fn holds(&self, node: &str) -> bool {
        self.held.iter().any(|region| region.is_none() || *region == region_of(node))
    }

    pub fn holds_any(&self) -> bool {
        !self.held.is_empty()
    }

    /// Whether a heal needs the tailer's next round.
    pub fn is_heal_waiting(&self) -> bool {
        let state = self.ledger.state();
        state.wants_log_ends || !state.holding.is_empty() || self.holds_any()
    }

    /// Looks for a restart of IoTDB, and takes in what the healer has done. Call it before each round.
    pub fn begin_round(&mut self, nodes: &BTreeMap<String, WalNode>) {
        self.check_for_restart(nodes);
        if self.ledger.state().wants_log_ends {
            // A replica that answers a query may lack some of what this DataNode has logged.
            let held = nodes.iter().filter(|(key, _)| self.holds(key) && !self.replicas.may_have_peers(key));
            self.log_ends = held.filter_map(|(key, node)| Some((key.clone(), node.end_of_log()?))).collect();
            self.set_superseded(None);
            self.ledger.state().wants_log_ends = false;
            self.ledger.wake_healer.notify();
        }
        let ledger = self.ledger.clone();
        let mut state = ledger.state();
        if let Some(spans) = state.healed_spans.take() {
            self.set_superseded(Some(spans));
        }
        // While IoTDB restarts, nothing is written that could wait.
        let holding = || state.holding.iter().filter_map(|id| state.records.get(id));
        let has_entries_waiting = holding().any(|record| record.scope.cause != Cause::Restarted)
            || (!state.holding.is_empty() && nodes.values().any(WalNode::has_unread_file));
        if !state.is_stalled || !has_entries_waiting {
            self.stalled_since = None;
        } else if self.stalled_since.get_or_insert_with(Instant::now).elapsed() >= self.timeout {
            warn!(
                "a gap cannot be healed within heal_timeout; live points go on, and the heal follows; SHOW GAPS says what it waits for"
            );
            state.holding.clear();
        }
        self.held = state.holding.iter().filter_map(|id| Some(state.records.get(id)?.scope.region)).collect();
        // A node that goes on before the heal has ended may forward an older value after a healed one.
        if self.superseded.iter().all(HashMap::is_empty) {
            let log_ends = std::mem::take(&mut self.log_ends);
            self.log_ends = log_ends.into_iter().filter(|(node, _)| self.holds(node)).collect();
        }
    }

    /// Records that all which was logged before `time` has been read.
    pub fn caught_up_to(&mut self, time: Instant) {
        self.ledger.state().caught_up_to = Some(time);
        if !self.log_ends.is_empty() {
            self.log_ends.clear();
            self.set_superseded(None);
        }
    }

    fn set_superseded(&mut self, spans: Option<DeviceSpans>) {
        self.superseded = [HashMap::default(), HashMap::default()];
        let [of_tree, of_tables] = &mut self.superseded;
        for (id, spans) in spans.into_iter().flatten() {
            match &id {
                DeviceId::Tree(path) => {
                    of_tree.insert(path.clone(), spans);
                }
                // The tags null and 'null' give the same path, so such a device may be another.
                DeviceId::Table { .. } if id.path().contains(".null") => {}
                DeviceId::Table { .. } => {
                    of_tables.insert(id.path(), spans);
                }
            }
        }
    }

    /// Whether a heal has already forwarded a batch's points, or later values of them. That holds if the batch was
    /// logged before the heal began, and lies within the spans that the heal has queried.
    ///
    /// A batch of deletes is counted for the healer, and nothing after it is superseded.
    pub fn is_superseded(&mut self, node: &str, at: &WalPosition, batch: &Batch<'_>) -> bool {
        // A delete erases healed points at the receiver, so the writes and loads after it must be forwarded.
        if batch.details.is_some() {
            self.ledger.state().deletes_read += 1;
            self.log_ends.clear();
        }
        if self.log_ends.is_empty() {
            return false;
        }
        let [of_tree, of_tables] = &self.superseded;
        let devices = if let Layout::Table(_) = batch.layout { of_tables } else { of_tree };
        self.log_ends.get(node).is_some_and(|end| (at.version, at.offset) < *end)
            && devices
                .get(batch.device())
                .is_some_and(|spans| batch.times().all(|time| is_within(spans, time)))
    }

    /// Records a gap in all regions if IoTDB's count of starts has changed.
    fn check_for_restart(&mut self, nodes: &BTreeMap<String, WalNode>) {
        let Some(file) = &self.starts_file else { return };
        if Instant::now() < self.next_starts_check {
            return;
        }
        self.next_starts_check = Instant::now() + STARTS_INTERVAL;
        let Some(starts) = fs::read_to_string(file).ok().and_then(|text| text.trim().parse().ok()) else {
            return;
        };
        if self.starts == Some(starts) {
            return;
        }
        if self.starts.is_some() {
            info!(
                "IoTDB has restarted; any points that it stored without logging them will be read from it and forwarded"
            );
            let mut indexes = BTreeMap::new();
            for (key, node) in nodes.iter().filter(|(_, node)| !node.position.retired) {
                if let Some((region, index)) = region_of(key).zip(node.position.last_index) {
                    let lowest = indexes.entry(region).or_insert(index);
                    *lowest = index.min(*lowest);
                }
            }
            self.add(Cause::Restarted, None, indexes, format!("IoTDB's start number {starts}"));
        }
        self.starts = Some(starts);
        self.ledger.checkpoints.save(STARTS_KEY, &starts);
    }
}

/// Returns the region that a node logs for, or `None` if several share it. The key is `<database>-<region>`, and
/// then the number of its root unless that is the first.
pub fn region_of(node: &str) -> Option<u64> {
    node.split('/').next()?.rsplit_once('-')?.1.parse().ok()
}
