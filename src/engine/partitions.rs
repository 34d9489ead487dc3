//! Runs a stage once more for each leased partition, each with a state of its own.
//!
//! Such a state is in memory and in Kafka, and no checkpoint in `data_dir` has it. Its rows come with the
//! definition that they were made under, so that a worker with another definition can keep what fits.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use tracing::{info, warn};

use super::instance::can_read_state_of;
use super::output::JournalOutput;
use super::worker::WorkerSetup;
use crate::journal::{FrameKind, Tick};
use crate::lease::{Barrier, Lease, Leases, LocalState, StageSnapshot};
use crate::model::{Batches, Micros, PartitionId, Precision, Watermark, clock_at};
use crate::store::{StageChange, StateRows, chunks};
use crate::trigger::{Arrival, Output, Stage, StageDefinition};

/// The trigger and the key of the row that holds the stage's definition, as JSON. No trigger has that name.
const DEFINITION_ROW: (&str, &str) = ("", "");

/// One stage's state for one lease.
struct PartitionStage {
    lease: Arc<Lease>,
    /// The loaded stage, or `None` if its definition does not read the lease's source, or the lease has been
    /// handed over.
    stage: Option<Stage>,
    /// Whether the next snapshot must replace all rows in Kafka.
    saves_whole: bool,
    is_handed_over: bool,
}

impl PartitionStage {
    /// Starts the stage, and tells it which partition it has.
    fn start(&mut self, clock: Micros, setup: &WorkerSetup, output: &mut JournalOutput) {
        let Some(stage) = &mut self.stage else { return };
        let precision = setup.watermarks.precision(|source| source == self.lease.source);
        stage.start(Arrival::new(clock, precision), output);
        stage.assign(self.lease.assignment.clone(), output);
    }

    /// Returns the source's watermark in a tick, if that covers this lease's partition.
    fn watermark(&self, tick: &Tick) -> Option<Watermark> {
        tick.get(&self.lease.source)?.watermark.filter(|watermark| watermark.since >= self.lease.began)
    }
}

/// The states that one stage has for the leases, by their ids.
#[derive(Default)]
pub struct PartitionStages(BTreeMap<PartitionId, PartitionStage>);

impl PartitionStages {
    pub fn has(&self, lease: PartitionId) -> bool {
        self.0.contains_key(&lease)
    }

    pub fn stage(&mut self, lease: PartitionId) -> Option<&mut Stage> {
        self.0.get_mut(&lease)?.stage.as_mut()
    }

    /// Forgets the states of the leases that have ended, without resolving their alerts.
    pub fn forget_ended(&mut self) {
        self.0.retain(|_, partition| partition.lease.is_live());
    }

    pub fn failure(&self) -> Option<&str> {
        self.0.values().find_map(|partition| partition.stage.as_ref()?.failure())
    }

    /// Takes a lease up for the stage `name`, whose own state is in `base`. If `may_start_empty`, a state
    /// that cannot be restored is discarded.
    pub fn take_up(
        &mut self,
        lease: &Arc<Lease>,
        (name, base): (&str, &mut Stage),
        may_start_empty: bool,
        setup: &WorkerSetup,
        output: &mut JournalOutput,
    ) -> Result<(), String> {
        let Some(mut saved) = lease.take_saved(name) else { return Ok(()) };
        let mut partition =
            PartitionStage { lease: lease.clone(), stage: None, saves_whole: true, is_handed_over: false };
        let clock = clock_at(SystemTime::now());
        output.begin_for(lease.id);
        if base.definition.sees(&lease.source) {
            let adopted =
                adopt_local_state(lease, name, base, setup, output).map_err(|cause| format!("{cause:#}"))?;
            let is_adopted = adopted.is_some();
            saved = adopted.unwrap_or(saved);
            let (stage, is_unchanged) = match restored(&base.definition, &saved, clock, setup, output) {
                Ok(restored) => restored,
                Err(cause) if may_start_empty => {
                    warn!(
                        trigger = name,
                        partition = lease.partition,
                        cause,
                        "the trigger's state is discarded for this partition, since it cannot be restored"
                    );
                    (Stage::new(base.definition.clone(), &setup.context)?, false)
                }
                Err(cause) => {
                    return Err(format!("its state of {} cannot be restored: {cause}", lease.partition));
                }
            };
            partition.saves_whole = !is_unchanged || is_adopted;
            let stage = partition.stage.insert(stage);
            stage.repeat_alerts(&mut RepeatedAlerts { leases: &setup.storage.leases, output });
            partition.start(clock, setup, output);
        }
        self.0.insert(lease.id, partition);
        Ok(())
    }

