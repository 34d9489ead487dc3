//! A route and its queues. A route is a trigger and one of its sinks, and has progress of its own.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::buffer::{Offer, QueueBuffer};
use super::memory::SinkMemory;
use crate::codec::{Format, Style, Template};
use crate::config::QueueSettings;
use crate::journal::FrameKind;
use crate::metrics::{RouteMetrics, Warning};
use crate::model::{Batch, Precision};
use crate::notifier::Notifier;
use crate::sink::{Encoder, SinkSettings};
use crate::store::{Position, RouteName};
use crate::trace::StepKind;

/// The settings of one route. The route gets new queues when any of them changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RouteSettings {
    pub queues: QueueSettings,
    pub encoder: Encoder,
    /// The unit that the sink wants timestamps in.
    pub precision: Option<Precision>,
    pub stop_if_exception: bool,
}

impl RouteSettings {
    /// Returns settings with these queues, and defaults for the rest.
    pub fn plain(queues: QueueSettings) -> Self {
        Self { queues, encoder: Encoder::default(), precision: None, stop_if_exception: false }
    }

    /// Whether the sink takes points in the form in which this route queues them.
    pub fn fits(&self, sink: &SinkSettings) -> bool {
        sink.encoder == self.encoder && sink.precision == self.precision
    }

    /// Returns the style in which this route renders the points of a frame.
    /// A backlog of points is still rendered as points after its sink was changed to take alerts.
    pub fn style_for(&self, frame_kind: &FrameKind, precision: Precision) -> Style {
        let has_alerts = matches!(frame_kind, FrameKind::Output { alerts: true, .. });
        let format = self.encoder.json_format().unwrap_or_default();
        Style {
            format: if format == Format::Alerts && !has_alerts { Format::Points } else { format },
            precision,
            rescale: self.precision.filter(|wanted| *wanted != precision),
        }
    }
}

/// A trigger and one of its sinks, with the settings and metrics that the route's queues share.
pub struct Route {
    pub name: RouteName,
    pub settings: RouteSettings,
    pub metrics: RouteMetrics,
    /// How many points the route's former queues had counted as matched, and its new queues have yet to take
    /// again.
    pub counted_ahead: AtomicUsize,
}

impl Route {
    pub fn new(name: RouteName, settings: RouteSettings, metrics: RouteMetrics) -> Arc<Self> {
        Arc::new(Self { name, settings, metrics, counted_ahead: 0.into() })
    }

    /// Creates the route's queues, all empty.
    pub fn queues(self: &Arc<Self>, room: &RoomSignal, memory: &SinkMemory) -> Vec<Arc<Queue>> {
        let queue = |_| Queue {
            number: 0.into(),
            route: self.clone(),
            buffer: Mutex::new(QueueBuffer::new(self.settings.queues, self.settings.encoder)),
            filled: Notify::new(),
            given_up: false.into(),
            is_failing: false.into(),
            room: room.clone(),
            memory: memory.clone(),
        };
        (0..self.settings.queues.number).map(queue).map(Arc::new).collect()
    }

    /// Counts points as matched, except for those that former queues have counted.
    /// The update need not be atomic, because only one thread at a time fills a route's queues.
    pub fn count_matched(&self, points: usize) {
        let ahead = self.counted_ahead.load(Relaxed);
        self.counted_ahead.store(ahead.saturating_sub(points), Relaxed);
        self.metrics.matched.inc_by(points.saturating_sub(ahead) as u64);
    }
}

/// Returns which of `count` queues takes a device's points. Saved progress relies on this mapping, so it must
/// never change.
pub fn queue_of(device_hash: u32, count: usize) -> usize {
    (device_hash as usize).checked_rem(count).unwrap_or(0)
}

/// Returns the hash by which [`queue_of`] assigns a batch's device to a queue.
pub fn device_hash(batch: &Batch<'_>) -> u32 {
    crc32fast::hash(batch.device_bytes())
}

