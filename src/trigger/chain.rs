//! Runs one AFTER trigger, or a source's BEFORE triggers one after another, in this process.

use serde::{Deserialize, Serialize};

use super::output::{Emitter, SPILL_LEN};
use super::rules::{Program, Rules};
use super::script::{Calls, Script};
use super::{Arrival, Definition, Output, Pause, StageContext, StageDefinition};
use crate::journal::FrameKind;
use crate::matching::Selection;
use crate::metrics::{AlertChanges, TriggerMetrics};
use crate::model::{Assignment, Batch, Batches, Kind, Micros, PartitionId, Precision, Watermark};
use crate::store::StateRows;

/// A request to a chain. The methods of [`super::Stage`] describe each.
#[derive(Serialize, Deserialize)]
pub enum StageCommand {
    BeginRestore,
    Restore(StateRows),
    MarkAllChanged,
    Start(Arrival),
    Stop(Micros),
    /// Runs batches through the chain. The string names the trigger to begin at, if that is not the first.
    Take(Option<String>, Arrival, Batches),
    Reassign(Vec<Assignment>),
    Tick(Watermark),
    EndSeries(i128, Micros),
    TakeChanges,
    RepeatAlerts,
    Extract(PartitionId, Assignment),
    /// Migrates the state. The string is the next definition, as JSON.
    Migrate(Option<String>, Micros),
}

/// A trigger's logic: rules written in TOML, or a script.
enum TriggerLogic {
    Rules(Box<Rules>),
    Script(Box<Script>),
}

/// Evaluates the same expression for either variant of [`TriggerLogic`].
macro_rules! either {
    ($logic:expr, $inner:ident => $call:expr) => {
        match $logic {
            TriggerLogic::Rules($inner) => $call,
            TriggerLogic::Script($inner) => $call,
        }
    };
}

/// One trigger in a chain.
struct ChainLink {
    logic: TriggerLogic,
    /// Picks the columns of a batch that the trigger matches.
    selection: Selection,
    /// Picks those columns and the ones that `latest` names. `None` if the trigger has no `latest`.
    followed: Option<Selection>,
    gauges: Gauges,
    pause: Pause,
    is_started: bool,
}

impl ChainLink {
    /// Compiles the trigger's rules or loads its script. `before` names the source of a BEFORE trigger.
    fn new(
        trigger: &Definition,
        before: Option<&str>,
        context: &StageContext,
        calls: &Calls,
    ) -> Result<Self, String> {
        let emitter = Emitter::new(trigger, before, context);
        let gauges = Gauges::new(emitter.metrics.clone());
        let logic = match &trigger.script {
            Some(file) => TriggerLogic::Script(Script::load(trigger, file, emitter, context, calls)?.into()),
            None => {
                let program = Program::compile(trigger).map_err(|invalid| invalid.to_string())?;
                TriggerLogic::Rules(Rules::new(program, trigger, emitter).into())
            }
        };
        Ok(Self {
            logic,
            selection: Selection::of_kinds([(&trigger.path, trigger.kinds)]),
            followed: (!trigger.follows.is_empty()).then(|| Selection::new([&trigger.inputs()])),
            gauges,
            pause: trigger.pause,
            is_started: false,
        })
    }

    fn stop(&mut self, clock: Micros, output: &mut dyn Output) {
        if !self.is_started {
            return;
        }
        self.is_started = false;
        if let TriggerLogic::Script(script) = &mut self.logic {
            script.stop(clock, output);
        }
    }
}

/// One link's contribution to its trigger's gauges. A BEFORE trigger has a link for each source, and the
/// gauges show their sum.
pub struct Gauges {
    pub metrics: TriggerMetrics,
    /// The amounts that this link has added to the gauges.
    shown: [usize; 3],
}

impl Gauges {
    pub fn new(metrics: TriggerMetrics) -> Self {
        Self { metrics, shown: [0; 3] }
    }

    /// Sets this link's contribution, in the order of [`TriggerMetrics::gauges`].
    pub fn show(&mut self, now: [usize; 3]) {
        let gauges = self.metrics.gauges();
        for ((gauge, shown), now) in gauges.into_iter().zip(self.shown).zip(now) {
            if shown != now {
                gauge.add(now as i64 - shown as i64);
            }
        }
        self.shown = now;
    }
}

impl Drop for Gauges {
    fn drop(&mut self) {
        self.show([0; 3]);
    }
}

