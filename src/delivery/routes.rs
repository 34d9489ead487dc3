//! The routes that run, with their senders, and how they follow a change of the configuration.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::warn;

use super::dispatcher::ResumedRoute;
use super::memory::QueueMemory;
use super::resume::{self, JournalExtent};
use super::route::{Queue, RoomSignal, Route, RouteSettings};
use super::sender::{Halt, Phase, Sender};
use super::sink_handle::SinkHandle;
use crate::config::{Config, GRACE, Intent, QueueSettings, Trigger};
use crate::metrics::Metrics;
use crate::sink::{Encoder, SenderThreads, SinkSettings, Sinks};
use crate::storage::Storage;
use crate::store::{DeadLetters, RouteName, RouteProgress};

/// A route's queues and their senders, which end when it is dropped.
pub struct RunningRoute {
    pub route: Arc<Route>,
    pub queues: Vec<Arc<Queue>>,
    /// Tells the senders how far a stop has come.
    pub phase: watch::Sender<Phase>,
    senders: JoinSet<()>,
    sink_handle: Arc<SinkHandle>,
}

impl RunningRoute {
    /// Creates a route's queues, and spawns a sender for each.
    pub fn start(
        route: Arc<Route>,
        room: &RoomSignal,
        sink_handle: &Arc<SinkHandle>,
        dead_letters: &DeadLetters,
        halt: &Halt,
    ) -> Self {
        let queues = route.queues(room, &sink_handle.memory);
        let phase = watch::Sender::new(Phase::Running);
        let mut senders = JoinSet::new();
        let first_thread = crc32fast::hash(route.name.trigger.as_bytes()) as usize;
        for (queue, thread) in queues.iter().zip(sink_handle.threads.in_turn(first_thread)) {
            let sender = Sender {
                queue: queue.clone(),
                sink_handle: sink_handle.clone(),
                dead_letters: dead_letters.clone(),
                halt: halt.clone(),
                phase: phase.subscribe(),
            };
            senders.spawn_on(sender.run(), thread);
        }
        Self { route, queues, phase, senders, sink_handle: sink_handle.clone() }
    }

    /// Returns how many points the route's queues hold.
    pub fn queued(&self) -> usize {
        self.queues.iter().map(|queue| queue.buffer.lock().len()).sum()
    }

    /// Whether the senders have been told to end.
    fn is_retired(&self) -> bool {
        *self.phase.borrow() == Phase::Closing
    }

    /// Waits until all senders have ended.
    async fn ended(&mut self) {
        while self.senders.join_next().await.is_some() {}
    }
}

impl Drop for RunningRoute {
    fn drop(&mut self) {
        for queue in &self.queues {
            // A sender on another thread may yet end a send, whose failure must not count.
            queue.given_up.store(true, Relaxed);
            self.sink_handle.forget_queue(queue);
        }
    }
}

/// The facts about a running route that a change of the configuration needs.
#[derive(Debug, Clone, Copy)]
pub struct RouteSummary {
    pub settings: RouteSettings,
    /// Whether `stop_if_exception` has halted the route's trigger.
    pub is_halted: bool,
    /// Whether the route runs only for the outputs of a trigger that no longer has its sink.
    pub is_leftover: bool,
}

/// All running routes, and the handles of the sinks that they lead to.
pub struct Routes {
    running: BTreeMap<RouteName, RunningRoute>,
    /// The routes that run only for the outputs of a trigger that no longer has their sink.
    leftovers: BTreeSet<RouteName>,
    /// The orphans that have been reported.
    /// An orphan is a route that has a backlog, but is no longer configured.
    orphans: BTreeSet<RouteName>,
    /// Each sink's current settings and its handle, by the sink's name.
    sink_handles: BTreeMap<String, (SinkSettings, Arc<SinkHandle>)>,
    /// The halt that each trigger's senders share, by the trigger's name.
    halts: BTreeMap<String, Halt>,
    room: RoomSignal,
    memory: QueueMemory,
    threads: SenderThreads,
    storage: Storage,
    metrics: Metrics,
}

