//! Runs a trigger's logic anew over frames of the past.

use super::out::Out;
use crate::journal::Frame;
use crate::model::{Heard, Micros, Tick, batches};
use crate::runtime::arrival_of;
use crate::trigger::Stage;

/// Its timers go off as if the sources had never been down.
pub(super) struct Rerun {
    stage: Stage,
    heard: Option<Heard>,
    source: String,
}

impl Rerun {
    pub fn new(stage: Stage) -> Self {
        Self { stage, heard: None, source: String::new() }
    }

    pub fn take(&mut self, frame: &Frame, out: &mut Out<'_>) {
        let arrival = arrival_of(frame);
        if self.heard.is_none() {
            (self.heard, self.source) =
                (Some(Heard { since: arrival.clock, until: arrival.clock }), frame.source.clone());
            self.stage.start(arrival, out);
        }
        self.wait_until(arrival.clock, out);
        batches(frame.batch_bytes()).for_each(|batch| self.stage.take(&batch, arrival, out));
        self.stage.flush(out);
    }

    pub fn wait_until(&mut self, clock: Micros, out: &mut Out<'_>) {
        while let Some((heard, due)) = self
            .heard
            .as_mut()
            .zip(self.stage.next_due())
            .filter(|(_, due)| *due <= clock && !out.abort.is_cancelled())
        {
            heard.until = heard.until.max(due);
            self.stage.tick(&Tick::from([(self.source.clone(), (*heard).into())]), out);
        }
    }
}
