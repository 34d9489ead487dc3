//! Saves progress, and keeps the journal within its size and retention.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use tracing::{error, warn};

use super::dispatcher::Dispatcher;
use super::engine::Cursor;
use crate::config::{JournalSettings, WhenFull};
use crate::journal::Journal;
use crate::store::{Progress, Store};
use crate::throttle::Throttle;

/// What was delivered within this time before a crash is delivered again.
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(500);
const INTERVAL_WHILE_FULL: Duration = Duration::from_millis(20);

pub struct Keeper {
    dispatcher: Arc<Mutex<Dispatcher>>,
    cursors: Vec<Arc<Cursor>>,
    journal: Journal,
    store: Arc<Store>,
    settings: JournalSettings,
    /// In the dispatcher's order of routes.
    saved: Vec<Progress>,
    failures: Throttle,
    filling: Throttle,
    full: Throttle,
}

impl Keeper {
    pub fn new(
        dispatcher: Arc<Mutex<Dispatcher>>,
        cursors: Vec<Arc<Cursor>>,
        journal: Journal,
        store: Arc<Store>,
        settings: JournalSettings,
    ) -> Self {
        let saved = dispatcher.lock().progress().map(|(_, progress)| progress).collect();
        let (failures, filling, full) = Default::default();
        Self { dispatcher, cursors, journal, store, settings, saved, failures, filling, full }
    }

    /// Returns how long to wait before the next round.
    pub fn round(&mut self) -> Duration {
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
        let now: Vec<_> = self
            .dispatcher
            .lock()
            .progress()
            .map(|(route, progress)| (route.name.clone(), progress))
            .collect();
        let changed = now.iter().zip(&self.saved).filter(|((_, now), saved)| now != *saved);
        let changed: Vec<_> = changed.map(|((name, progress), _)| (name, Some(progress))).collect();
        if !changed.is_empty() {
            self.store.save_progress(changed)?;
            self.saved = now.into_iter().map(|(_, progress)| progress).collect();
        }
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
            .chain(self.cursors.iter().map(|cursor| cursor.saved()))
            .min()
            .unwrap_or(head)
    }

    fn drop_before(&self, floor: u64) -> std::io::Result<()> {
        let mut reader = self.journal.reader();
        self.cursors.iter().try_for_each(|cursor| cursor.drop_before(floor, &mut reader))?;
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
