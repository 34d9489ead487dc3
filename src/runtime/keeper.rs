//! Saves progress, and keeps the journal within its size and retention.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use tracing::{error, warn};

use super::Storage;
use super::dispatcher::Dispatcher;
use super::engine::Cursors;
use crate::config::{JournalSettings, WhenFull};
use crate::journal::Journal;
use crate::store::{Progress, RouteName, Store};
use crate::throttle::Throttle;

/// What was delivered within this time before a crash is delivered again.
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(500);
const INTERVAL_WHILE_FULL: Duration = Duration::from_millis(20);

pub struct Keeper {
    dispatcher: Arc<Mutex<Dispatcher>>,
    cursors: Cursors,
    journal: Journal,
    store: Arc<Store>,
    pub settings: JournalSettings,
    /// Offsets from which a discarded backlog is still being counted.
    holds: Vec<Weak<u64>>,
    /// Until the routes are known and saved, it cannot tell what is needed.
    has_routes: bool,
    saved: BTreeMap<RouteName, Progress>,
    failures: Throttle,
    filling: Throttle,
    full: Throttle,
}

impl Keeper {
    pub fn new(dispatcher: Arc<Mutex<Dispatcher>>, storage: &Storage) -> Self {
        let (settings, holds, saved, failures, filling, full) = Default::default();
        let Storage { cursors, journal, store, .. } = storage.clone();
        Self {
            dispatcher,
            cursors,
            journal,
            store,
            settings,
            holds,
            has_routes: false,
            saved,
            failures,
            filling,
            full,
        }
    }

    pub fn hold(&mut self, offset: Weak<u64>) {
        self.holds.retain(|held| held.strong_count() > 0);
        self.holds.push(offset);
    }

    /// After the routes have changed. `others` are those that no longer run.
    pub fn save_changed(&mut self, others: Vec<(RouteName, Option<Progress>)>) -> anyhow::Result<()> {
        self.save(&others)?;
        self.has_routes = true;
        Ok(())
    }

    /// Returns how long to wait before the next round.
    pub fn round(&mut self) -> Duration {
        if !self.has_routes {
            return CHECKPOINT_INTERVAL;
        }
        match self.trim() {
            Ok(()) if self.journal.is_full() => return INTERVAL_WHILE_FULL,
            Err(cause) if self.failures.allows() => {
                error!(cause = format!("{cause:#}"), "cannot save progress or trim the journal")
            }
            _ => {}
        }
        CHECKPOINT_INTERVAL
    }

    pub fn checkpoint(&mut self) -> anyhow::Result<()> {
        self.save(&[])
    }

    fn save(&mut self, others: &[(RouteName, Option<Progress>)]) -> anyhow::Result<()> {
        let now: BTreeMap<_, _> = self
            .dispatcher
            .lock()
            .progress()
            .map(|(resumed, progress)| (resumed.route.name.clone(), progress))
            .collect();
        let changed = now
            .iter()
            .filter(|(name, now)| self.saved.get(*name) != Some(*now))
            .map(|(name, now)| (name, Some(now)));
        let changed = Vec::from_iter(changed.chain(others.iter().map(|(name, kept)| (name, kept.as_ref()))));
        if !changed.is_empty() {
            self.store.save_progress(changed)?;
        }
        self.saved = now;
        Ok(())
    }

    /// The offset of the oldest frame that a sink or a trigger still needs.
    fn needed_from(&self) -> u64 {
        let head = self.journal.head();
        self.dispatcher
            .lock()
            .progress()
            .flat_map(|(_, progress)| progress.queues)
            .map(|at| at.frame)
            .chain(self.cursors.lock().iter().map(|cursor| cursor.saved()))
            .chain(self.holds.iter().filter_map(|held| Some(*held.upgrade()?)))
            .min()
            .unwrap_or(head)
    }

    fn drop_before(&self, floor: u64) -> std::io::Result<()> {
        let mut reader = self.journal.reader();
        self.cursors.lock().iter().try_for_each(|cursor| cursor.drop_before(floor, &mut reader))?;
        self.dispatcher.lock().drop_before(floor)
    }

    /// A segment goes only after the positions that no longer need it are saved, unless the disk is
    /// too full to save them.
    fn trim(&mut self) -> anyhow::Result<()> {
        let needed_from = self.needed_from();
        let checkpoint = |keeper: &mut Self| {
            keeper
                .checkpoint()
                .or_else(|cause| if keeper.journal.is_disk_full() { Ok(()) } else { Err(cause) })
        };
        checkpoint(self)?;
        while let Some(segment) = self.journal.removable() {
            let is_full = self.journal.is_full() || self.journal.is_disk_full();
            let is_expired = segment.last_written.elapsed().is_ok_and(|age| age > self.settings.retention.0);
            let is_needed = segment.end() > needed_from;
            if !is_full && (is_needed || !is_expired) {
                break;
            } else if is_needed && self.settings.when_full == WhenFull::Block {
                if self.full.allows() {
                    warn!("the journal is full, so the sources wait for the slowest sink");
                }
                return Ok(());
            } else if is_needed {
                if self.full.allows() {
                    error!("the journal is full, so its oldest points are dropped for the sinks that lag");
                }
                self.drop_before(segment.end()).context("cannot count the points to drop")?;
                checkpoint(self)?;
            }
            self.journal.remove(segment).context("cannot remove a journal segment")?;
        }
        let (backlog, max_size) = (self.journal.head().saturating_sub(needed_from), self.settings.max_size.0);
        if backlog > max_size / 2 && self.filling.allows() {
            warn!(
                backlog,
                max_size,
                "undelivered points fill more than half of the journal; afterwrite_lag_bytes shows whose"
            );
        }
        Ok(())
    }
}
