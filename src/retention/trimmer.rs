//! Removes the journal's segments that have expired, and makes room when it is full.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Context;
use parking_lot::Mutex;
use tracing::{error, warn};

use super::checkpointer::Checkpointer;
use super::reclaim::{ReclaimAction, Reclaimer};
use super::usage::{Consumer, ConsumerPositions};
use crate::config::{JournalSettings, WhenFull};
use crate::delivery::dispatcher::Dispatcher;
use crate::engine::Cursors;
use crate::journal::{Journal, Segment, SizeWaiver};
use crate::storage::Storage;
use crate::store::RouteName;
use crate::throttle::Throttle;

/// The usual time between rounds, and so the least time between two saves of the routes' progress.
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(500);
/// How long after the start a heal can still look up what was forwarded before a long stop.
const HEAL_GRACE: Duration = Duration::from_secs(600);
/// The time between rounds while the journal is full.
const INTERVAL_WHILE_FULL: Duration = Duration::from_millis(20);

/// Does the work of the retention thread, one round at a time.
pub struct Trimmer {
    pub checkpointer: Checkpointer,
    dispatcher: Arc<Mutex<Dispatcher>>,
    cursors: Cursors,
    journal: Journal,
    pub settings: JournalSettings,
    /// Whether a source heals its gaps. Segments then do not expire within [`HEAL_GRACE`] of the start.
    pub has_healing_source: bool,
    started: Instant,
    /// Offsets from which a discarded backlog is still being counted.
    holds: Vec<Weak<u64>>,
    reclaimer: Reclaimer,
    /// The bytes after the oldest undelivered point that are known to be delivered.
    reclaimable: Arc<AtomicU64>,
    /// Lets the triggers' outputs exceed the journal's size. Held while only their own progress can make
    /// room.
    size_waiver: Option<SizeWaiver>,
    /// Limits how often a failed round is logged.
    failures: Throttle,
    /// Limits how often a journal that is half full is logged.
    filling: Throttle,
    /// Limits how often a full journal is logged.
    full: Throttle,
}

/// Says whether a round has left work for the next one.
///
/// A round reads one segment at most, so that a change of configuration never waits long for retention.
enum Round {
    Done,
    HasMoreWork,
}

impl Trimmer {
    pub fn new(
        dispatcher: Arc<Mutex<Dispatcher>>,
        cursors: Cursors,
        storage: &Storage,
        reclaimable: Arc<AtomicU64>,
    ) -> Self {
        Self {
            checkpointer: Checkpointer::new(dispatcher.clone(), storage.store.clone()),
            dispatcher,
            cursors,
            journal: storage.journal.clone(),
            settings: JournalSettings::default(),
            has_healing_source: false,
            started: Instant::now(),
            holds: Vec::new(),
            reclaimer: Reclaimer::default(),
            reclaimable,
            size_waiver: None,
            failures: Throttle::default(),
            filling: Throttle::default(),
            full: Throttle::default(),
        }
    }

    /// Keeps the frames from this offset on, for as long as the offset is alive.
    pub fn hold(&mut self, offset: Weak<u64>) {
        self.holds.retain(|held| held.strong_count() > 0);
        self.holds.push(offset);
    }

    /// Saves the positions that are due, and trims the journal. Returns how long to wait before the next
    /// round.
    pub fn round(&mut self) -> Duration {
        // Until the routes are known and saved, nothing tells which frames are needed.
        if self.checkpointer.saved().is_none() {
            return CHECKPOINT_INTERVAL;
        }
        match self.trim() {
            Ok(Round::HasMoreWork) => Duration::ZERO,
            Ok(Round::Done) if self.journal.is_full() => INTERVAL_WHILE_FULL,
            Ok(Round::Done) => CHECKPOINT_INTERVAL,
            Err(cause) => {
                if self.failures.allows() {
                    error!(
                        cause = format!("{cause:#}"),
                        "cannot save progress or trim the journal; check the disk of data_dir"
                    );
                }
                CHECKPOINT_INTERVAL
            }
        }
    }

    /// Saves the routes' positions that are due, unless the disk is too full for that, and returns all
    /// positions.
    fn saved_positions(&mut self) -> anyhow::Result<ConsumerPositions> {
        let cursors = self.cursors.all().into_iter().map(|cursor| (cursor.clone(), cursor.saved())).collect();
        let routes = match self.checkpointer.save_what_is_due(&self.journal) {
            Ok(()) => self.checkpointer.saved().into_iter().flatten().collect(),
            Err(_) if self.journal.is_disk_full() => self.checkpointer.current(),
            Err(cause) => return Err(cause),
        };
        Ok(ConsumerPositions { routes, cursors })
    }

    /// Whether the journal has reached its size, or the disk is full.
    fn is_full(&self) -> bool {
        self.journal.is_full() || self.journal.is_disk_full()
    }

    /// Saves the positions, removes the segments that may go, and makes room if the journal is still full.
    /// Frames go only after the positions that no longer need them are saved.
    fn trim(&mut self) -> anyhow::Result<Round> {
        let head = self.journal.head();
        let positions = self.saved_positions()?;
        let needed_from = positions.first_offset().unwrap_or(head).min(head);
        let held_from = self.first_held_offset().unwrap_or(u64::MAX);
        let mut sealed = self.journal.sealed();
        sealed.retain(|segment| segment.end() <= held_from);

        let (unneeded, needed) =
            sealed.split_at(sealed.partition_point(|segment| segment.end() <= needed_from));
        self.remove_unneeded(unneeded)?;
        self.reclaimer.keep_only(needed);
        let round = self.watch_backlog(needed, needed_from, &positions)?;
        if self.is_full() && unneeded.last().is_none_or(|last| self.journal.floor() >= last.end()) {
            return self.make_room(needed, &positions);
        }
        self.size_waiver = None;
        Ok(round)
    }

