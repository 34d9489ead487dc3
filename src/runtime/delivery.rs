//! Wires the journal to the sinks: routes, lanes, senders, and the dispatcher's and keeper's threads.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Context;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::error;

use super::Storage;
use super::dispatcher::{Dispatcher, Resumed, Step};
use super::engine::Cursor;
use super::keeper::Keeper;
use super::resume::{self, Extent};
use super::route::{Lane, RoomSignal, Route};
use super::sender::{Halt, Phase, Sender};
use super::target::Target;
use crate::bell::Bell;
use crate::config::{Config, QueueSettings};
use crate::journal::Journal;
use crate::metrics::{JournalMetrics, Metrics};
use crate::sink::{SinkSettings, Sinks};
use crate::store::{Progress, RouteName};
use crate::throttle::Throttle;

const READ_RETRY: Duration = Duration::from_secs(1);
const IDLE_WAIT: Duration = Duration::from_secs(3600);
const DRAIN_POLL: Duration = Duration::from_millis(5);

pub struct Delivery {
    pub state: DeliveryState,
    phase: watch::Sender<Phase>,
    senders: JoinSet<()>,
    stop_threads: CancellationToken,
    bells: [Bell; 2],
    dispatching: JoinHandle<()>,
    keeping: JoinHandle<Keeper>,
}

/// A view for those who ask how far delivery has come.
#[derive(Clone)]
pub struct DeliveryState {
    dispatcher: Arc<Mutex<Dispatcher>>,
    lanes: Arc<[Arc<Lane>]>,
    cursors: Vec<Arc<Cursor>>,
    journal: Journal,
    journal_metrics: JournalMetrics,
}

impl Delivery {
    /// Saves each route's starting point before it returns, so sources may start then.
    ///
    /// `fed_routes` are those for which triggers' logic may yet have outputs, and `cursors` are that logic's.
    pub fn start(
        config: &Config,
        sinks: &Sinks,
        fed_routes: &BTreeSet<RouteName>,
        cursors: Vec<Arc<Cursor>>,
        storage: &Storage,
        metrics: &Metrics,
    ) -> anyhow::Result<Self> {
        storage.store.keep_alerts_of(|sink| sinks.contains_key(sink))?;
        sinks.iter().try_for_each(|(name, sink)| sink.start(name, &storage.store, metrics))?;
        let (routes, dispatcher_bell) =
            (resume_routes(config, fed_routes, storage, metrics)?, storage.bell_for_new_frames());
        let (have_room, room_signals) = mpsc::channel();
        let room = RoomSignal { lanes: have_room, bell: dispatcher_bell.clone() };
        let lanes: Vec<_> = routes
            .iter()
            .flat_map(|Resumed { route, .. }| {
                route.lanes.clone().map(|number| Lane::new(number, route, &room))
            })
            .collect();
        let phase = watch::Sender::new(Phase::Running);
        let senders = spawn_senders(config, sinks, &lanes, storage, metrics, &phase)?;

        let dispatcher = Arc::new(Mutex::new(Dispatcher::new(
            storage.journal.clone(),
            routes,
            lanes.clone(),
            room_signals,
        )));
        let mut keeper = Keeper::new(
            dispatcher.clone(),
            cursors.clone(),
            storage.journal.clone(),
            storage.store.clone(),
            config.general.journal.clone(),
        );
        let stop_threads = CancellationToken::new();
        let (shared, bell, stop) = (dispatcher.clone(), dispatcher_bell.clone(), stop_threads.clone());
        let dispatching = std::thread::Builder::new()
            .name("dispatcher".into())
            .spawn(move || dispatch(&shared, &bell, &stop))?;
        let (bell, stop) = (storage.keeper_bell.clone(), stop_threads.clone());
        let keeping = std::thread::Builder::new().name("keeper".into()).spawn(move || {
            while !stop.is_cancelled() {
                bell.wait(keeper.round());
            }
            keeper
        })?;
        let state = DeliveryState {
            dispatcher,
            lanes: lanes.into(),
            cursors,
            journal: storage.journal.clone(),
            journal_metrics: storage.metrics.clone(),
        };
        let bells = [dispatcher_bell.clone(), storage.keeper_bell.clone()];
        Ok(Self { state, phase, senders, stop_threads, bells, dispatching, keeping })
    }

    /// Enters a phase, and waits until every lane is through with the journal or has given up.
    pub async fn drain(&self, phase: Phase) {
        self.phase.send_replace(phase);
        while self.state.unfinished().any(|lane| !lane.given_up.load(Relaxed)) {
            tokio::time::sleep(DRAIN_POLL).await;
        }
    }

    /// Waits for the sends in flight, and begins no others.
    pub async fn finish_sends(&mut self) {
        self.phase.send_replace(Phase::Closing);
        while self.senders.join_next().await.is_some() {}
    }

    /// Cancels what is still in flight, and saves the progress.
    pub async fn close(mut self) -> anyhow::Result<()> {
        self.senders.shutdown().await;
        self.stop_threads.cancel();
        self.bells.iter().for_each(Bell::ring);
        let keeper = self.dispatching.join().and(self.keeping.join());
        keeper.ok().context("a delivery thread failed")?.checkpoint()
    }
}

impl DeliveryState {
    /// The lanes that may still have points to deliver.
    pub fn unfinished(&self) -> impl Iterator<Item = &Lane> {
        let (head, dispatcher) = (self.journal.head(), self.dispatcher.lock());
        self.lanes
            .iter()
            .map(|lane| &**lane)
            .filter(move |lane| dispatcher.checkpoint(lane.number).frame < head)
    }

