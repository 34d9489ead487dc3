//! Takes points from the journal to the sinks.
//!
//! A trigger and one of its sinks are a `route`, which has several queues. The `dispatcher` reads the journal
//! on a thread of its own, and fills each queue's `buffer`. A `sender` empties one queue into its sink,
//! and follows the `retry` policy after a failure.
//! `routes` starts and stops all this as the configuration changes.

mod backlog;
mod batch_limit;
pub mod buffer;
pub mod dispatcher;
pub mod matcher;
mod memory;
mod pace;
mod reader_groups;
pub mod resume;
mod retry;
pub mod route;
pub mod routes;
pub mod sender;
pub mod sink_handle;
#[cfg(test)]
mod tests;
mod text;
mod traced;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tracing::error;

pub use backlog::Backlog;

use crate::config::{Config, Intent};
use crate::metrics::Metrics;
use crate::notifier::Notifier;
use crate::sink::SenderThreads;
use crate::storage::Storage;
use crate::store::{RouteName, RouteProgress};
use crate::throttle::Throttle;
use dispatcher::{Dispatched, Dispatcher};
use resume::JournalExtent;
use route::{Queue, RoomSignal};
use routes::Routes;
use sender::Phase;

/// How long the dispatcher waits after a failed read of the journal.
const READ_RETRY: Duration = Duration::from_secs(1);
/// How long an idle dispatcher waits for a notification if it has no deadline.
const IDLE_WAIT: Duration = Duration::from_secs(3600);
/// How often a drain checks whether the queues have finished.
const DRAIN_POLL: Duration = Duration::from_millis(5);

/// Owns the running routes and the dispatcher's thread.
pub struct Delivery {
    pub routes: Routes,
    pub dispatcher: Arc<Mutex<Dispatcher>>,
    storage: Storage,
    stop: CancellationToken,
    /// Wakes the dispatcher.
    notifier: Notifier,
    thread: JoinHandle<()>,
}

impl Delivery {
    /// Starts the threads of the dispatcher and of the senders, with no routes yet.
    pub fn start(storage: &Storage, metrics: &Metrics) -> anyhow::Result<Self> {
        let notifier = storage.notifier_for_new_frames();
        let (room_sender, room_signals) = mpsc::channel();
        let room = RoomSignal { queues: room_sender, notifier: notifier.clone() };
        let routes = Routes::new(room, SenderThreads::start()?, storage, metrics);
        let dispatcher = Arc::new(Mutex::new(Dispatcher::new(storage.journal.clone(), room_signals)));
        dispatcher.lock().leases = storage.leases.clone();
        storage.leases.set_delivery(Box::new(view::DispatcherView(Arc::downgrade(&dispatcher))));
        let stop = CancellationToken::new();
        let thread = std::thread::Builder::new().name("dispatcher".into()).spawn({
            let dispatcher = dispatcher.clone();
            let notifier = notifier.clone();
            let stop = stop.clone();
            move || run_dispatcher(&dispatcher, &notifier, &stop)
        })?;
        Ok(Self { routes, dispatcher, storage: storage.clone(), stop, notifier, thread })
    }

    /// Switches to the configuration's routes at the journal's head. Returns the progress to save for
    /// each route that does not run, or `None` where that route is to be forgotten.
    ///
    /// `switch_stages` is called with the head's offset while the dispatcher is locked. It returns the routes
    /// for which triggers' logic may yet have outputs. The backlog of a dropped trigger goes to `discarded`.
    pub fn switch_routes(
        &mut self,
        config: &Config,
        intent: Intent<'_>,
        discarded: &mut Backlog,
        switch_stages: impl FnOnce(u64) -> BTreeSet<RouteName>,
    ) -> anyhow::Result<Vec<(RouteName, Option<RouteProgress>)>> {
        let mut progress: BTreeMap<_, _> = self.storage.store.progress()?;
        let mut dispatcher = self.dispatcher.lock();
        let extent = JournalExtent::of(&self.storage.journal);
        let mut were_running = BTreeSet::new();
        for (resumed, current) in dispatcher.progress() {
            were_running.insert(resumed.route.name.clone());
            progress.insert(resumed.route.name.clone(), current);
        }
        let with_outputs = switch_stages(extent.head);
        if let Intent::DropTrigger(trigger) = intent {
            discarded.take_routes(trigger, &mut progress, config, extent.head);
        }
        let routes = self.routes.fit(config, intent, &mut progress, &with_outputs, extent);
        dispatcher.set_routes(routes);
        let orphans = self.routes.orphans(progress, extent);
        // A commit would pass the backlog of a sink that a trigger has lost, and that of a renamed one would be lost.
        for (name, _) in orphans.iter().filter(|(name, kept)| kept.is_some() && were_running.contains(name)) {
            if config.triggers.contains_key(&name.trigger) {
                let reason = format!("the trigger {} had a backlog for the sink {}", name.trigger, name.sink);
                self.storage.leases.end_sessions_of(&name.trigger, &reason);
            }
        }
        drop(dispatcher);
        self.notifier.notify();
        Ok(orphans)
    }

    /// Enters a phase, and waits until every queue is through with the journal or has given up.
    pub async fn drain(&self, phase: Phase) {
        self.routes.enter(phase);
        while self.unfinished().iter().any(|queue| !queue.given_up.load(Relaxed)) {
            tokio::time::sleep(DRAIN_POLL).await;
        }
    }

    /// Returns the queues that may still have points to deliver.
    fn unfinished(&self) -> Vec<Arc<Queue>> {
        let head = self.storage.journal.head();
        self.dispatcher.lock().queues_behind(head)
    }

    /// Ends the dispatcher's thread. Returns the routes that are left with a backlog.
    pub fn close(self) -> anyhow::Result<BTreeSet<RouteName>> {
        self.stop.cancel();
        self.notifier.notify();
        self.thread.join().map_err(|_| anyhow!("a delivery thread failed"))?;
        let behind = self.dispatcher.lock().queues_behind(self.storage.journal.head());
        Ok(behind.iter().map(|queue| queue.route.name.clone()).collect())
    }
}

/// Steps the dispatcher until `stop` is cancelled, and sleeps while there is nothing to dispatch.
fn run_dispatcher(dispatcher: &Mutex<Dispatcher>, notifier: &Notifier, stop: &CancellationToken) {
    let failures = Throttle::default();
    while !stop.is_cancelled() {
        let step = dispatcher.lock().step();
        match step {
            Ok(Dispatched::Worked) => {}
            Ok(Dispatched::Idle(None)) => notifier.wait(IDLE_WAIT),
            Ok(Dispatched::Idle(Some(until))) => {
                notifier.wait(until.saturating_duration_since(Instant::now()));
            }
            Err(cause) => {
                if failures.allows() {
                    error!(%cause, "cannot read the journal; trying again");
                }
                notifier.wait(READ_RETRY);
            }
        }
    }
}