/// One of a route's queues, as the dispatcher and its sender share it.
pub struct Queue {
    /// The queue's index among the dispatcher's queues.
    pub number: AtomicUsize,
    pub route: Arc<Route>,
    pub buffer: Mutex<QueueBuffer>,
    /// Wakes the sender for a first point or a full batch.
    pub filled: Notify,
    /// Whether the sender has ended, and will deliver no more in this run.
    pub given_up: AtomicBool,
    /// Whether the queue's last send failed.
    pub is_failing: AtomicBool,
    pub room: RoomSignal,
    pub memory: SinkMemory,
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.buffer.get_mut().forget_memory(&self.memory);
    }
}

/// The result of offering a batch to a queue.
pub struct Filled {
    /// By how many bytes the queue grew.
    pub bytes: usize,
    /// Where the queue became full, if it did.
    pub full_at: Option<Position>,
    /// Whether the queue is empty, and can go on only once its sink has memory again.
    pub awaits_memory: bool,
}

/// Tells the dispatcher which full queues have room again.
#[derive(Clone)]
pub struct RoomSignal {
    /// Carries the numbers of those queues.
    pub queues: mpsc::Sender<usize>,
    pub notifier: Notifier,
}

impl Queue {
    /// Queues as many of the offered points as there is room for, and wakes the sender if it has new work.
    pub fn fill(&self, offer: &Offer<'_>, template: &mut Template) -> Filled {
        let mut buffer = self.buffer.lock();
        let len_before = buffer.len();
        let size_before = buffer.size();
        let had_full_batch = buffer.has_full_batch();
        let full_at = buffer.fill(offer, self.memory.room(), template);
        buffer.record_memory(&self.memory);
        let added = buffer.len() - len_before;
        if let Some(unit) = template.style.rescale
            && offer.from.cell == 0
            && added > 0
        {
            let merged = buffer.count_merged_rows(offer.batch, template.style.precision, unit);
            if merged > 0 {
                let warnings = &self.route.metrics.sink_warnings;
                warnings.report(Warning::SameTimestamp, merged, || offer.batch.device().into());
            }
        }
        self.route.count_matched(added);
        if self.route.metrics.tracer.is_active() {
            buffer.trace_from(len_before, &self.route, offer.batch, template.style.precision);
        }
        let filled =
            Filled { bytes: buffer.size() - size_before, full_at, awaits_memory: buffer.awaits_memory() };
        let wakes_sender = added > 0 && (len_before == 0 || buffer.has_full_batch() != had_full_batch);
        drop(buffer);
        if wakes_sender {
            self.filled.notify_one();
        }
        filled
    }

    /// Closes the queue, because its sender has ended and will deliver no more in this run.
    pub fn give_up(&self) {
        let mut buffer = self.buffer.lock();
        buffer.close();
        buffer.record_memory(&self.memory);
        self.given_up.store(true, Relaxed);
    }

    /// Gives the queue's memory back if it is empty.
    pub fn shrink_if_idle(&self) {
        let mut buffer = self.buffer.lock();
        buffer.shrink_if_idle();
        buffer.record_memory(&self.memory);
    }

    /// Runs a change that takes points out of the buffer, and tells the dispatcher if a full queue has room
    /// again.
    /// `change` returns how many points it dropped undelivered.
    pub fn release(&self, change: impl FnOnce(&mut QueueBuffer) -> usize) {
        let mut buffer = self.buffer.lock();
        let size_before = buffer.size();
        let dropped = change(&mut buffer);
        self.route.metrics.dropped_journal_full.inc_by(dropped as u64);
        let why = || match dropped {
            0 => "the point's partition has moved, and its next owner delivers the point".into(),
            _ => {
                format!("the journal is full, so the point is dropped for the sink {}", self.route.name.sink)
            }
        };
        buffer.traced.settle(&self.route, 0, StepKind::Dropped, why, None);
        buffer.record_memory(&self.memory);
        let may_have_room = buffer.size() < size_before || size_before == 0;
        if may_have_room && buffer.take_room_signal() {
            drop(buffer);
            // The send fails only if there is no dispatcher to tell.
            let _ = self.room.queues.send(self.number.load(Relaxed));
            self.room.notifier.notify();
        }
    }
}
