//! A sink and its health, as all queues that lead to it share them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::SystemTime;

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tracing::{error, info, warn};

use super::memory::SinkMemory;
use super::route::Queue;
use crate::config::GRACE;
use crate::matching::PathSet;
use crate::metrics::{Health, SinkMetrics, Warning};
use crate::sink::{Encoder, Failure, Message, SenderThreads, Sink};
use crate::throttle::Throttle;

/// The senders' handle on one sink. It outlasts changes of the sink's settings, and tracks the sink's health.
pub struct SinkHandle {
    name: String,
    /// The sink as it is configured now, with the encoder that it has chosen.
    sink: RwLock<(Arc<dyn Sink>, Encoder)>,
    /// Wakes the senders that are sending or waiting to retry when the sink's settings change.
    pub settings_changed: Notify,
    /// The path of each trigger that leads here, if the sink applies deletes.
    pub trigger_paths: RwLock<BTreeMap<String, Arc<PathSet>>>,
    pub memory: SinkMemory,
    pub threads: SenderThreads,
    metrics: SinkMetrics,
    /// The limit on `refusals`, from `dead_letters.max_in_a_row`.
    max_refusals: AtomicUsize,
    /// Points dead-lettered since the sink last accepted one.
    refusals: AtomicUsize,
    /// How many queues' last sends failed. The sink is down while there are any.
    failing_queues: Mutex<usize>,
    /// Whether a failure has been logged, so that the recovery is to be logged too.
    failure_logged: AtomicBool,
    failure_logs: Throttle,
    refusal_logs: Throttle,
}

impl SinkHandle {
    pub fn new(
        name: &str,
        sink: Arc<dyn Sink>,
        encoder: Encoder,
        memory: SinkMemory,
        threads: SenderThreads,
        metrics: SinkMetrics,
    ) -> Self {
        metrics.health.set(Health::Up);
        Self {
            name: name.into(),
            sink: RwLock::new((sink, encoder)),
            settings_changed: Notify::new(),
            trigger_paths: RwLock::default(),
            memory,
            threads,
            metrics,
            max_refusals: AtomicUsize::new(0),
            refusals: AtomicUsize::new(0),
            failing_queues: Mutex::new(0),
            failure_logged: AtomicBool::new(false),
            failure_logs: Throttle::default(),
            refusal_logs: Throttle::default(),
        }
    }

    /// Replaces the sink for later sends. If its settings have changed, also resets the count of refusals and
    /// wakes the senders.
    pub fn update(&self, sink: Arc<dyn Sink>, encoder: Encoder, has_changed: bool, max_refusals: usize) {
        *self.sink.write() = (sink, encoder);
        self.max_refusals.store(max_refusals, Relaxed);
        if has_changed {
            self.refusals.store(0, Relaxed);
            self.settings_changed.notify_waiters();
        }
    }

    /// Returns the sink as it is configured now, to ask for its limits.
    pub fn current(&self) -> Arc<dyn Sink> {
        self.sink.read().0.clone()
    }

    pub fn encoder(&self) -> Encoder {
        self.sink.read().1
    }

    /// Returns the payload with which a refused message is stored as a dead letter.
    pub fn dead_letter(&self, message: &Message) -> Bytes {
        let (sink, encoder) = &*self.sink.read();
        if encoder.can_read(message.encoder) { sink.dead_letter(message) } else { message.json() }
    }

    /// Sends a trigger's message to the current sink. If the sink's settings change meanwhile, the send is given up
    /// after a grace period, since it may hang at a former address.
    pub async fn send(&self, trigger: &str, message: &mut Message) -> Result<(), Failure> {
        message.trigger_path = self.trigger_paths.read().get(trigger).cloned();
        let changed = self.settings_changed.notified();
        let (sink, encoder) = self.sink.read().clone();
        // A reload has changed the sink's type, and is about to give the route new queues.
        if !encoder.can_read(message.encoder) {
            return Err(Failure::retry("the sink's settings have changed"));
        }
        let is_outdated = async {
            changed.await;
            tokio::time::sleep(GRACE).await;
        };
        let outcome = tokio::select! {
            biased;
            outcome = sink.send(message) => outcome,
            () = is_outdated => Err(Failure::retry("the sink's settings have changed")),
        };
        // A lone point counts even if it failed, since the missing value may be why.
        if (outcome.is_ok() || message.points() == 1)
            && let Some((count, example)) = message.notes.get_mut().missing.take()
        {
            self.metrics.warnings.report(Warning::MissingPlaceholder, count, || example);
        }
        outcome
    }