    /// Moves each state on to the `next` definition, or drops it and resolves its alerts if there is none.
    pub fn migrate(
        &mut self,
        next: Option<&StageDefinition>,
        clock: Micros,
        setup: &WorkerSetup,
        output: &mut JournalOutput,
    ) -> Result<(), String> {
        for (id, partition) in self.0.iter_mut().filter(|(_, partition)| !partition.is_handed_over) {
            output.begin_for(*id);
            let next = next.filter(|next| next.sees(&partition.lease.source));
            let mut next = next.map(|next| Stage::new(next.clone(), &setup.context)).transpose()?;
            if let Some(former) = partition.stage.take() {
                former.migrate(next.as_mut(), clock, output)?;
            }
            partition.stage = next;
            partition.saves_whole = true;
            partition.start(clock, setup, output);
        }
        Ok(())
    }

    /// Fires the timers that are due at a tick.
    pub fn tick(&mut self, tick: &Tick, output: &mut JournalOutput) {
        for (id, partition) in &mut self.0 {
            if let Some(watermark) = partition.watermark(tick)
                && let Some(stage) = &mut partition.stage
            {
                output.partition_id = *id;
                stage.tick_at(watermark, output);
            }
        }
    }

    /// Returns the next timer of each state, with its source and the watermark that applies to it.
    pub fn timers<'a>(
        &'a mut self,
        tick: &'a Tick,
    ) -> impl Iterator<Item = (Micros, &'a str, Option<Watermark>)> {
        self.0.values_mut().filter_map(|partition| {
            let due = partition.stage.as_mut()?.next_due()?;
            Some((due, partition.lease.source.as_str(), partition.watermark(tick)))
        })
    }

    /// Takes the changes of the barrier's leases, for the stage `name`.
    pub fn snapshots(
        &mut self,
        name: &str,
        barrier: &Barrier,
        output: &mut JournalOutput,
    ) -> Vec<StageSnapshot> {
        let mut snapshots = Vec::new();
        for id in &barrier.leases {
            let Some(partition) = self.0.get_mut(id) else { continue };
            let is_whole = std::mem::take(&mut partition.saves_whole);
            let mut rows = StateRows::default();
            if let Some(stage) = &mut partition.stage {
                if barrier.is_final {
                    output.begin_for(*id);
                    stage.stop(clock_at(output.received), output);
                }
                if is_whole {
                    stage.mark_all_changed();
                }
                rows = stage.take_changes();
                if is_whole {
                    push_definition(&stage.definition, &mut rows);
                }
            }
            snapshots.push(StageSnapshot { lease: *id, stage: name.into(), is_whole, rows });
            // A stage that has failed stays, so that its failure is noticed and its snapshot not used.
            if barrier.is_final {
                partition.stage.take_if(|stage| stage.failure().is_none());
                partition.is_handed_over = true;
            }
        }
        snapshots
    }
}

/// Adds the row that holds the stage's definition, without its secrets.
fn push_definition(definition: &StageDefinition, rows: &mut StateRows) {
    let json = serde_json::to_vec(&definition.without_secrets()).unwrap_or_default();
    rows.push((DEFINITION_ROW.0, DEFINITION_ROW.1, Some(&json)));
}

