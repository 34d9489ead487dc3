//! Measures how far triggers and sinks are behind. That is done when somebody asks, and not for each point.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use crate::delivery::dispatcher::{Dispatcher, ResumedRoute};
use crate::engine::Cursors;
use crate::journal::Lag;
use crate::sink::AnswerWait;
use crate::storage::Storage;

/// Measures lags without waiting for a change of the configuration to end.
#[derive(Clone)]
pub struct LagMeter {
    pub(super) dispatcher: Arc<Mutex<Dispatcher>>,
    pub(super) cursors: Cursors,
    pub(super) storage: Storage,
    /// The bytes after the oldest undelivered point that are known to be delivered.
    pub(super) reclaimable: Arc<AtomicU64>,
}

impl LagMeter {
    /// Returns each trigger's greatest lag, and sets the gauges for queues, lags and the backlog.
    pub fn measure(&self) -> BTreeMap<String, Lag> {
        let cursors = self.cursors.all();
        let head = self.storage.journal.head();
        let mut lags = BTreeMap::new();
        let mut backlog = 0;
        for cursor in cursors {
            backlog = backlog.max(cursor.measure(head, &mut |trigger, lag| raise(&mut lags, trigger, lag)));
        }
        let of_logic = lags.clone();
        for (ResumedRoute { route, queues, .. }, progress) in self.dispatcher.lock().progress() {
            let mut age = of_logic.get(&route.name.trigger).map(|lag| lag.age).unwrap_or_default();
            let mut depth = 0;
            let mut unanswered = Duration::ZERO;
            for queue in queues {
                let buffer = queue.buffer.lock();
                depth += buffer.len();
                unanswered =
                    unanswered.max(buffer.sending.as_ref().map(AnswerWait::elapsed).unwrap_or_default());
                let waited = buffer.waiting_since().and_then(|received| received.elapsed().ok());
                age = age.max(waited.unwrap_or_default());
            }
            let bytes = progress.queues.iter().map(|at| head.saturating_sub(at.frame)).max().unwrap_or(0);
            route.metrics.queue_depth.set(depth as i64);
            route.metrics.lag_seconds.set(age.as_secs_f64());
            route.metrics.unanswered_seconds.set(unanswered.as_secs_f64());
            route.metrics.lag_bytes.set(bytes as i64);
            raise(&mut lags, &route.name.trigger, Lag { age, bytes });
            backlog = backlog.max(bytes);
        }
        let size = self.storage.journal.size_from(head.saturating_sub(backlog));
        self.storage.metrics.backlog.set(size.saturating_sub(self.reclaimable.load(Relaxed)) as i64);
        lags
    }
}

/// Raises a trigger's lag to that of one of its parts.
fn raise(lags: &mut BTreeMap<String, Lag>, trigger: &str, part: Lag) {
    let greatest = lags.entry(trigger.into()).or_default();
    greatest.age = greatest.age.max(part.age);
    greatest.bytes = greatest.bytes.max(part.bytes);
}