/// A buffer for the batches that have passed all BEFORE triggers.
#[derive(Default)]
struct PassedBatches {
    precision: Precision,
    batches: Batches,
}

impl PassedBatches {
    fn push(&mut self, batch: &Batch<'_>, precision: Precision, output: &mut dyn Output) {
        if precision != self.precision || self.batches.as_bytes().len() >= SPILL_LEN {
            self.flush(output);
            self.precision = precision;
        }
        self.batches.push(batch);
    }

    fn flush(&mut self, output: &mut dyn Output) {
        if !self.batches.is_empty() {
            output.output(&FrameKind::Input, self.precision, &self.batches);
            self.batches.clear();
        }
    }
}

/// The triggers of a stage, in the order in which they run. Outputs may be buffered until [`Self::flush`].
pub struct Chain {
    definition: StageDefinition,
    links: Vec<ChainLink>,
    /// The buffer at the end of a chain of BEFORE triggers. `None` for an AFTER trigger.
    passed: Option<PassedBatches>,
}

impl Chain {
    /// Loads the triggers. `calls` tracks the calls of their scripts. An error in a BEFORE trigger names that
    /// trigger.
    pub fn new(definition: StageDefinition, context: &StageContext, calls: &Calls) -> Result<Self, String> {
        let before = match &definition {
            StageDefinition::Before { source, .. } => Some(source.as_str()),
            StageDefinition::After { .. } => None,
        };
        let mut links = Vec::new();
        for trigger in definition.triggers() {
            match ChainLink::new(trigger, before, context, calls) {
                Ok(link) => links.push(link),
                Err(problem) if before.is_some() => {
                    return Err(format!("trigger {}: {problem}", trigger.name));
                }
                Err(problem) => return Err(problem),
            }
        }
        Ok(Self { links, passed: before.map(|_| PassedBatches::default()), definition })
    }

    /// Executes a command. Only `TakeChanges`, `Extract` and `Migrate` return any rows.
    pub fn execute(&mut self, command: &StageCommand, output: &mut dyn Output) -> Result<StateRows, String> {
        match command {
            StageCommand::BeginRestore => self.begin_restore(),
            StageCommand::Restore(rows) => self.restore(rows)?,
            StageCommand::MarkAllChanged => self.mark_all_changed(),
            StageCommand::Start(arrival) => self.start(*arrival, output),
            StageCommand::Stop(clock) => self.each(*clock, output, |link, output| link.stop(*clock, output)),
            StageCommand::Take(first, arrival, batches) => {
                for batch in batches.iter() {
                    self.take(first.as_deref(), &batch, *arrival, output);
                }
            }
            StageCommand::Reassign(assignments) => self.reassign(assignments, output),
            StageCommand::Tick(watermark) => self.tick(*watermark, output),
            StageCommand::EndSeries(nanos, clock) => {
                for link in &mut self.links {
                    if let TriggerLogic::Rules(rules) = &mut link.logic {
                        rules.end_series(*nanos, *clock, output);
                    }
                }
            }
            StageCommand::TakeChanges => return Ok(self.take_changes()),
            StageCommand::RepeatAlerts => {
                for link in &mut self.links {
                    either!(&mut link.logic, inner => inner.repeat_alerts(output));
                }
            }
            StageCommand::Extract(partition_id, assignment) => {
                let mut rows = StateRows::default();
                for (link, trigger) in self.links.iter_mut().zip(self.definition.triggers()) {
                    let mut push_row =
                        |key: &str, value: Option<&[u8]>| rows.push((&trigger.name, key, value));
                    match &mut link.logic {
                        TriggerLogic::Rules(rules) => rules.extract(*partition_id, assignment, &mut push_row),
                        TriggerLogic::Script(script) => script.extract(*partition_id, &mut push_row),
                    }
                }
                self.flush(output);
                return Ok(rows);
            }
            StageCommand::Migrate(next, clock) => {
                let next = next
                    .as_deref()
                    .map(serde_json::from_str)
                    .transpose()
                    .map_err(|cause| cause.to_string())?;
                return Ok(self.migrate(next.as_ref(), *clock, output));
            }
        }
        self.flush(output);
        Ok(StateRows::default())
    }

    /// Returns why some rules can give no right results any more, if so.
    pub fn failure(&self) -> Option<&str> {
        self.links.iter().find_map(|link| match &link.logic {
            TriggerLogic::Rules(rules) => rules.failure(),
            TriggerLogic::Script(_) => None,
        })
    }

