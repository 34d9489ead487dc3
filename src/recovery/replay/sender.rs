//! Delivers batches that no route takes from the journal, with a route's order, retries and dead letters.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use crate::codec::Template;
use crate::delivery::buffer::Offer;
use crate::delivery::route::{RoomSignal, Route, RouteSettings, device_hash, queue_of};
use crate::delivery::routes::RunningRoute;
use crate::delivery::sender::{Halt, Phase};
use crate::delivery::sink_handle::SinkHandle;
use crate::journal::FrameKind;
use crate::metrics::{Metrics, RouteMetrics};
use crate::model::{Batch, Precision};
use crate::notifier::Notifier;
use crate::store::{DeadLetters, Position, RouteName};

/// The longest that one push waits for room in a full queue.
const MAX_WAIT_FOR_ROOM: Duration = Duration::from_millis(100);

/// A route of its own to one sink, whose queues a replay fills in place of the dispatcher.
pub struct ReplaySender {
    running: RunningRoute,
    /// Notified when a full queue has room again.
    has_room: Notifier,
    template: Template,
}

impl ReplaySender {
    /// Starts the queues and their senders.
    /// They have metrics of their own, so that the live route's still add up.
    pub fn start(
        name: RouteName,
        settings: RouteSettings,
        sink_handle: &Arc<SinkHandle>,
        dead_letters: &DeadLetters,
    ) -> Self {
        let room = RoomSignal { queues: mpsc::channel().0, notifier: Notifier::default() };
        let metrics = Metrics::default();
        let route =
            Route::new(name, RouteSettings { stop_if_exception: false, ..settings }, metrics.route("", ""));
        let halt = Halt::new(metrics.trigger_halted(""));
        let running = RunningRoute::start(route, &room, sink_handle, dead_letters, &halt);
        Self { running, has_room: room.notifier, template: Template::default() }
    }

    pub fn metrics(&self) -> &RouteMetrics {
        &self.running.route.metrics
    }

    /// Queues the columns from a cell on. If the queue fills, waits briefly for room and returns the cell to
    /// go on from.
    pub fn push(
        &mut self,
        batch: &Batch<'_>,
        columns: &[u32],
        precision: Precision,
        cell: u32,
    ) -> Option<u32> {
        let RunningRoute { route, queues, .. } = &self.running;
        let queue = queues.get(queue_of(device_hash(batch), queues.len()))?;
        self.template.style = route.settings.style_for(&FrameKind::Input, precision);
        let offer = Offer {
            batch,
            columns,
            from: Position { cell, ..Position::default() },
            received: SystemTime::now(),
            now: Instant::now(),
            lease: None,
        };
        let full_at = queue.fill(&offer, &mut self.template).full_at?;
        self.has_room.wait(MAX_WAIT_FOR_ROOM);
        Some(full_at.cell)
    }

    /// Tells the senders that no more points will come. Returns whether all points are settled.
    pub fn flush(&self) -> bool {
        self.running.phase.send_if_modified(|phase| {
            let is_modified = *phase != Phase::Flushing;
            *phase = Phase::Flushing;
            is_modified
        });
        self.running.queued() == 0
    }
}