    /// Sets the gauges that are worked out when they are asked for.
    pub fn measure(&self) {
        let (dispatcher, head) = (self.dispatcher.lock(), self.journal.head());
        let mut backlog = self.cursors.iter().map(|cursor| cursor.measure(head)).max().unwrap_or(0);
        for (route, progress) in dispatcher.progress() {
            let (mut depth, mut age) = (0, Duration::ZERO);
            for lane in self.lanes.get(route.lanes.clone()).unwrap_or_default() {
                let queue = lane.queue.lock();
                depth += queue.len();
                age = age.max(
                    queue.oldest().and_then(|oldest| oldest.received.elapsed().ok()).unwrap_or_default(),
                );
            }
            let lag = progress.queues.iter().map(|at| head.saturating_sub(at.frame)).max().unwrap_or(0);
            route.metrics.queue_depth.set(depth as i64);
            route.metrics.lag_seconds.set(age.as_secs_f64());
            route.metrics.lag_bytes.set(lag as i64);
            backlog = backlog.max(lag);
        }
        self.journal_metrics.backlog.set(backlog as i64);
    }
}

fn resume_routes(
    config: &Config,
    fed_routes: &BTreeSet<RouteName>,
    storage: &Storage,
    metrics: &Metrics,
) -> anyhow::Result<Vec<Resumed>> {
    let extent = Extent { floor: storage.journal.floor(), head: storage.journal.head() };
    let mut saved = storage.store.progress()?;
    let mut wanted = BTreeMap::new();
    // Outputs for a trigger that is gone, such as the ends of its alerts, are delivered while their sink remains.
    for (name, progress) in saved.iter().filter(|(_, progress)| progress.takes_outputs) {
        if fed_routes.contains(name) || progress.queues.iter().any(|position| position.frame < extent.head) {
            wanted.insert(name.clone(), (None, QueueSettings::for_backlog(progress.queues.len())));
        }
    }
    for (name, trigger) in &config.triggers {
        let selector = trigger.only_forwards().then_some(&trigger.selector);
        wanted.extend(trigger.sinks.iter().map(|sink| {
            (RouteName { trigger: name.clone(), sink: sink.clone() }, (selector, trigger.queues))
        }));
    }
    let (mut routes, mut lanes) = (Vec::new(), 0..0);
    for (name, (selector, settings)) in wanted {
        let Some(&SinkSettings { format, precision, .. }) = config.sinks.get(&name.sink) else { continue };
        let progress = resume::configured(&name, saved.remove(&name), selector, settings.number, extent);
        lanes = lanes.end..lanes.end + settings.number;
        let metrics = metrics.route(&name.trigger, &name.sink);
        routes.push(Resumed {
            route: Arc::new(Route { name, settings, metrics, format, precision, lanes: lanes.clone() }),
            progress,
        });
    }
    let orphans: Vec<(_, Option<Progress>)> = saved
        .iter()
        .map(|(name, progress)| (name, resume::orphaned(name, progress.clone(), extent)))
        .collect();
    storage.metrics.orphans.set(orphans.iter().filter(|(_, kept)| kept.is_some()).count() as i64);
    let configured = routes.iter().map(|resumed| (&resumed.route.name, Some(&resumed.progress)));
    storage
        .store
        .save_progress(configured.chain(orphans.iter().map(|(name, kept)| (*name, kept.as_ref()))))?;
    Ok(routes)
}

fn spawn_senders(
    config: &Config,
    sinks: &Sinks,
    lanes: &[Arc<Lane>],
    storage: &Storage,
    metrics: &Metrics,
    phase: &watch::Sender<Phase>,
) -> anyhow::Result<JoinSet<()>> {
    let max_refusals = config.general.dead_letters.max_in_a_row.0;
    let targets = sinks.iter().map(|(name, sink)| {
        (name, Arc::new(Target::new(name, sink.clone(), max_refusals, metrics.sink(name))))
    });
    let (targets, mut halts): (BTreeMap<_, _>, _) = (targets.collect(), BTreeMap::new());
    let mut senders = JoinSet::new();
    for lane in lanes {
        let RouteName { trigger, sink } = &lane.route.name;
        let target = targets.get(sink).cloned().context("a route without its sink")?;
        let halt = halts.entry(trigger).or_insert_with(|| Halt {
            on_failure: config.triggers.get(trigger).is_some_and(|trigger| trigger.stop_if_exception),
            halted: CancellationToken::new(),
            gauge: metrics.trigger_halted(trigger),
        });
        let halt = halt.clone();
        senders.spawn(
            Sender {
                lane: lane.clone(),
                target,
                dead_letters: storage.dead_letters.clone(),
                halt,
                phase: phase.subscribe(),
            }
            .run(),
        );
    }
    Ok(senders)
}

fn dispatch(dispatcher: &Mutex<Dispatcher>, bell: &Bell, stop: &CancellationToken) {
    let failures = Throttle::default();
    while !stop.is_cancelled() {
        let step = dispatcher.lock().step();
        match step {
            Ok(Step::Worked) => {}
            Ok(Step::Idle(until)) => {
                bell.wait(until.map_or(IDLE_WAIT, |until| until.saturating_duration_since(Instant::now())))
            }
            Err(cause) => {
                if failures.allows() {
                    error!(%cause, "cannot read the journal; trying again");
                }
                bell.wait(READ_RETRY);
            }
        }
    }
}