    /// See [`super::Stage::keep_followed`].
    pub fn keep_followed(&mut self, batch: &Batch<'_>, arrival: Arrival) {
        for link in &mut self.links {
            if let TriggerLogic::Rules(rules) = &mut link.logic {
                rules.keep_followed(batch, arrival);
            }
        }
    }

    /// Whether any of the chain's scripts defines `fireRow`.
    pub fn takes_rows(&self) -> bool {
        self.links.iter().any(|link| matches!(&link.logic, TriggerLogic::Script(script) if script.takes_rows))
    }

    fn begin_restore(&mut self) {
        for link in &mut self.links {
            if let TriggerLogic::Script(script) = &mut link.logic {
                script.clear_state();
            }
        }
    }

    /// Loads rows of saved state. Continues after a row that fails, and returns the first failure.
    fn restore(&mut self, rows: &StateRows) -> Result<(), String> {
        let mut outcome = Ok(());
        for (trigger, key, bytes) in rows.iter() {
            if let (Some(logic), Some(bytes)) = (self.logic(trigger), bytes) {
                outcome = outcome.and(either!(logic, inner => inner.restore(key, bytes)));
            }
        }
        outcome
    }

    fn mark_all_changed(&mut self) {
        for link in &mut self.links {
            either!(&mut link.logic, inner => inner.mark_all_changed());
        }
    }

    fn start(&mut self, arrival: Arrival, output: &mut dyn Output) {
        self.each(arrival.clock, output, |link, output| {
            link.is_started = link.pause != Pause::Stopped;
            if link.is_started {
                either!(&mut link.logic, inner => inner.start(arrival, output));
            }
        });
    }

    /// Runs a batch through the triggers. `first` names the trigger to begin at, for points that have passed
    /// the earlier ones.
    pub fn take(
        &mut self,
        first: Option<&str>,
        batch: &Batch<'_>,
        arrival: Arrival,
        output: &mut dyn Output,
    ) {
        if let Some(first) = first {
            let ahead = self.definition.triggers().iter().take_while(|one| one.name != first).count();
            let links = self.links.get_mut(ahead..).unwrap_or_default();
            run(links, &mut self.passed, batch, arrival, output);
            return;
        }
        if self.passed.is_none() || batch.has_only_values() {
            run(&mut self.links, &mut self.passed, batch, arrival, output);
            return;
        }
        // BEFORE triggers see only values, and must not hold the rest back.
        let (values, others): (Vec<_>, Vec<_>) =
            (0..).zip(batch.columns()).partition(|(_, one)| one.kind == Kind::Value);
        let mut parts = Batches::default();
        for part in [others, values] {
            parts.push_columns(batch, &Vec::from_iter(part.into_iter().map(|(number, _)| number)));
        }
        for part in parts.iter() {
            run(&mut self.links, &mut self.passed, &part, arrival, output);
        }
    }

    fn reassign(&mut self, assignments: &[Assignment], output: &mut dyn Output) {
        let clock = assignments.iter().map(|assignment| assignment.since).max().unwrap_or_default();
        self.each(
            clock,
            output,
            |link, output| either!(&mut link.logic, inner => inner.reassign(assignments, clock, output)),
        );
    }

    fn tick(&mut self, watermark: Watermark, output: &mut dyn Output) {
        self.each(watermark.until, output, |link, output| {
            let watermark = match link.pause {
                Pause::Never => watermark,
                Pause::Stopped => return,
                Pause::EndedAt(start) => Watermark { since: watermark.since.max(start), ..watermark },
            };
            either!(&mut link.logic, inner => inner.tick(watermark, output));
        });
    }

    pub fn next_due(&mut self) -> Option<Micros> {
        let running = self.links.iter_mut().filter(|link| link.pause != Pause::Stopped);
        running.filter_map(|link| either!(&mut link.logic, inner => inner.next_due())).min()
    }

    /// Writes out the buffered outputs and updates the metrics.
    pub fn flush(&mut self, output: &mut dyn Output) {
        for ChainLink { logic, gauges, .. } in &mut self.links {
            let (entries, size) = either!(logic, inner => inner.state_size());
            let emitter = either!(logic, inner => &mut inner.emitter);
            emitter.flush(output);
            gauges.show([entries, size, emitter.firing]);
        }
        if let Some(passed) = &mut self.passed {
            passed.flush(output);
        }
    }

