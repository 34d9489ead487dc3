//! A trigger and one of its sinks: the unit that has progress of its own.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::queue::{Offer, Queue};
use crate::bell::Bell;
use crate::config::QueueSettings;
use crate::metrics::RouteMetrics;
use crate::model::{Audience, Format, Precision, Style, Template};
use crate::store::{Position, RouteName};

/// A route for which any of this changes gets new lanes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RouteSettings {
    pub queues: QueueSettings,
    pub format: Format,
    /// The unit that its sink wants timestamps in.
    pub precision: Option<Precision>,
    pub stop_if_exception: bool,
}

impl RouteSettings {
    pub fn plain(queues: QueueSettings) -> Self {
        Self { queues, format: Format::default(), precision: None, stop_if_exception: false }
    }

    /// A backlog of points stays one, though its sink was changed to take alerts.
    pub fn style_for(&self, audience: &Audience, precision: Precision) -> Style {
        let has_alerts = matches!(audience, Audience::Sinks { alerts: true, .. });
        Style {
            format: if self.format == Format::Alerts && !has_alerts { Format::Points } else { self.format },
            precision,
            rescale: self.precision.filter(|wanted| *wanted != precision),
        }
    }
}

pub struct Route {
    pub name: RouteName,
    pub settings: RouteSettings,
    pub metrics: RouteMetrics,
    /// Points that its former lanes had counted as matched, and that these are yet to take again.
    pub counted_ahead: AtomicUsize,
}

impl Route {
    pub fn new(name: RouteName, settings: RouteSettings, metrics: RouteMetrics) -> Arc<Self> {
        Arc::new(Self { name, settings, metrics, counted_ahead: 0.into() })
    }

    pub fn lanes(self: &Arc<Self>, room: &RoomSignal) -> Vec<Arc<Lane>> {
        let lane = |_| Lane {
            number: 0.into(),
            route: self.clone(),
            queue: Mutex::new(Queue::new(self.settings.queues)),
            filled: Notify::new(),
            given_up: false.into(),
            is_failing: false.into(),
            room: room.clone(),
        };
        (0..self.settings.queues.number).map(lane).map(Arc::new).collect()
    }

    /// Only one thread at a time fills a route's lanes.
    pub fn count_matched(&self, points: usize) {
        let ahead = self.counted_ahead.load(Relaxed);
        self.counted_ahead.store(ahead.saturating_sub(points), Relaxed);
        self.metrics.matched.inc_by(points.saturating_sub(ahead) as u64);
    }
}

/// Which of `count` queues a device's points take. Saved progress relies on it, so it never changes.
pub fn queue_of(device_hash: u32, count: usize) -> usize {
    (device_hash as usize).checked_rem(count).unwrap_or(0)
}

pub fn device_hash(device: &str) -> u32 {
    crc32fast::hash(device.as_bytes())
}

/// One of a route's queues, as the dispatcher and its sender share it.
pub struct Lane {
    /// Its place among the dispatcher's lanes.
    pub number: AtomicUsize,
    pub route: Arc<Route>,
    pub queue: Mutex<Queue>,
    /// Wakes the sender for a first point or a full batch.
    pub filled: Notify,
    /// The sender has ended, and will deliver no more in this run.
    pub given_up: AtomicBool,
    /// Its last send failed.
    pub is_failing: AtomicBool,
    pub room: RoomSignal,
}

/// Tells the dispatcher which full lanes have room again.
#[derive(Clone)]
pub struct RoomSignal {
    pub lanes: mpsc::Sender<usize>,
    pub bell: Bell,
}

impl Lane {
    /// Returns how many bytes were queued, and where the lane became full, if it did.
    pub fn fill(&self, offer: &Offer<'_>, template: &mut Template) -> (usize, Option<Position>) {
        let mut queue = self.queue.lock();
        let (had, had_bytes, had_full_batch) = (queue.len(), queue.bytes(), queue.has_full_batch());
        let full_at = queue.fill(offer, template);
        self.route.count_matched(queue.len() - had);
        let bytes = queue.bytes() - had_bytes;
        let wakes_sender = queue.len() > had && (had == 0 || queue.has_full_batch() != had_full_batch);
        drop(queue);
        if wakes_sender {
            self.filled.notify_one();
        }
        (bytes, full_at)
    }

    /// Runs a change that takes points out, and that returns how many of them it dropped.
    pub fn release(&self, change: impl FnOnce(&mut Queue) -> usize) {
        let mut queue = self.queue.lock();
        self.route.metrics.dropped_journal_full.inc_by(change(&mut queue) as u64);
        if queue.take_room_signal() {
            drop(queue);
            let _dispatcher_gone = self.room.lanes.send(self.number.load(Relaxed));
            self.room.bell.ring();
        }
    }
}
