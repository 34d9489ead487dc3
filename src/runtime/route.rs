//! A trigger and one of its sinks: the unit that has progress of its own.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::queue::Queue;
use crate::bell::Bell;
use crate::config::QueueSettings;
use crate::journal::Frame;
use crate::metrics::RouteMetrics;
use crate::model::{Audience, Format, Precision, Style};
use crate::store::RouteName;

pub struct Route {
    pub name: RouteName,
    pub settings: QueueSettings,
    pub metrics: RouteMetrics,
    pub format: Format,
    /// The unit that its sink wants timestamps in.
    pub precision: Option<Precision>,
    /// Its lanes' numbers among those of all routes.
    pub lanes: Range<usize>,
}

impl Route {
    /// A backlog of points stays one, though its sink was changed to take alerts.
    pub fn style_for(&self, frame: &Frame) -> Style {
        let has_alerts = matches!(frame.audience, Audience::Sinks { alerts: true, .. });
        Style {
            format: if self.format == Format::Alerts && !has_alerts { Format::Points } else { self.format },
            rescale: self.precision.map(|wanted| (frame.precision, wanted)).filter(|(from, to)| from != to),
        }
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
    pub number: usize,
    pub route: Arc<Route>,
    pub queue: Mutex<Queue>,
    /// Wakes the sender for a first point or a full batch.
    pub filled: Notify,
    /// The sender has ended, and will deliver no more in this run.
    pub given_up: AtomicBool,
    pub room: RoomSignal,
}

/// Tells the dispatcher which full lanes have room again.
#[derive(Clone)]
pub struct RoomSignal {
    pub lanes: mpsc::Sender<usize>,
    pub bell: Bell,
}

impl Lane {
    pub fn new(number: usize, route: &Arc<Route>, room: &RoomSignal) -> Arc<Self> {
        Arc::new(Self {
            number,
            route: route.clone(),
            queue: Mutex::new(Queue::new(route.settings)),
            filled: Notify::new(),
            given_up: false.into(),
            room: room.clone(),
        })
    }

    /// Runs a change that takes points out, and that returns how many of them it dropped.
    pub fn release(&self, change: impl FnOnce(&mut Queue) -> usize) {
        let mut queue = self.queue.lock();
        self.route.metrics.dropped_journal_full.inc_by(change(&mut queue) as u64);
        if queue.take_room_signal() {
            drop(queue);
            let _dispatcher_gone = self.room.lanes.send(self.number);
            self.room.bell.ring();
        }
    }
}