impl Routes {
    pub fn new(room: RoomSignal, threads: SenderThreads, storage: &Storage, metrics: &Metrics) -> Self {
        Self {
            running: BTreeMap::new(),
            leftovers: BTreeSet::new(),
            orphans: BTreeSet::new(),
            sink_handles: BTreeMap::new(),
            halts: BTreeMap::new(),
            room,
            memory: QueueMemory::default(),
            threads,
            storage: storage.clone(),
            metrics: metrics.clone(),
        }
    }

    /// Whether a route is running.
    pub fn has(&self, name: &RouteName) -> bool {
        self.running.contains_key(name)
    }

    /// Whether a trigger has a running route or an orphan.
    pub fn has_trigger(&self, trigger: &str) -> bool {
        self.running.keys().chain(&self.orphans).any(|name| name.trigger == trigger)
    }

    /// Whether any route runs only for the outputs of a trigger that no longer has its sink.
    pub fn has_leftovers(&self) -> bool {
        !self.leftovers.is_empty()
    }

    pub fn sink_handles(&self) -> BTreeMap<String, Arc<SinkHandle>> {
        self.sink_handles.iter().map(|(name, (_, sink_handle))| (name.clone(), sink_handle.clone())).collect()
    }

    pub fn summaries(&self) -> BTreeMap<RouteName, RouteSummary> {
        let summary = |(name, running): (&RouteName, &RunningRoute)| {
            let is_halted = self.halts.get(&name.trigger).is_some_and(|halt| halt.halted.is_cancelled());
            let is_leftover = self.leftovers.contains(name);
            (name.clone(), RouteSummary { settings: running.route.settings, is_halted, is_leftover })
        };
        self.running.iter().map(summary).collect()
    }

    /// Returns the settings with which each sink runs.
    pub fn sink_settings(&self) -> BTreeMap<String, SinkSettings> {
        self.sink_handles.iter().map(|(name, (settings, _))| (name.clone(), settings.clone())).collect()
    }

    /// Starts the configuration's sinks, and points the sink handles at them. Queued points stay.
    /// `changed` names the sinks with new settings.
    pub fn update_sinks(
        &mut self,
        config: &Config,
        sinks: &Sinks,
        changed: &BTreeSet<String>,
    ) -> anyhow::Result<()> {
        self.storage.store.keep_alerts_of(|sink| config.sinks.contains_key(sink))?;
        self.memory.configure(config);
        self.sink_handles.retain(|name, _| config.sinks.contains_key(name));
        self.metrics.forget(|labels| {
            labels.contains_key("endpoint") && labels.get("sink").is_some_and(|sink| changed.contains(sink))
        });
        for ((name, sink), settings) in sinks.by_name.iter().zip(config.sinks.values()) {
            let (known_settings, sink_handle) = self.sink_handles.entry(name.clone()).or_insert_with(|| {
                let memory = self.memory.for_a_sink();
                let handle = SinkHandle::new(
                    name,
                    sink.clone(),
                    settings.encoder,
                    memory,
                    self.threads.clone(),
                    self.metrics.sink(name),
                );
                (settings.clone(), Arc::new(handle))
            });
            known_settings.clone_from(settings);
            let has_changed = changed.contains(name);
            if settings.encoder == Encoder::TypedWithDeletes {
                let triggers = config.triggers.iter().filter(|(_, trigger)| trigger.sinks.contains(name));
                let paths =
                    triggers.map(|(name, trigger)| (name.clone(), trigger.selector.path.clone().into()));
                *sink_handle.trigger_paths.write() = paths.collect();
            }
            sink.start(name, &self.storage.store, &self.metrics)?;
            sink_handle.update(
                sink.clone(),
                settings.encoder,
                has_changed,
                config.general.dead_letters.max_in_a_row.0,
            );
        }
        Ok(())
    }

    /// Ends the senders of these routes. A send in flight gets a grace period, and is made again if cut off.
    pub async fn retire(&mut self, routes: &BTreeSet<RouteName>) {
        for running in routes.iter().filter_map(|name| self.running.get(name)) {
            running.phase.send_replace(Phase::Closing);
        }
        let deadline = tokio::time::Instant::now() + GRACE;
        for running in self.running.values_mut().filter(|running| running.is_retired()) {
            // A send that outlasts the deadline is cut off below, and its points are sent again later.
            let _ = tokio::time::timeout_at(deadline, running.ended()).await;
            running.senders.shutdown().await;
        }
    }

