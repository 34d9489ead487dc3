//! Ends a run in order: sources, then triggers' logic, then delivery.

use tokio::runtime::Handle;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::Topology;
use crate::delivery::sender::Phase;

impl Topology {
    /// Waits until the sources have ended, and all their points are delivered or their trigger has halted.
    pub async fn caught_up(&mut self) {
        self.drain(Phase::Flushing).await;
    }

    async fn drain(&mut self, phase: Phase) {
        self.sources.ended().await;
        self.engine.catch_up().await;
        self.delivery.drain(phase).await;
    }

    /// Stops by the `deadline`, or as soon as `hurry` is cancelled, and then saves the progress.
    /// Returns whether all was delivered.
    pub fn stop(mut self, deadline: Instant, hurry: &CancellationToken) -> anyhow::Result<bool> {
        let runtime = Handle::current();
        // Partitions are handed over within the first half of the time, while stages and senders still run.
        let handover_deadline = Instant::now() + deadline.duration_since(Instant::now()) * 2 / 5;
        self.storage.leases.set_stop_deadline(handover_deadline.into_std());
        self.sources.stop();
        let finished = runtime
            .block_on(async { timeout_at(deadline, hurry.run_until_cancelled(self.finish(deadline))).await });
        if !matches!(finished, Ok(Some(()))) {
            warn!(
                "shutdown_timeout has passed, or a second signal has come; sends still in flight will be made again at the next start"
            );
        }
        runtime.block_on(self.delivery.routes.cancel_sends());
        drop(self.engine);
        self.storage.journal.close();
        let behind = self.delivery.close()?;
        self.retention.close()?;
        for route in &behind {
            warn!(
                trigger = route.trigger,
                sink = route.sink,
                "stopped with a backlog, which waits in the journal until the next start"
            );
        }
        Ok(behind.is_empty())
    }

    /// Gives the first half of the time to the sources and the backlog. The second is only for sends in
    /// flight, since one that is cut off may be delivered twice.
    async fn finish(&mut self, deadline: Instant) {
        let half_time = Instant::now() + deadline.duration_since(Instant::now()) / 2;
        let _ = timeout_at(half_time, self.drain(Phase::Draining)).await;
        let _waiver = self.storage.journal.waive_size_for_outputs();
        tokio::join!(self.delivery.routes.finish_sends(), self.engine.halt());
    }
}
