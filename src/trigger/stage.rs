//! A stage: one AFTER trigger, or a source's BEFORE triggers, as the rest of the process sees them.
//!
//! A stage with a script runs in a child process. Any other stage runs in this process.

use super::chain::{Chain, StageCommand};
use super::output::DiscardingOutput;
use super::process::RemoteChain;
use super::script::Calls;
use super::{Arrival, Output, StageContext, StageDefinition};
use crate::journal::{SourceSnapshot, Tick};
use crate::metrics::AlertPart;
use crate::model::{Assignment, Batch, Micros, PartitionId, Watermark};
use crate::store::StateRows;

/// A stage's chain of triggers, in this process or in a child process.
enum Runner {
    Local(Box<Chain>),
    Remote(Box<RemoteChain>),
}

/// Runs the triggers of one [`StageDefinition`]. Points and outputs may be buffered until [`Self::flush`].
pub struct Stage {
    pub definition: StageDefinition,
    runner: Runner,
    /// The partition assignments as of the last tick, for those of the stage's sources that have partitions.
    assignments: Option<Vec<Assignment>>,
    alerts: AlertPart,
}

impl Stage {
    pub fn new(definition: StageDefinition, context: &StageContext) -> Result<Self, String> {
        let runner = if definition.has_script() {
            Runner::Remote(RemoteChain::load(&definition, context)?.into())
        } else {
            Runner::Local(Chain::new(definition.clone(), context, &Calls::default())?.into())
        };
        Ok(Self { definition, runner, assignments: None, alerts: context.alerts.part() })
    }

    /// Returns why the stage's triggers can no longer be run, if so. A failed stage does nothing, and its
    /// state must not be saved.
    pub fn failure(&self) -> Option<&str> {
        match &self.runner {
            Runner::Local(chain) => chain.failure(),
            Runner::Remote(chain) => chain.failure(),
        }
    }

    fn execute(&mut self, command: StageCommand, output: &mut dyn Output) -> Result<StateRows, String> {
        let outcome = match &mut self.runner {
            Runner::Local(chain) => chain.execute(&command, output),
            Runner::Remote(chain) => chain.execute(command, output),
        };
        self.list_alerts();
        outcome
    }

    /// Brings the list of firing alerts up to date.
    fn list_alerts(&mut self) {
        self.alerts.apply(match &mut self.runner {
            Runner::Local(chain) => chain.take_alert_changes(),
            Runner::Remote(chain) => std::mem::take(&mut chain.alert_changes),
        });
    }

    /// Executes a command that can fail only if the whole stage fails.
    fn tell(&mut self, command: StageCommand, output: &mut dyn Output) {
        // `Self::failure` reports the error.
        let _ = self.execute(command, output);
    }

    /// Drops what loading a script has put in its `state`. Call this before restoring the saved state.
    pub fn begin_restore(&mut self) {
        self.tell(StageCommand::BeginRestore, &mut DiscardingOutput);
    }

    /// Loads rows of saved state.
    pub fn restore(&mut self, rows: StateRows) -> Result<(), String> {
        self.execute(StageCommand::Restore(rows), &mut DiscardingOutput).map(drop)
    }

    /// Makes the next [`Self::take_changes`] return all of the state.
    pub fn mark_all_changed(&mut self) {
        self.tell(StageCommand::MarkAllChanged, &mut DiscardingOutput);
    }

    /// Starts the triggers that are not stopped. `arrival` applies to what they emit before any point has
    /// come.
    pub fn start(&mut self, arrival: Arrival, output: &mut dyn Output) {
        self.tell(StageCommand::Start(arrival), output);
    }

    /// Tells the scripts that were started that they are stopping.
    pub fn stop(&mut self, clock: Micros, output: &mut dyn Output) {
        self.tell(StageCommand::Stop(clock), output);
    }

    /// Runs a batch through the triggers.
    pub fn take(&mut self, batch: &Batch<'_>, arrival: Arrival, output: &mut dyn Output) {
        // BEFORE triggers can hold points back until after the tick that tells of their partition's loss.
        // Forgetting the assignments makes the next tick apply them again.
        let mut known = self.assignments.iter().flatten();
        if known.any(|assignment| assignment.is_foreign(arrival.partition_id)) {
            self.assignments = None;
        }
        self.take_at(None, batch, arrival, output);
    }

    /// Ahead of a backfill, gives the rules points of the series that `latest` names by their paths.
    pub fn keep_followed(&mut self, batch: &Batch<'_>, arrival: Arrival) {
        if let Runner::Local(chain) = &mut self.runner {
            chain.keep_followed(batch, arrival);
        }
    }

    /// Runs a batch through `trigger` and the later ones. The batch has already passed the earlier triggers.
    pub fn take_from(&mut self, trigger: &str, batch: &Batch<'_>, arrival: Arrival, output: &mut dyn Output) {
        self.take_at(Some(trigger), batch, arrival, output);
    }