    /// Makes the running routes match the configuration, and returns them for the dispatcher.
    ///
    /// Routes that are missing or retired are started, and routes that are not wanted end.
    /// The progress of each route that runs is taken out of `saved`. `with_outputs` names the routes for
    /// which triggers' logic may yet have outputs.
    pub fn fit(
        &mut self,
        config: &Config,
        intent: Intent<'_>,
        saved: &mut BTreeMap<RouteName, RouteProgress>,
        with_outputs: &BTreeSet<RouteName>,
        extent: JournalExtent,
    ) -> Vec<ResumedRoute> {
        if let Intent::DropTrigger(trigger) = intent {
            self.running.retain(|name, _| name.trigger != trigger);
            self.metrics.forget(|labels| {
                labels.contains_key("sink") && labels.get("trigger").is_some_and(|name| name == trigger)
            });
        }
        self.reconcile_halts(config, intent);
        let mut former = std::mem::take(&mut self.running);
        let wanted = wanted_routes(config, saved, with_outputs, extent.head);
        self.leftovers =
            wanted.keys().filter(|name| configured_settings(config, name).is_none()).cloned().collect();
        let mut routes = Vec::new();
        for (name, settings) in wanted {
            let Some((_, sink_handle)) = self.sink_handles.get(&name.sink) else { continue };
            let sink_handle = sink_handle.clone();
            let progress =
                resumed_progress(config, &name, saved.remove(&name), settings.queues.number, extent);
            let running = match former.remove(&name) {
                Some(running) if !running.is_retired() => running,
                retired => self.start_route(&name, settings, &sink_handle, retired),
            };
            routes.push(ResumedRoute {
                route: running.route.clone(),
                queues: running.queues.clone(),
                progress,
            });
            self.running.insert(name, running);
        }
        routes
    }

    /// Forgets the halts of triggers that are gone, and of halted triggers that are to run again.
    fn reconcile_halts(&mut self, config: &Config, intent: Intent<'_>) {
        let has_unretired_route = |trigger: &String| {
            self.running.iter().any(|(name, running)| name.trigger == *trigger && !running.is_retired())
        };
        self.halts.retain(|name, halt| {
            let Some(trigger) = config.triggers.get(name) else { return false };
            if !halt.halted.is_cancelled() {
                return true;
            }
            let is_restarted = intent == Intent::Start(name) && !has_unretired_route(name);
            trigger.stop_if_exception && !is_restarted
        });
    }

    /// Starts a route with new queues.
    /// If it replaces a `retired` route, the points that were queued there are not counted as matched again.
    fn start_route(
        &mut self,
        name: &RouteName,
        settings: RouteSettings,
        sink_handle: &Arc<SinkHandle>,
        retired: Option<RunningRoute>,
    ) -> RunningRoute {
        let route = Route::new(name.clone(), settings, self.metrics.route(&name.trigger, &name.sink));
        if let Some(retired) = retired {
            let counted = retired.queued() + retired.route.counted_ahead.load(Relaxed);
            route.counted_ahead.store(counted, Relaxed);
        }
        let halt = self
            .halts
            .entry(name.trigger.clone())
            .or_insert_with(|| Halt::new(self.metrics.trigger_halted(&name.trigger)));
        RunningRoute::start(route, &self.room, sink_handle, &self.storage.dead_letters, halt)
    }

    /// Returns the progress to keep for each of the `saved` routes, which do not run, or `None` for a route
    /// to forget. Warns of each new orphan.
    pub fn orphans(
        &mut self,
        saved: BTreeMap<RouteName, RouteProgress>,
        extent: JournalExtent,
    ) -> Vec<(RouteName, Option<RouteProgress>)> {
        let mut orphans = Vec::new();
        let mut kept = BTreeSet::new();
        for (name, progress) in saved {
            let progress = resume::orphaned(&name, progress, extent);
            if progress.is_some() {
                kept.insert(name.clone());
            }
            orphans.push((name, progress));
        }
        for RouteName { trigger, sink } in kept.difference(&self.orphans) {
            warn!(
                trigger,
                sink,
                "a trigger or sink with a backlog is no longer configured; restore its name to have that delivered"
            );
        }
        self.storage.metrics.orphans.set(kept.len() as i64);
        self.orphans = kept;
        orphans
    }

