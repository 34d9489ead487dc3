//! Saves each route's position in the journal, from which a restart delivers on.
//!
//! A route that has had no point is saved only when its position holds a segment back. The others are saved
//! as often as the [`WriteBudget`] allows.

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

/// A route with its progress. Each round of retention reads all of these, so they are shared and not copied.
pub type SharedProgress = Arc<(RouteName, RouteProgress)>;

/// A route's counts of matched points and of points that were counted ahead, or `None` while it has points
/// queued. A route whose counts are the same at two moments has been given no point in between.
type IdleCounters = Option<(u64, usize)>;

fn idle_counters(resumed: &ResumedRoute) -> IdleCounters {
    let is_empty = resumed.queues.iter().all(|queue| queue.buffer.lock().needed_from().is_none());
    is_empty.then(|| (resumed.route.metrics.matched.get(), resumed.route.counted_ahead.load(Relaxed)))
}

/// Copies the routes' progress from the dispatcher to the store.
pub struct Checkpointer {
    dispatcher: Arc<Mutex<Dispatcher>>,
    store: Arc<Store>,
    /// The running routes' progress as it was last saved. `None` until the first configuration is applied.
    saved: Option<BTreeMap<RouteName, SharedProgress>>,
    /// The counters of each of those routes at that time.
    saved_counters: BTreeMap<RouteName, IdleCounters>,
    budget: WriteBudget,
    last_save: Instant,
}

impl Checkpointer {
    pub fn new(dispatcher: Arc<Mutex<Dispatcher>>, store: Arc<Store>) -> Self {
        Self {
            dispatcher,
            store,
            saved: None,
            saved_counters: BTreeMap::new(),
            budget: WriteBudget::default(),
            last_save: Instant::now(),
        }
    }

    /// The progress that a restart would find. `None` until the routes are known.
    pub fn saved(&self) -> Option<impl Iterator<Item = SharedProgress>> {
        Some(self.saved.as_ref()?.values().cloned())
    }

    /// The running routes' progress as of now.
    pub fn current(&self) -> Vec<SharedProgress> {
        self.select_routes(|_, _| true)
            .into_iter()
            .map(|(name, _, progress)| Arc::new((name, progress)))
            .collect()
    }

    /// Returns each running route that `is_wanted` by its name and its counters, with those and its progress.
    fn select_routes(
        &self,
        is_wanted: impl Fn(&RouteName, &IdleCounters) -> bool,
    ) -> Vec<(RouteName, IdleCounters, RouteProgress)> {
        let dispatcher = self.dispatcher.lock();
        let mut routes = Vec::new();
        for (number, resumed) in dispatcher.routes().iter().enumerate() {
            let name = &resumed.route.name;
            // The counters are read before the progress, so that a route which they show as idle has its last
            // position.
            let counters = idle_counters(resumed);
            if is_wanted(name, &counters) {
                routes.push((name.clone(), counters, dispatcher.progress_of(number)));
            }
        }
        routes
    }

    /// Saves the progress of the running routes that is worth the write.
    pub fn save_what_is_due(&mut self, journal: &Journal) -> anyhow::Result<()> {
        let is_allowed = self.budget.allows(journal.disk_writes()) || self.last_save.elapsed() > MAX_DELAY;
        let sealed_end = journal.sealed_end();
        let Some(saved) = &self.saved else { return Ok(()) };
        let is_worth_a_write = |name: &RouteName, counters: &IdleCounters| {
            let has_stayed_idle = counters.is_some() && self.saved_counters.get(name) == Some(counters);
            is_allowed && !has_stayed_idle
        };
        let mut due = self.select_routes(|name, counters| {
            let is_behind =
                |before: &SharedProgress| before.1.queues.iter().any(|queue| queue.frame < sealed_end);
            is_worth_a_write(name, counters) || saved.get(name).is_none_or(is_behind)
        });
        due.retain(|(name, counters, progress)| {
            let Some((_, before)) = saved.get(name).map(Arc::as_ref) else { return true };
            let mut queues = before.queues.iter().zip(&progress.queues);
            let holds_a_segment = queues.any(|(before, now)| before.frame < sealed_end && before != now);
            holds_a_segment || (is_worth_a_write(name, counters) && before != progress)
        });
        if due.is_empty() {
            return Ok(());
        }
        self.store.save_progress(due.iter().map(|(name, _, progress)| (name, Some(progress))))?;
        self.budget.spend(due.len() * ROW_LEN);
        self.last_save = Instant::now();
        for (name, counters, progress) in due {
            self.saved_counters.insert(name.clone(), counters);
            self.saved.get_or_insert_default().insert(name.clone(), Arc::new((name, progress)));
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
        let current = self.select_routes(|_, _| true);
        let mut changed = Vec::new();
        for (name, _, progress) in &current {
            let saved = self.saved.as_ref().and_then(|saved| saved.get(name));
            if saved.is_none_or(|before| before.1 != *progress) {
                changed.push((name, Some(progress)));
            }
        }
        changed.extend(stopped.iter().map(|(name, progress)| (name, progress.as_ref())));
        if !changed.is_empty() {
            self.store.save_progress(changed)?;
        }
        self.saved_counters = current.iter().map(|(name, counters, _)| (name.clone(), *counters)).collect();
        let shared =
            current.into_iter().map(|(name, _, progress)| (name.clone(), Arc::new((name, progress))));
        self.saved = Some(shared.collect());
        Ok(())
    }
}