/// Makes a stage with the `saved` state, migrated to `own` if it was made under another definition. Also
/// returns whether the rows are still those that were saved.
fn restored(
    own: &StageDefinition,
    saved: &StateRows,
    clock: Micros,
    setup: &WorkerSetup,
    output: &mut JournalOutput,
) -> Result<(Stage, bool), String> {
    let load = |definition: &StageDefinition| {
        let mut stage = Stage::new(definition.clone(), &setup.context)?;
        stage.begin_restore();
        for rows in chunks(saved.iter().filter(|(trigger, key, _)| (*trigger, *key) != DEFINITION_ROW)) {
            stage.restore(rows)?;
        }
        Ok::<_, String>(stage)
    };
    let Some((.., Some(json))) = saved.iter().find(|(trigger, key, _)| (*trigger, *key) == DEFINITION_ROW)
    else {
        return Ok((Stage::new(own.clone(), &setup.context)?, false));
    };
    let former: StageDefinition =
        serde_json::from_slice(json).map_err(|cause| format!("its definition cannot be read: {cause}"))?;
    if former == own.without_secrets() {
        return Ok((load(own)?, true));
    }
    let former = former.with_secrets_of(own);
    let mut stage = Stage::new(own.clone(), &setup.context)?;
    match load(&former) {
        Ok(former) => former.migrate(Some(&mut stage), clock, output)?,
        Err(_) if !can_read_state_of(own, &former) => {}
        Err(_) if own.has_script() => stage = load(own)?,
        Err(cause) => return Err(cause),
    }
    Ok((stage, false))
}

/// Takes out of `base` what it has for the lease's partition from before the source had a `state_topic`.
/// Returns those rows if the lease is to go on from them.
///
/// The rows stay in the store under a name of their own, so that they are not lost if the lease ends before
/// its first commit. A later lease that finds a state in Kafka removes them.
fn adopt_local_state(
    lease: &Lease,
    name: &str,
    base: &mut Stage,
    setup: &WorkerSetup,
    output: &mut JournalOutput,
) -> anyhow::Result<Option<StateRows>> {
    if lease.local_state == LocalState::None {
        return Ok(None);
    }
    let store = &setup.storage.store;
    let stored_name = format!("\u{1}adopted-1/{}/{name}", lease.id.stable().0);
    let mut rows = base.extract(lease.id.stable(), lease.assignment.clone()).map_err(anyhow::Error::msg)?;
    push_definition(&base.definition, &mut rows);
    let stored_position = store.cursor_of(&stored_name)?;
    let change = StageChange { stage: stored_name.clone(), forgets: true, ..StageChange::default() };
    let LocalState::Adopt(position) = lease.local_state else {
        if stored_position.is_some() {
            store.save_stages(&[change])?;
        }
        // A sink would otherwise repeat the local alerts for ever. Those that Kafka's state has too are sent
        // again.
        let clock = clock_at(SystemTime::now());
        let (discarded, _) =
            restored(&base.definition, &rows, clock, setup, output).map_err(anyhow::Error::msg)?;
        let mut alerts = RepeatedAlerts { leases: &setup.storage.leases, output };
        discarded.migrate(None, clock, &mut alerts).map_err(anyhow::Error::msg)?;
        return Ok(None);
    };
    if stored_position != Some(position) {
        store.save_stages(&[StageChange { rows, cursor: Some(position), ..change }])?;
        info!(
            trigger = name,
            partition = lease.partition,
            "the trigger's state moves from data_dir to the state topic"
        );
    }
    let mut adopted = StateRows::default();
    store.read_state(&stored_name, |rows| {
        adopted.append(&rows);
        Ok(())
    })?;
    Ok(Some(adopted))
}

/// Passes alerts on only to the sinks that repeat them. Any other sink has had them from their last owner.
struct RepeatedAlerts<'a> {
    leases: &'a Leases,
    output: &'a mut JournalOutput,
}

impl Output for RepeatedAlerts<'_> {
    fn output(&mut self, frame_kind: &FrameKind, precision: Precision, batches: &Batches) {
        let FrameKind::Output { trigger, sinks, alerts: true } = frame_kind else { return };
        let sinks = Vec::from_iter(sinks.iter().filter(|sink| self.leases.repeats_alerts(sink)).cloned());
        if !sinks.is_empty() {
            self.output.output(
                &FrameKind::Output { trigger: trigger.clone(), sinks, alerts: true },
                precision,
                batches,
            );
        }
    }

    fn dead_letter(&mut self, trigger: &str, reason: String, precision: Precision, points: &Batches) {
        self.output.dead_letter(trigger, reason, precision, points);
    }
}
