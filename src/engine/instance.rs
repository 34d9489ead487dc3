//! Runs one stage within a worker: restores its state, moves it from version to version, and sets it aside if
//! it fails.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::anyhow;
use tracing::{error, warn};

use super::cursor::Cursor;
use super::output::{self, JournalOutput};
use super::partitions::PartitionStages;
use super::versions::{StageVersions, Version};
use super::worker::WorkerSetup;
use crate::journal::{Checkpoints, Frame, Tick};
use crate::lease::Lease;
use crate::metrics::Mirrored;
use crate::model::{Micros, PartitionId};
use crate::store::StageChange;
use crate::trigger::{Arrival, Stage, StageContext, StageDefinition};

const SET_ASIDE_ADVICE: &str = "its state and its backlog are kept, and each reload tries again. Mend its script or raise \
                       script_memory or script_timeout; or drop or remove the trigger, which discards its state, and add it again";

/// Counts a stage's triggers in their `set_aside` gauges, until it is dropped.
struct SetAsideGuard {
    gauges: Vec<Mirrored<u32>>,
}

impl Drop for SetAsideGuard {
    fn drop(&mut self) {
        for count in &self.gauges {
            count.update(|count| count.saturating_sub(1));
        }
    }
}

/// One stage as a worker runs it, with a loaded [`Stage`] for each of its versions.
pub struct StageInstance {
    stage_versions: StageVersions,
    /// Present while the stage is set aside, which means that it does not run but keeps its state and
    /// backlog.
    set_aside: Option<SetAsideGuard>,
    /// The reason why the state could not be migrated to the next definition, or why a lease's state could
    /// not be restored.
    migration_failure: Option<String>,
    /// One stage for each version, or `None` for a version that removes the stage. The first one runs.
    stages: VecDeque<Option<Stage>>,
    /// The running version's stage for each lease. The stage in `stages` takes only the points without one.
    pub partitions: PartitionStages,
    /// The start that the first stage gets if any input comes for it.
    deferred_start: Option<Arrival>,
    /// The offset up to which the outputs for all frames were in the journal when the instance was loaded.
    emitted_until: u64,
    /// Whether the stage has had an output for the current frame.
    has_output: bool,
    /// Whether the stage has moved on to another version since the last checkpoint.
    has_switched: bool,
    pub has_started: bool,
}

impl StageInstance {
    /// Loads a stage and restores its saved state. A stage whose state cannot be restored is set aside.
    pub fn load(stage_versions: StageVersions, setup: &WorkerSetup, checkpoints: &Checkpoints) -> Self {
        let mut instance = Self {
            emitted_until: output::emitted_until(checkpoints, &stage_versions.name),
            stage_versions,
            set_aside: None,
            migration_failure: None,
            stages: VecDeque::new(),
            partitions: PartitionStages::default(),
            deferred_start: None,
            has_output: false,
            has_switched: false,
            has_started: false,
        };
        if let Err(cause) =
            instance.restore(setup).or_else(|cause| instance.restore_into_latest(setup, cause))
        {
            instance.put_aside(&format!("its state cannot be restored: {cause:#}"), setup);
        }
        instance
    }

    /// Loads all versions, and restores the saved state into the first.
    fn restore(&mut self, setup: &WorkerSetup) -> anyhow::Result<()> {
        self.stages = load_stages(self.stage_versions.versions.iter(), &setup.context)?;
        match (self.stages.front_mut(), self.stage_versions.cursor) {
            (Some(Some(stage)), Some(_)) => restore_state(stage, &self.stage_versions.name, setup),
            _ => Ok(()),
        }
    }

    /// Skips to the latest version, as the fallback for a stage whose former definition cannot run, or cannot
    /// restore its own state. Fails with `cause` if the stage has no later version.
    fn restore_into_latest(&mut self, setup: &WorkerSetup, cause: anyhow::Error) -> anyhow::Result<()> {
        let versions = &self.stage_versions.versions;
        if versions.len() < 2 {
            return Err(cause);
        }
        let former = versions.front().and_then(|first| first.definition.clone());
        let latest = versions.back().and_then(|latest| latest.definition.clone());
        let cause = format!("{cause:#}");
        match latest {
            Some(latest) => self.skip_to_definition(former.as_ref(), &latest, &cause, setup),
            None => {
                self.skip_to_removal(former, &cause, setup);
                Ok(())
            }
        }
    }