    /// Records that the sink has accepted a queue's message.
    /// `received` is when the message's oldest point was read.
    pub fn accepted(&self, queue: &Queue, received: SystemTime) {
        self.clear_failure(queue);
        if !self.memory.is_failing.load(Relaxed) {
            let was_logged = self.failure_logged.swap(false, Relaxed);
            if was_logged {
                info!(sink = self.name, "the sink takes points again");
            }
        }
        self.refusals.store(0, Relaxed);
        self.metrics.latency.observe(received.elapsed().unwrap_or_default().as_secs_f64());
    }

    /// Whether the sink has refused few enough points in a row that another may be dead-lettered.
    pub fn may_dead_letter(&self) -> bool {
        self.refusals.load(Relaxed) < self.max_refusals.load(Relaxed)
    }

    /// Records and logs that a queue's point was stored as the dead letter `id`.
    pub fn dead_lettered(&self, queue: &Queue, id: u64, cause: &str) {
        let trigger = &queue.route.name.trigger;
        self.clear_failure(queue);
        self.refusals.fetch_add(1, Relaxed);
        self.metrics.last_error.set(cause);
        if self.refusal_logs.allows() {
            warn!(
                trigger,
                sink = self.name,
                id,
                cause,
                "a point was refused for good and is dead-lettered; `afterwrite dead-letters show {id}` prints it with any reason that the receiver gave"
            );
        }
    }

    /// Records and logs a queue's failed send, and reports the sink as down.
    pub fn queue_failed(&self, queue: &Queue, failure: &Failure) {
        queue.route.metrics.last_error.set(&format!("{}: {}", self.name, failure.cause()));
        self.metrics.last_error.set(failure.cause());
        self.set_failing(queue, true);
        if self.failure_logs.allows() {
            self.failure_logged.store(true, Relaxed);
            match failure {
                Failure::Retry { cause, .. } | Failure::HungUp { cause } => {
                    warn!(sink = self.name, cause, "a send failed; its points are kept");
                }
                Failure::Unsure { cause, .. } => error!(
                    sink = self.name,
                    cause,
                    "a sink needs fixing, or refuses a point; if that lasts, the point is dead-lettered, and `afterwrite dead-letters` gives the receiver's reason, which can quote data and so is not logged"
                ),
                other => error!(
                    sink = self.name,
                    cause = other.cause(),
                    "a sink needs fixing; its points are held"
                ),
            }
        }
    }

    /// Stops counting a queue as failing. The sink is up again once no queue fails.
    pub fn clear_failure(&self, queue: &Queue) {
        if queue.is_failing.load(Relaxed) {
            self.set_failing(queue, false);
        }
    }

    /// Stops counting a queue that has given up, whatever its sender still reports.
    pub fn forget_queue(&self, queue: &Queue) {
        self.set_failing(queue, false);
    }

    fn set_failing(&self, queue: &Queue, is_failing: bool) {
        // The lock keeps senders on different threads from setting the health out of turn.
        let mut failing_queues = self.failing_queues.lock();
        let is_failing = is_failing && !queue.given_up.load(Relaxed);
        if queue.is_failing.swap(is_failing, Relaxed) == is_failing {
            return;
        }
        *failing_queues = if is_failing { *failing_queues + 1 } else { *failing_queues - 1 };
        self.memory.is_failing.store(*failing_queues > 0, Relaxed);
        self.metrics.health.set(Health::up_if(*failing_queues == 0));
    }
}
