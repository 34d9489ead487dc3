//! A sink and its health, as all lanes that lead to it share them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::SystemTime;

use tracing::{error, info, warn};

use crate::metrics::SinkMetrics;
use crate::sink::{Failure, Sink};
use crate::throttle::Throttle;

pub struct Target {
    name: String,
    pub sink: Arc<dyn Sink>,
    metrics: SinkMetrics,
    max_refusals: usize,
    /// Points dead-lettered since the sink last accepted one.
    refusals: AtomicUsize,
    failing_lanes: AtomicUsize,
    failure_logged: AtomicBool,
    failure_logs: Throttle,
    refusal_logs: Throttle,
}

impl Target {
    pub fn new(name: &str, sink: Arc<dyn Sink>, max_refusals: usize, metrics: SinkMetrics) -> Self {
        metrics.up.set(1);
        let (refusals, failing_lanes, failure_logged, failure_logs, refusal_logs) = Default::default();
        Self {
            name: name.into(),
            sink,
            metrics,
            max_refusals,
            refusals,
            failing_lanes,
            failure_logged,
            failure_logs,
            refusal_logs,
        }
    }

    /// `received` is when the message's oldest point was read.
    pub fn accepted(&self, received: SystemTime) {
        self.refusals.store(0, Relaxed);
        self.metrics.latency.observe(received.elapsed().unwrap_or_default().as_secs_f64());
    }

    pub fn may_dead_letter(&self) -> bool {
        self.refusals.load(Relaxed) < self.max_refusals
    }

    pub fn dead_lettered(&self, trigger: &str, id: u64, cause: &str) {
        self.refusals.fetch_add(1, Relaxed);
        if self.refusal_logs.allows() {
            warn!(trigger, sink = self.name, id, cause, "a point was refused for good and is dead-lettered");
        }
    }

    pub fn lane_failed(&self, failure: &Failure, was_healthy: bool) {
        self.failing_lanes.fetch_add(was_healthy.into(), Relaxed);
        self.metrics.up.set(0);
        if self.failure_logs.allows() {
            self.failure_logged.store(true, Relaxed);
            match failure {
                Failure::Retry { cause, .. } => {
                    warn!(sink = self.name, cause, "a send failed; its points are kept")
                }
                other => error!(
                    sink = self.name,
                    cause = other.cause(),
                    "a sink needs fixing; its points are held"
                ),
            }
        }
    }

    pub fn lane_recovered(&self) {
        if self.failing_lanes.fetch_sub(1, Relaxed) == 1 {
            self.metrics.up.set(1);
            if self.failure_logged.swap(false, Relaxed) {
                info!(sink = self.name, "the sink takes points again");
            }
        }
    }
}