    /// Discards the state and the backlog of a removed stage whose `former` definition could not be restored.
    fn skip_to_removal(&mut self, former: Option<StageDefinition>, cause: &str, setup: &WorkerSetup) {
        let trigger = &self.stage_versions.name;
        let mut stage = former.and_then(|former| Stage::new(former, &setup.context).ok());
        if let Some(stage) = &mut stage {
            // A state that is restored only in part still serves to resolve the stage's alerts.
            let _ = restore_state(stage, trigger, setup);
        }
        warn!(trigger, cause, "the removed trigger's state and backlog are discarded");
        self.stage_versions.skip_to_latest(true);
        self.stages = [stage.filter(|stage| stage.failure().is_none()), None].into();
    }

    /// Gives the backlog to the `latest` definition, and also the saved state if that can read it.
    fn skip_to_definition(
        &mut self,
        former: Option<&StageDefinition>,
        latest: &StageDefinition,
        cause: &str,
        setup: &WorkerSetup,
    ) -> anyhow::Result<()> {
        let trigger = &self.stage_versions.name;
        let mut stage = Stage::new(latest.clone(), &setup.context).map_err(|problem| anyhow!(problem))?;
        if former.is_some_and(|former| can_read_state_of(latest, former)) {
            restore_state(&mut stage, trigger, setup)?;
            stage.mark_all_changed();
        }
        warn!(
            trigger,
            cause, "the trigger's former definition cannot run, so the new one takes over its backlog"
        );
        self.stage_versions.skip_to_latest(false);
        self.stages = [Some(stage)].into();
        self.has_switched = true;
        Ok(())
    }

    /// Returns the reason why the stage can no longer run, if there is one.
    fn failure(&self) -> Option<&str> {
        let of_stage = || self.stages.front()?.as_ref()?.failure();
        self.migration_failure.as_deref().or_else(of_stage).or_else(|| self.partitions.failure())
    }

    /// Sets the stage aside if it has failed, unless the worker is aborted.
    /// This must be called before the worker's cursor is saved again.
    pub fn set_aside_if_failed(&mut self, setup: &WorkerSetup) {
        if let Some(problem) = self.failure().map(String::from)
            && !setup.context.abort.is_cancelled()
        {
            self.put_aside(&problem, setup);
        }
    }

    /// Sets the stage aside: reports the problem, unloads the stage, and holds its backlog with a cursor of
    /// its own.
    fn put_aside(&mut self, problem: &str, setup: &WorkerSetup) {
        error!(
            trigger = self.stage_versions.name,
            problem,
            advice = SET_ASIDE_ADVICE,
            "a trigger is set aside"
        );
        let cursor = Arc::new(Cursor::new(std::slice::from_ref(&self.stage_versions), &setup.metrics));
        cursor.place_at(self.stage_versions.start().max(setup.cursor.saved()));
        setup.cursors.add_set_aside(cursor);
        let mut gauges = Vec::new();
        let latest = self.stage_versions.definitions().last();
        for trigger in latest.map(StageDefinition::triggers).unwrap_or_default() {
            let metrics = setup.metrics.trigger(&trigger.name);
            metrics.last_error.set(&format!("{problem:.200}; {SET_ASIDE_ADVICE}"));
            metrics.set_aside.update(|count| count + 1);
            gauges.push(metrics.set_aside);
        }
        self.set_aside = Some(SetAsideGuard { gauges });
        self.stages = VecDeque::new();
        self.partitions = PartitionStages::default();
        self.migration_failure = None;
    }

    pub fn is_set_aside(&self) -> bool {
        self.set_aside.is_some()
    }

    pub fn name(&self) -> &str {
        &self.stage_versions.name
    }

    /// Whether the instance can go on under `stage_versions`, because they begin with the version that it
    /// runs.
    pub fn can_continue(&self, stage_versions: &StageVersions) -> bool {
        !self.is_set_aside() && self.stage_versions.versions.front() == stage_versions.versions.front()
    }

    /// Replaces the versions that follow the running one, and loads those that are new.
    pub fn continue_with(
        mut self,
        stage_versions: StageVersions,
        context: &StageContext,
    ) -> anyhow::Result<Self> {
        let same = self
            .stage_versions
            .versions
            .iter()
            .zip(&stage_versions.versions)
            .take_while(|(own, new)| own == new)
            .count();
        self.stages.truncate(same);
        self.stages.append(&mut load_stages(stage_versions.versions.iter().skip(same), context)?);
        Ok(Self { stage_versions, ..self })
    }