    /// Returns the lowest offset from which a discarded backlog is still being counted.
    /// Such a count gives way to a full journal that must not make the sources wait.
    fn first_held_offset(&self) -> Option<u64> {
        let may_wait = self.settings.when_full == WhenFull::Block || !self.is_full();
        if !may_wait {
            return None;
        }
        self.holds.iter().filter_map(Weak::upgrade).map(|offset| *offset).min()
    }

    /// Removes segments that no consumer needs, oldest first, as long as they have expired or the journal is
    /// full.
    fn remove_unneeded(&self, unneeded: &[Segment]) -> anyhow::Result<()> {
        for segment in unneeded {
            let is_expired = segment.last_written.elapsed().is_ok_and(|age| age > self.settings.retention.0);
            let is_kept_for_a_heal = self.has_healing_source && self.started.elapsed() < HEAL_GRACE;
            if (!is_expired || is_kept_for_a_heal) && !self.is_full() {
                break;
            }
            self.remove(*segment)?;
        }
        Ok(())
    }

    fn remove(&self, segment: Segment) -> anyhow::Result<()> {
        self.dispatcher.lock().forget_before(segment.end());
        self.journal.remove(segment).context("cannot remove a journal segment")
    }

    /// Warns of a large backlog. Its segments are read ahead of need, to tell how much of them is delivered.
    fn watch_backlog(
        &mut self,
        needed: &[Segment],
        needed_from: u64,
        positions: &ConsumerPositions,
    ) -> anyhow::Result<Round> {
        let (delivered, unknown) = self.reclaimer.count_delivered(needed, positions);
        self.reclaimable.store(delivered, Relaxed);
        let max_size = self.settings.max_size.0;
        let unknown_size: u64 = unknown.iter().map(|segment| segment.size).sum();
        if unknown_size > max_size / 4
            && let Some(oldest) = unknown.first()
        {
            self.reclaimer.examine(&self.journal, oldest, positions).context("cannot read the journal")?;
            return Ok(Round::HasMoreWork);
        }
        let head = self.journal.head();
        let backlog = self.journal.size_from(needed_from).saturating_sub(delivered);
        self.journal.set_backlog(backlog, head);
        if backlog > max_size / 2 && self.filling.allows() {
            warn!(
                backlog,
                max_size,
                "undelivered points fill more than half of the journal; afterwrite_lag_bytes shows whose"
            );
        }
        Ok(Round::Done)
    }

    /// Takes one step towards room in a full journal, as the reclaimer chooses and `when_full` allows.
    fn make_room(&mut self, sealed: &[Segment], positions: &ConsumerPositions) -> anyhow::Result<Round> {
        let may_drop = self.settings.when_full == WhenFull::DropOldest;
        match self.reclaimer.choose(sealed, positions, self.journal.is_disk_full()) {
            ReclaimAction::Examine(segment) => {
                self.reclaimer
                    .examine(&self.journal, &segment, positions)
                    .context("cannot read the journal")?;
            }
            ReclaimAction::Compact(segment) => {
                let compacted = self.reclaimer.compact(&self.journal, &segment, positions);
                if compacted.is_err()
                    && may_drop
                    && self.journal.is_disk_full()
                    && let Some(oldest) = sealed.first()
                {
                    // A full disk has no room even for a small copy, so all consumers lose the oldest
                    // segment.
                    self.drop_before(oldest.end(), positions, |_| true)?;
                } else {
                    compacted.context("cannot compact a journal segment")?;
                }
            }
            ReclaimAction::Drop { victims, oldest, .. } if may_drop => {
                self.drop_before(oldest.end(), positions, |consumer| victims.contains(consumer))?;
            }
            ReclaimAction::Drop { held_for_sinks, .. } => {
                if self.full.allows() {
                    warn!(
                        "the journal is full, so the sources wait for the slowest sink; mend the sink that afterwrite_lag_bytes shows, or raise journal.max_size"
                    );
                }
                let waits_for_sinks = held_for_sinks > self.settings.max_size.0 / 8;
                self.set_size_waiver(!waits_for_sinks);
                return Ok(Round::Done);
            }
            ReclaimAction::Nothing => {
                self.set_size_waiver(true);
                return Ok(Round::Done);
            }
        }
        Ok(Round::HasMoreWork)
    }

    /// Takes or releases the size waiver. One that is held already is kept.
    fn set_size_waiver(&mut self, is_given: bool) {
        if !is_given {
            self.size_waiver = None;
        } else if self.size_waiver.is_none() {
            self.size_waiver = Some(self.journal.waive_size_for_outputs());
        }
    }

    /// Moves each victim on to `floor`, and counts the points that it loses.
    fn drop_before(
        &self,
        floor: u64,
        positions: &ConsumerPositions,
        is_victim: impl Fn(&Consumer) -> bool,
    ) -> anyhow::Result<()> {
        if self.full.allows() {
            error!(
                "the journal is full, so its oldest points are dropped for the sinks and triggers that hold the most; mend those that afterwrite_lag_bytes shows, or raise journal.max_size"
            );
        }
        let mut reader = self.journal.reader();
        for (cursor, _) in &positions.cursors {
            if is_victim(&Consumer::Stages(cursor.first_stage().into())) {
                cursor.drop_before(floor, &mut reader).context("cannot count the points to drop")?;
            }
        }
        let is_victim_route = |route: &RouteName| is_victim(&Consumer::Route(route.clone()));
        let dropped = self.dispatcher.lock().drop_before(floor, is_victim_route);
        dropped.context("cannot count the points to drop")
    }
}
