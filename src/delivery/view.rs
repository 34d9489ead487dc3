//! Tells a commit to Kafka how far delivery has come.

use std::collections::BTreeSet;
use std::sync::Weak;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::dispatcher::Dispatcher;
use crate::lease::{DeliveryProgress, DeliveryView};

/// Gives leases access to the dispatcher, until delivery has ended.
pub struct DispatcherView(pub Weak<Mutex<Dispatcher>>);

impl DeliveryView for DispatcherView {
    fn progress(&self, triggers: &BTreeSet<String>) -> DeliveryProgress {
        let Some(dispatcher) = self.0.upgrade() else {
            return DeliveryProgress { settled_before: 0, failing_sink: None };
        };
        let dispatcher = dispatcher.lock();
        let mut progress = DeliveryProgress { settled_before: u64::MAX, failing_sink: None };
        for (number, queue) in dispatcher.queues.iter().enumerate() {
            if triggers.contains(&queue.route.name.trigger) {
                progress.settled_before =
                    progress.settled_before.min(dispatcher.restart_position(number).frame);
                if queue.is_failing.load(Relaxed) || queue.given_up.load(Relaxed) {
                    progress.failing_sink.get_or_insert_with(|| queue.route.name.sink.clone());
                }
            }
        }
        progress
    }

    fn flush(&self, triggers: &BTreeSet<String>) {
        let Some(dispatcher) = self.0.upgrade() else { return };
        for queue in
            dispatcher.lock().queues.iter().filter(|queue| triggers.contains(&queue.route.name.trigger))
        {
            if queue.buffer.lock().flush() {
                queue.filled.notify_one();
            }
        }
    }
}