    /// Whether the stage was removed, and a checkpoint has recorded the removal.
    pub fn is_removed(&self) -> bool {
        !self.has_switched && self.stages.iter().all(Option::is_none) && self.stages.len() == 1
    }

    /// Returns the running stage. `None` if the stage was removed or is set aside.
    pub fn stage(&mut self) -> Option<&mut Stage> {
        self.stages.front_mut()?.as_mut()
    }

    /// Whether the stage's state is yet to include this frame.
    pub fn awaits(&self, frame: &Frame) -> bool {
        frame.offset >= self.stage_versions.start()
    }

    /// Returns the offset at which the next version begins. A stage that has failed or is set aside never
    /// switches.
    pub fn next_switch(&self) -> Option<u64> {
        let next = self.stage_versions.versions.get(1)?;
        if self.is_set_aside() || self.failure().is_some() {
            return None;
        }
        Some(next.from)
    }

    /// Begins to run the stage for a lease of a source that it reads, unless it does already.
    pub fn take_up(&mut self, lease: &Arc<Lease>, setup: &WorkerSetup, output: &mut JournalOutput) {
        let name = &self.stage_versions.name;
        if self.partitions.has(lease.id)
            || self.migration_failure.is_some()
            || !lease.is_live()
            || !setup.storage.leases.is_read_by(&lease.source, name)
        {
            return;
        }
        // A state that cannot be restored must not keep a trigger from being mended or dropped.
        let has_successor = self.next_switch().is_some();
        if let Some(Some(base)) = self.stages.front_mut() {
            self.migration_failure =
                self.partitions.take_up(lease, (name, base), has_successor, setup, output).err();
            self.set_aside_if_failed(setup);
        }
    }

    /// Gives a tick to the running stage, and to that of each lease.
    pub fn tick(&mut self, frame: &Frame, tick: &Tick, setup: &WorkerSetup, output: &mut JournalOutput) {
        let stays_unstarted = self.deferred_start.is_some() && self.reads_only_leases(tick, setup);
        // A start that is to stay deferred is taken out meanwhile, since `process` would make it.
        let deferred_start = self.deferred_start.take_if(|_| stays_unstarted);
        output.partition_id = PartitionId::UNKNOWN;
        self.process(frame, output, |stage, output| stage.tick(tick, output));
        self.deferred_start = deferred_start;
        self.partitions.tick(tick, output);
        output.partition_id = PartitionId::UNKNOWN;
        output.take_has_output();
    }

    /// Whether all of the stage's points come under leases, so that its own stage has nothing to start for.
    fn reads_only_leases(&self, tick: &Tick, setup: &WorkerSetup) -> bool {
        let Some(Some(stage)) = self.stages.front() else { return false };
        let mut sources =
            tick.iter().filter(|(source, snapshot)| stage.definition.listens_to(source, snapshot)).peekable();
        sources.peek().is_some() && sources.all(|(source, _)| setup.storage.leases.is_leased(source))
    }

    /// Runs `work`, which belongs to `frame`, on the running stage or on that of the frame's lease.
    /// The output is muted if the journal has the outputs for that frame already.
    pub fn process(
        &mut self,
        frame: &Frame,
        output: &mut JournalOutput,
        work: impl FnOnce(&mut Stage, &mut JournalOutput),
    ) {
        if frame.partition_id.is_leased() {
            if let Some(stage) = self.partitions.stage(frame.partition_id) {
                work(stage, output);
            }
            // No frame of a lease is read twice, so its outputs need no checkpoint.
            output.take_has_output();
            return;
        }
        if let Some(arrival) = self.deferred_start.take()
            && let Some(stage) = self.stage()
        {
            stage.start(arrival, output);
        }
        output.is_muted = frame.end() <= self.emitted_until;
        if let Some(stage) = self.stage() {
            work(stage, output);
        }
        output.is_muted = false;
        self.has_output |= output.take_has_output();
    }

    /// Flushes the stage. If it had outputs for the frame, a checkpoint in the journal records that they are
    /// complete.
    pub fn end_frame(&mut self, frame: &Frame, output: &mut JournalOutput) {
        // A stage that has only had a tick is flushed already, and may be one that is not to start.
        if self.deferred_start.is_none() || frame.partition_id.is_leased() {
            self.process(frame, output, |stage, output| stage.flush(output));
        }
        let had_output = std::mem::take(&mut self.has_output);
        if had_output && self.failure().is_none() {
            output.checkpoint(&self.stage_versions.name, frame.end());
        }
    }