    fn take_at(&mut self, first: Option<&str>, batch: &Batch<'_>, arrival: Arrival, output: &mut dyn Output) {
        match &mut self.runner {
            Runner::Local(chain) => chain.take(first, batch, arrival, output),
            Runner::Remote(chain) => chain.take(first, batch, arrival, output),
        }
    }

    /// Returns the period that the watermarks of all the stage's sources cover. `None` means that no timer
    /// may fire.
    pub fn watermark(&self, tick: &Tick) -> Option<Watermark> {
        let mut snapshots = self.snapshots_in(tick);
        let mut common = snapshots.next()?.watermark?;
        for snapshot in snapshots {
            let watermark = snapshot.watermark?;
            common.since = common.since.max(watermark.since);
            common.until = common.until.min(watermark.until);
        }
        Some(common)
    }

    /// Whether partitions have come or gone since the stage's last tick, or may have before a restart.
    pub fn is_reassigned(&self, tick: &Tick) -> bool {
        let mut now = self.assignments_in(tick).peekable();
        now.peek().is_some() && self.assignments.as_ref().is_none_or(|known| !now.eq(known))
    }

    /// Returns the assignments of those of the stage's sources that have partitions.
    fn assignments_in<'a>(&'a self, tick: &'a Tick) -> impl Iterator<Item = &'a Assignment> {
        self.snapshots_in(tick)
            .map(|snapshot| &snapshot.assignment)
            .filter(|assignment| !assignment.topics.is_empty())
    }

    /// Returns the snapshots of the sources on which the stage's timers depend.
    fn snapshots_in<'a>(&'a self, tick: &'a Tick) -> impl Iterator<Item = &'a SourceSnapshot> {
        tick.iter()
            .filter(|(source, snapshot)| self.definition.listens_to(source, snapshot))
            .map(|(_, snapshot)| snapshot)
    }

    /// Applies changed partition assignments, and then fires the timers that are due.
    pub fn tick(&mut self, tick: &Tick, output: &mut dyn Output) {
        if self.is_reassigned(tick) {
            let assignments = Vec::from_iter(self.assignments_in(tick).cloned());
            self.tell(StageCommand::Reassign(assignments.clone()), output);
            self.assignments = Some(assignments);
        }
        if let Some(watermark) = self.watermark(tick) {
            self.tell(StageCommand::Tick(watermark), output);
        }
    }

    /// Fires the timers that are due, in a stage that has just one partition.
    pub fn tick_at(&mut self, watermark: Watermark, output: &mut dyn Output) {
        self.tell(StageCommand::Tick(watermark), output);
    }

    /// Tells a stage that has just one partition which that is.
    pub fn assign(&mut self, assignment: Assignment, output: &mut dyn Output) {
        self.tell(StageCommand::Reassign(vec![assignment]), output);
    }

    /// Puts out each firing alert once more, as it was announced.
    pub fn repeat_alerts(&mut self, output: &mut dyn Output) {
        self.tell(StageCommand::RepeatAlerts, output);
    }

    /// Takes out the state that belongs to one partition, without resolving its alerts, and returns its rows.
    /// `assignment` has only that partition. A script's `state` is copied whole.
    pub fn extract(
        &mut self,
        partition_id: PartitionId,
        assignment: Assignment,
    ) -> Result<StateRows, String> {
        self.execute(StageCommand::Extract(partition_id, assignment), &mut DiscardingOutput)
    }

    /// Closes the rules' windows that end at or before `nanos`, and forgets their series. Scripts keep theirs.
    pub fn end_series(&mut self, nanos: i128, clock: Micros, output: &mut dyn Output) {
        self.tell(StageCommand::EndSeries(nanos, clock), output);
    }

    /// Returns the earliest time at which a tick can have an effect.
    pub fn next_due(&mut self) -> Option<Micros> {
        match &mut self.runner {
            Runner::Local(chain) => chain.next_due(),
            Runner::Remote(chain) => chain.next_due(),
        }
    }

    /// Processes the buffered points and writes out the buffered outputs.
    pub fn flush(&mut self, output: &mut dyn Output) {
        match &mut self.runner {
            Runner::Local(chain) => chain.flush(output),
            Runner::Remote(chain) => chain.flush(output),
        }
        self.list_alerts();
    }

    /// Returns the rows of state that have changed since the last call. Flush the stage first.
    pub fn take_changes(&mut self) -> StateRows {
        self.execute(StageCommand::TakeChanges, &mut DiscardingOutput).unwrap_or_default()
    }

    /// Ends this stage and moves the state that fits `next` into it. Alerts that do not fit are resolved.
    pub fn migrate(
        mut self,
        next: Option<&mut Self>,
        clock: Micros,
        output: &mut dyn Output,
    ) -> Result<(), String> {
        let definition = next.as_ref().map(|next| serde_json::to_string(&next.definition)).transpose();
        let definition = definition.map_err(|cause| cause.to_string())?;
        let rows = self.execute(StageCommand::Migrate(definition, clock), output);
        let Some(next) = next else { return Ok(()) };
        next.restore(rows?)?;
        next.mark_all_changed();
        Ok(())
    }
}
