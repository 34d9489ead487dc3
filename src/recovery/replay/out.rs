//! Sends a replay's points to their sinks or, in a dry run, shows them.

use std::collections::BTreeMap;

use tokio_util::sync::CancellationToken;

use super::narrowing::Narrowing;
use super::sender::ReplaySender;
use super::{ReplayEvent, Replayed};
use crate::journal::FrameKind;
use crate::model::{Batch, Batches, Precision, batches};
use crate::trigger::Output;

/// The destination of a replay's points, which also counts its progress.
pub(super) struct ReplayOutput<'a> {
    /// The senders by sink, or `None` in a dry run.
    pub senders: Option<BTreeMap<String, ReplaySender>>,
    /// The sink that a BEFORE trigger's points go on to.
    pub store: &'a String,
    /// Set if the replay is for some of the trigger's series.
    pub narrowing: Option<Narrowing>,
    pub progress: Replayed,
    /// How many points the trigger's logic has failed on.
    pub logic_failed: u64,
    pub abort: &'a CancellationToken,
    /// Takes the events for the caller of the replay.
    pub show: &'a mut dyn FnMut(ReplayEvent<'_>),
}

impl ReplayOutput<'_> {
    /// Sends all columns of the batches in `bytes` to the sinks that the frame kind names, or else to
    /// `store`.
    pub fn send_all(&mut self, frame_kind: &FrameKind, precision: Precision, bytes: &[u8]) {
        let (sinks, alerts) = match frame_kind {
            FrameKind::Output { sinks, alerts, .. } => (sinks.as_slice(), *alerts),
            _ => (std::slice::from_ref(self.store), false),
        };
        for batch in batches(bytes) {
            self.send(sinks, &batch, &batch.all_columns(), precision, alerts);
        }
    }

    /// Sends some columns of a batch to each sink, and waits while a queue is full. Alerts are never sent.
    /// A dry run shows the points instead, alerts included.
    pub fn send(
        &mut self,
        sinks: &[String],
        batch: &Batch<'_>,
        columns: &[u32],
        precision: Precision,
        alerts: bool,
    ) {
        let picked = self.narrowing.as_mut().map(|narrowing| narrowing.pick(batch, columns));
        let columns = picked.as_deref().unwrap_or(columns);
        if columns.is_empty() {
            return;
        }
        for sink in sinks {
            if self.senders.is_none() {
                self.progress.points += batch.points_from(columns, 0) as u64;
                (self.show)(ReplayEvent::Points { sink, batch, columns, precision, alerts });
            } else if !alerts {
                self.queue_for_sink(sink, batch, columns, precision);
            }
        }
    }

    /// Queues the columns for one sink, if it has a sender.
    /// While the queue is full, reports progress and tries again, unless the replay is aborted.
    fn queue_for_sink(&mut self, sink: &str, batch: &Batch<'_>, columns: &[u32], precision: Precision) {
        let mut cell = 0;
        while let Some(senders) = &mut self.senders
            && let Some(sender) = senders.get_mut(sink)
            && let Some(next_cell) = sender.push(batch, columns, precision, cell)
            && !self.abort.is_cancelled()
        {
            cell = next_cell;
            self.report();
        }
    }

    /// Tells every sender that no more points will come. Returns whether all points are settled.
    pub fn flush(&self) -> bool {
        let Some(senders) = &self.senders else { return true };
        let mut is_settled = true;
        for sender in senders.values() {
            is_settled &= sender.flush();
        }
        is_settled
    }

    /// Updates the progress from the senders' metrics, and shows it.
    pub fn report(&mut self) {
        self.progress.failed = self.logic_failed;
        if let Some(senders) = &self.senders {
            let metrics = || senders.values().map(ReplaySender::metrics);
            self.progress.points = metrics().map(|metrics| metrics.delivered.get()).sum();
            self.progress.failed += metrics().map(|metrics| metrics.dead_lettered.get()).sum::<u64>();
            if let Some(latest) = metrics().filter_map(|metrics| metrics.last_error.get()).max() {
                self.progress.last_error = Some(latest);
            }
        }
        (self.show)(ReplayEvent::Progress(&self.progress));
    }
}

impl Output for ReplayOutput<'_> {
    fn output(&mut self, frame_kind: &FrameKind, precision: Precision, batches: &Batches) {
        self.send_all(frame_kind, precision, batches.as_bytes());
    }

    fn dead_letter(&mut self, _: &str, reason: String, precision: Precision, points: &Batches) {
        self.logic_failed += points.points() as u64;
        if self.senders.is_none() {
            (self.show)(ReplayEvent::Failed { reason: &reason, precision, points });
        }
        self.progress.last_error = Some(reason);
    }
}