    /// Returns the alerts that have fired, changed or ended since the last call.
    pub fn take_alert_changes(&mut self) -> AlertChanges {
        let mut changes = AlertChanges::new();
        for link in &mut self.links {
            changes.append(either!(&mut link.logic, inner => &mut inner.emitter.alert_changes));
        }
        changes
    }

    fn take_changes(&mut self) -> StateRows {
        let mut rows = StateRows::default();
        for (link, trigger) in self.links.iter_mut().zip(self.definition.triggers()) {
            let mut push_row = |key: &str, value: Option<&[u8]>| rows.push((&trigger.name, key, value));
            either!(&mut link.logic, inner => inner.take_changes(&mut push_row));
        }
        rows
    }

    /// Ends this definition, and returns all of its state that fits the next.
    fn migrate(
        &mut self,
        next: Option<&StageDefinition>,
        clock: Micros,
        output: &mut dyn Output,
    ) -> StateRows {
        let triggers = self.definition.triggers().to_vec();
        let mut remaining = triggers.iter();
        self.each(clock, output, |link, output| {
            link.stop(clock, output);
            let Some(own) = remaining.next() else { return };
            let successor =
                next.iter().flat_map(|next| next.triggers()).find(|successor| successor.name == own.name);
            match &mut link.logic {
                TriggerLogic::Rules(rules) => {
                    let successor = successor.filter(|successor| successor.script.is_none());
                    let program = successor.and_then(|successor| Program::compile(successor).ok());
                    rules.migrate(own, successor.zip(program.as_ref()), clock, output);
                }
                TriggerLogic::Script(script) => {
                    let successor = successor.filter(|successor| successor.script.is_some());
                    script.migrate(own, successor, clock, output);
                }
            }
        });
        self.mark_all_changed();
        if next.is_some() { self.take_changes() } else { StateRows::default() }
    }

    /// Finds a trigger's logic by the trigger's name.
    fn logic(&mut self, trigger: &str) -> Option<&mut TriggerLogic> {
        let mut links = self.definition.triggers().iter().zip(&mut self.links);
        links.find(|(definition, _)| definition.name == trigger).map(|(_, link)| &mut link.logic)
    }

    /// Calls `act` for each trigger in turn, and gives the later triggers the points that it lets through.
    /// Then flushes.
    fn each(
        &mut self,
        clock: Micros,
        output: &mut dyn Output,
        mut act: impl FnMut(&mut ChainLink, &mut dyn Output),
    ) {
        let mut links = self.links.as_mut_slice();
        while let Some((link, rest)) = links.split_first_mut() {
            act(link, output);
            run_onward(link, rest, &mut self.passed, Arrival { clock, ..Arrival::default() }, output);
            links = rest;
        }
        self.flush(output);
    }
}

/// Gives a batch to the first running trigger that matches it, and that trigger's output to the later ones. A
/// batch that no trigger matches goes to `passed`.
fn run(
    mut links: &mut [ChainLink],
    passed: &mut Option<PassedBatches>,
    batch: &Batch<'_>,
    arrival: Arrival,
    output: &mut dyn Output,
) {
    while let Some((link, rest)) = links.split_first_mut() {
        let chosen = link.selection.columns(batch);
        let is_input =
            !chosen.is_empty() || link.followed.as_mut().is_some_and(|all| !all.columns(batch).is_empty());
        if is_input && link.pause != Pause::Stopped {
            either!(&mut link.logic, inner => inner.take(batch, &chosen, arrival, output));
            run_onward(link, rest, passed, arrival, output);
            return;
        }
        links = rest;
    }
    if let Some(passed) = passed {
        passed.push(batch, arrival.precision, output);
    }
}

/// Gives the `rest` of the chain the points that a BEFORE trigger has let through.
fn run_onward(
    link: &mut ChainLink,
    rest: &mut [ChainLink],
    passed: &mut Option<PassedBatches>,
    arrival: Arrival,
    output: &mut dyn Output,
) {
    let Some(onward) = either!(&mut link.logic, inner => &mut inner.emitter.onward) else { return };
    for (precision, batches) in onward.take() {
        for batch in batches.iter() {
            run(rest, passed, &batch, Arrival { precision, ..arrival }, output);
        }
    }
}