    /// Starts the running stage. If another version follows, the start is deferred until the stage gets
    /// input, so that a stage which is only there to be replaced is never started. The same holds for a stage
    /// whose points all come under leases.
    pub fn start(&mut self, clock: Micros, setup: &WorkerSetup, output: &mut JournalOutput) {
        self.has_started = true;
        self.deferred_start = None;
        let is_deferred =
            self.next_switch().is_some() || self.reads_only_leases(&setup.watermarks.tick(), setup);
        let Some(stage) = self.stage() else { return };
        let precision = setup.watermarks.precision(|source| stage.definition.sees(source));
        let arrival = Arrival::new(clock, precision);
        if is_deferred {
            self.deferred_start = Some(arrival);
        } else {
            stage.start(arrival, output);
        }
    }

    /// Moves on to the version that holds at `position`, and migrates the state through each version on the
    /// way.
    pub fn switch_version(&mut self, position: u64, setup: &WorkerSetup, output: &mut JournalOutput) {
        while self.next_switch().is_some_and(|switch| switch <= position)
            && let Some(next) = self.stage_versions.versions.get(1)
        {
            let clock = next.clock;
            let mut migrated = self.partitions.migrate(next.definition.as_ref(), clock, setup, output);
            output.partition_id = PartitionId::UNKNOWN;
            output.is_muted = next.from < self.emitted_until;
            if let Some(Some(old)) = self.stages.pop_front() {
                migrated = migrated.and_then(|()| old.migrate(self.stage(), clock, output));
            }
            if let Err(cause) = migrated {
                self.migration_failure =
                    Some(format!("its new definition cannot take over its state: {cause}"));
                output.is_muted = false;
                return;
            }
            self.stage_versions.versions.pop_front();
            self.start(clock, setup, output);
            self.has_switched = true;
            output.is_muted = false;
        }
    }

    /// Takes the changes that a checkpoint at `position` must save.
    ///
    /// Returns `None` while the worker has not come to the stage's start, once the stage's removal is
    /// recorded, and if the stage has failed or is set aside.
    pub fn checkpoint(&mut self, position: u64) -> Option<StageChange> {
        if position < self.stage_versions.start() || self.is_removed() || self.is_set_aside() {
            return None;
        }
        let has_switched = std::mem::take(&mut self.has_switched);
        let is_removal = self.stages.len() == 1 && self.stage().is_none();
        let rows = self.stage().map(Stage::take_changes).unwrap_or_default();
        if self.failure().is_some() {
            return None;
        }
        let definitions = if has_switched && !is_removal { self.stage_versions.to_json() } else { None };
        Some(StageChange {
            stage: self.stage_versions.name.clone(),
            forgets: has_switched,
            definitions,
            cursor: if is_removal { None } else { Some(position) },
            rows,
        })
    }
}

/// Whether `latest` can read any of the state that `former` saved. That takes a trigger with the same name
/// and the same kind of logic in both, since rules and scripts cannot read each other's state.
pub(super) fn can_read_state_of(latest: &StageDefinition, former: &StageDefinition) -> bool {
    latest.triggers().iter().any(|new| {
        former
            .triggers()
            .iter()
            .any(|old| old.name == new.name && old.script.is_some() == new.script.is_some())
    })
}

/// Restores the state saved under `name` into `stage`. Goes on after rows that fail, and returns the first
/// failure.
fn restore_state(stage: &mut Stage, name: &str, setup: &WorkerSetup) -> anyhow::Result<()> {
    stage.begin_restore();
    let mut outcome = Ok(());
    setup.storage.store.read_state(name, |rows| {
        let restored = stage.restore(rows);
        if outcome.is_ok() {
            outcome = restored;
        }
        Ok(())
    })?;
    outcome.map_err(|problem| anyhow!(problem))
}

/// Loads a stage for each version, or `None` for a version that removes the stage.
fn load_stages<'a>(
    versions: impl Iterator<Item = &'a Version>,
    context: &StageContext,
) -> anyhow::Result<VecDeque<Option<Stage>>> {
    let mut stages = VecDeque::new();
    for version in versions {
        let stage = match &version.definition {
            Some(definition) => {
                Some(Stage::new(definition.clone(), context).map_err(|problem| anyhow!(problem))?)
            }
            None => None,
        };
        stages.push_back(stage);
    }
    Ok(stages)
}
