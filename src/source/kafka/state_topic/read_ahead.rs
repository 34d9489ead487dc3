//! Limits how far a source reads ahead of its triggers and sinks.
//!
//! A hand-over must deliver all that was read, so a backlog is better left in Kafka, where any worker can
//! take it. The limit is about a second's work. A barrier without leases measures that.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::lease::{Barrier, Leases};

/// The least and the most bytes of the journal that may be unsettled.
const MIN_WINDOW: u64 = 1 << 20;
const MAX_WINDOW: u64 = 64 << 20;
/// The window grows while the source waits less than this at a time, and shrinks while it waits longer.
const TARGET_WAIT: Duration = Duration::from_millis(500);
/// The longest that one trigger or sink holds the others back. After that, it is not waited for until it has
/// caught up.
const MAX_HOLD: Duration = Duration::from_secs(5);

/// A measurement of how long the journal up to `head` takes to be settled.
struct SettleTimer {
    barrier: Arc<Barrier>,
    head: u64,
    /// The offset before which the stages' outputs lie, once they have answered.
    end: Option<u64>,
    began: Instant,
    /// Since when the source has had to wait for this measurement to end.
    limiting_since: Option<Instant>,
}

/// Decides whether a source may read on, from how much of the journal is not yet settled.
pub struct ReadAhead {
    /// The journal's offset before which all of the source's points and outputs are known to be settled.
    settled: Option<u64>,
    /// The bytes of the journal that may be unsettled.
    window: u64,
    timer: Option<SettleTimer>,
    /// Whether a trigger or a sink is left behind.
    has_straggler: bool,
}

impl Default for ReadAhead {
    fn default() -> Self {
        Self { settled: None, window: MIN_WINDOW, timer: None, has_straggler: false }
    }
}

impl ReadAhead {
    /// Whether the source may read on, while the journal ends at `head`.
    pub fn allows(&mut self, leases: &Leases, source: &str, head: u64, is_for_before_stage: bool) -> bool {
        let unsettled = head.saturating_sub(*self.settled.get_or_insert(head));
        if unsettled < self.window / 2 {
            self.has_straggler &= self.timer.is_some();
            return true;
        }
        let is_limiting = unsettled > self.window && !self.has_straggler;
        let timer = self.timer.get_or_insert_with(|| SettleTimer {
            barrier: leases.post_barrier(source, Vec::new(), head, is_for_before_stage, false),
            head,
            end: None,
            began: Instant::now(),
            limiting_since: None,
        });
        if is_limiting {
            timer.limiting_since.get_or_insert_with(Instant::now);
        }
        if timer.end.is_none() {
            timer.end = timer.barrier.take_result().ok().map(|result| result.end);
        }
        // While the source waits, no further points come to fill a batch, so none should linger.
        let progress = leases.delivery_progress(source, is_limiting);
        if progress.as_ref().zip(timer.end).is_some_and(|(progress, end)| progress.settled_before >= end) {
            if let Some(since) = timer.limiting_since {
                let factor = TARGET_WAIT.div_duration_f64(since.elapsed()).min(4.0);
                self.window = ((self.window as f64 * factor) as u64).clamp(MIN_WINDOW, MAX_WINDOW);
            }
            self.has_straggler &= timer.began.elapsed() > TARGET_WAIT;
            self.settled = Some(timer.head);
            self.timer = None;
        } else if timer.barrier.is_stuck()
            || progress.is_some_and(|progress| progress.failing_sink.is_some())
            || timer.limiting_since.is_some_and(|since| since.elapsed() > MAX_HOLD)
        {
            self.has_straggler = true;
        }
        !is_limiting
    }
}
