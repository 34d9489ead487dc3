//! Saves each route's position in the journal, from which a restart delivers on.
//!
//! A route that has had no point is saved only when its position holds a segment back. The others are saved as often as
//! the [`WriteBudget`] allows.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::delivery::dispatcher::{Dispatcher, ResumedRoute};
use crate::journal::Journal;
use crate::store::{RouteName, RouteProgress, Store, WriteBudget};

/// The longest that the budget puts a save off. A crash repeats the deliveries since the last one.
const MAX_DELAY: Duration = Duration::from_secs(60);
/// About how many bytes a route's progress takes in the store.
const ROW_LEN: usize = 512;

/// Tells whether a route has been given points between two moments. `None` while it has points queued.
type RestMark = Option<(u64, usize)>;

fn rest_mark(resumed: &ResumedRoute) -> RestMark {
    let is_empty = resumed.queues.iter().all(|queue| queue.buffer.lock().needed_from().is_none());
    is_empty.then(|| (resumed.route.metrics.matched.get(), resumed.route.counted_ahead.load(Relaxed)))
}

/// Copies the routes' progress from the dispatcher to the store.
pub struct Checkpointer {
    dispatcher: Arc<Mutex<Dispatcher>>,
    store: Arc<Store>,
    /// The running routes' progress as it was last saved. `None` until the first configuration is applied.
    saved: Option<BTreeMap<RouteName, RouteProgress>>,
    /// Each of those routes' mark at that time.
    marks: BTreeMap<RouteName, RestMark>,
    budget: WriteBudget,
    last_save: Instant,
}

impl Checkpointer {
    pub fn new(dispatcher: Arc<Mutex<Dispatcher>>, store: Arc<Store>) -> Self {
        Self {
            dispatcher,
            store,
            saved: None,
            marks: BTreeMap::new(),
            budget: WriteBudget::default(),
            last_save: Instant::now(),
        }
    }

    /// The progress that a restart would find. `None` until the routes are known.
    pub fn saved(&self) -> Option<&BTreeMap<RouteName, RouteProgress>> {
        self.saved.as_ref()
    }

    /// The running routes' progress as of now.
    pub fn current(&self) -> BTreeMap<RouteName, RouteProgress> {
        self.marked().into_iter().map(|(name, _, progress)| (name, progress)).collect()
    }

    /// Returns each running route with its mark and its progress.
    fn marked(&self) -> Vec<(RouteName, RestMark, RouteProgress)> {
        let dispatcher = self.dispatcher.lock();
        // The marks come first. A route that is at rest by its mark then has its last position.
        let marks = Vec::from_iter(dispatcher.routes().iter().map(rest_mark));
        let routes = dispatcher.progress().zip(marks);
        routes.map(|((resumed, progress), mark)| (resumed.route.name.clone(), mark, progress)).collect()
    }

    /// Saves the progress of the running routes that is worth the write.
    pub fn save_what_is_due(&mut self, journal: &Journal) -> anyhow::Result<()> {
        let is_allowed = self.budget.allows(journal.disk_writes()) || self.last_save.elapsed() > MAX_DELAY;
        let sealed_end = journal.sealed_end();
        let mut due = self.marked();
        let Some(saved) = &mut self.saved else { return Ok(()) };
        due.retain(|(name, mark, progress)| {
            let Some(before) = saved.get(name) else { return true };
            let mut queues = before.queues.iter().zip(&progress.queues);
            let holds_a_segment = queues.any(|(before, now)| before.frame < sealed_end && before != now);
            let has_rested = mark.is_some() && self.marks.get(name) == Some(mark);
            holds_a_segment || (is_allowed && !has_rested && before != progress)
        });
        if due.is_empty() {
            return Ok(());
        }
        self.store.save_progress(due.iter().map(|(name, _, progress)| (name, Some(progress))))?;
        self.budget.spend(due.len() * ROW_LEN);
        self.last_save = Instant::now();
        for (name, mark, progress) in due {
            self.marks.insert(name.clone(), mark);
            saved.insert(name, progress);
        }
        Ok(())
    }

    /// Saves the progress of all running routes that have moved.
    pub fn save(&mut self) -> anyhow::Result<()> {
        self.save_with(&[])
    }

    /// Saves the progress of the running routes that have moved, and of the `stopped` routes, in one
    /// transaction. A stopped route whose progress is `None` is removed.
    pub fn save_with(&mut self, stopped: &[(RouteName, Option<RouteProgress>)]) -> anyhow::Result<()> {
        let current = self.marked();
        let mut changed = Vec::new();
        for (name, _, progress) in &current {
            if self.saved.as_ref().and_then(|saved| saved.get(name)) != Some(progress) {
                changed.push((name, Some(progress)));
            }
        }
        changed.extend(stopped.iter().map(|(name, progress)| (name, progress.as_ref())));
        if !changed.is_empty() {
            self.store.save_progress(changed)?;
        }
        self.marks = current.iter().map(|(name, mark, _)| (name.clone(), *mark)).collect();
        self.saved = Some(current.into_iter().map(|(name, _, progress)| (name, progress)).collect());
        Ok(())
    }
}
