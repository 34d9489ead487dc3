//! Runs a trigger's logic anew over points of the past.

use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use crate::journal::Tick;
use crate::model::{Micros, Watermark, batches};
use crate::trigger::{Arrival, Output, Stage};

/// How often the stage's changes are taken and discarded, to free their memory.
/// A stage remembers each key that has changed, evicted ones too, until its changes are taken.
const FORGET_INTERVAL: Duration = Duration::from_secs(1);

/// A stage that runs over past points for a replay or a backfill. Its timers go off as if the sources had
/// never been down.
pub(super) struct Rerun {
    stage: Stage,
    /// The time from the first frame to the last timer that went off. `None` before the first frame.
    watermark: Option<Watermark>,
    /// A source that the stage reads, under whose name the ticks carry the watermark.
    source: String,
    /// When the stage's changes are next discarded.
    forget_due: Instant,
    abort: CancellationToken,
}

impl Rerun {
    pub fn new(stage: Stage, abort: &CancellationToken) -> Self {
        Self {
            source: stage.definition.a_source().into(),
            stage,
            watermark: None,
            forget_due: Instant::now() + FORGET_INTERVAL,
            abort: abort.clone(),
        }
    }

    /// Fails if the stage can no longer be run, unless the rerun was aborted.
    pub fn check(&self) -> anyhow::Result<()> {
        if let Some(problem) = self.stage.failure()
            && !self.abort.is_cancelled()
        {
            let logic = if self.stage.definition.has_script() { "script" } else { "trigger" };
            anyhow::bail!("the {logic} cannot be run: {problem}");
        }
        Ok(())
    }

    /// Fires the timers that were due when some batches arrived, and then gives those to the stage.
    /// The first call starts the stage.
    pub fn take(&mut self, arrival: Arrival, batch_bytes: &[u8], out: &mut dyn Output) {
        if self.watermark.is_none() {
            self.watermark = Some(Watermark { since: arrival.clock, until: arrival.clock });
            self.stage.start(arrival, out);
        }
        self.wait_until(arrival.clock, out);
        for batch in batches(batch_bytes) {
            self.stage.take(&batch, arrival, out);
        }
        self.stage.flush(out);
        let began = Instant::now();
        if began >= self.forget_due {
            self.stage.take_changes();
            self.forget_due = Instant::now() + FORGET_INTERVAL.max(10 * began.elapsed());
        }
    }

    /// See [`Stage::keep_followed`].
    pub fn keep_followed(&mut self, arrival: Arrival, batch_bytes: &[u8]) {
        for batch in batches(batch_bytes) {
            self.stage.keep_followed(&batch, arrival);
        }
    }

    /// Says that the series so far have no further points before `until`, which is in nanoseconds.
    pub fn end_series(&mut self, until: i128, clock: Micros, out: &mut dyn Output) {
        self.stage.end_series(until, clock, out);
    }

    /// Advances the stage's time to `clock`, with one tick for each timer that is due by then. Does not
    /// sleep.
    pub fn wait_until(&mut self, clock: Micros, out: &mut dyn Output) {
        while let Some(due) = self.stage.next_due()
            && let Some(watermark) = &mut self.watermark
            && due <= clock
            && !self.abort.is_cancelled()
        {
            watermark.until = watermark.until.max(due);
            self.stage.tick(&Tick::from([(self.source.clone(), (*watermark).into())]), out);
        }
    }
}