    /// Moves all senders forward to a phase. A sender in a later phase stays there.
    pub fn enter(&self, phase: Phase) {
        for running in self.running.values() {
            running.phase.send_modify(|current| *current = phase.max(*current));
        }
    }

    /// Waits for the sends in flight, and begins no others.
    pub async fn finish_sends(&mut self) {
        self.enter(Phase::Closing);
        for running in self.running.values_mut() {
            running.ended().await;
        }
    }

    /// Ends all senders at once, and cuts off the sends in flight.
    pub async fn cancel_sends(&mut self) {
        for running in self.running.values_mut() {
            running.senders.shutdown().await;
        }
    }
}

/// Returns a route's trigger, if that is configured and has the route's sink.
fn configured_trigger<'a>(config: &'a Config, name: &RouteName) -> Option<&'a Trigger> {
    config.triggers.get(&name.trigger).filter(|trigger| trigger.sinks.contains(&name.sink))
}

/// Returns a route's settings from the configuration, or `None` unless the trigger has that sink.
pub fn configured_settings(config: &Config, name: &RouteName) -> Option<RouteSettings> {
    let trigger = configured_trigger(config, name)?;
    let &SinkSettings { encoder, precision, .. } = config.sinks.get(&name.sink)?;
    Some(RouteSettings {
        queues: trigger.queues,
        encoder,
        precision,
        stop_if_exception: trigger.stop_if_exception,
    })
}

/// Fits a route's saved progress to its trigger as configured now, and to its number of queues.
fn resumed_progress(
    config: &Config,
    name: &RouteName,
    saved: Option<RouteProgress>,
    queues: usize,
    extent: JournalExtent,
) -> RouteProgress {
    let trigger = configured_trigger(config, name);
    let forwarding = trigger.filter(|trigger| trigger.only_forwards() && !trigger.logic.is_stopped());
    let selector = forwarding.map(|trigger| &trigger.selector);
    let mut progress = resume::configured(name, saved, selector, queues, extent);
    if let Some(trigger) = trigger {
        progress.takes_outputs |= !trigger.only_forwards();
        progress.outputs_until = None;
    }
    progress
}

/// Returns the routes that are to run, with their settings: the configured routes and the leftovers.
///
/// A leftover delivers the outputs of a trigger that is gone, such as the resolution of its alerts, while their
/// sink remains. For a route that can get no more outputs, this notes in `saved` that they end at `head`.
fn wanted_routes(
    config: &Config,
    saved: &mut BTreeMap<RouteName, RouteProgress>,
    with_outputs: &BTreeSet<RouteName>,
    head: u64,
) -> BTreeMap<RouteName, RouteSettings> {
    let mut wanted = BTreeMap::new();
    for (name, progress) in saved.iter_mut().filter(|(_, progress)| progress.takes_outputs) {
        let until =
            if with_outputs.contains(name) { u64::MAX } else { *progress.outputs_until.get_or_insert(head) };
        let has_backlog = progress.queues.iter().any(|position| position.frame < until);
        if has_backlog && let Some(&SinkSettings { encoder, precision, .. }) = config.sinks.get(&name.sink) {
            let plain = RouteSettings::plain(QueueSettings::for_backlog(progress.queues.len()));
            wanted.insert(name.clone(), RouteSettings { encoder, precision, ..plain });
        }
    }
    for (trigger_name, trigger) in &config.triggers {
        for sink in &trigger.sinks {
            let name = RouteName { trigger: trigger_name.clone(), sink: sink.clone() };
            if let Some(settings) = configured_settings(config, &name) {
                wanted.insert(name, settings);
            }
        }
    }
    wanted
}
