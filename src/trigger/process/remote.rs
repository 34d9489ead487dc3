//! Stands in for a stage that runs in a child process, and rebuilds it there after that has ended.
//!
//! A stage is its last snapshot and the commands since. Those are run again with their outputs muted,
//! as after a crash of the main process. So the call that ended the child loses its points to the dead
//! letters, and nothing else is lost but the script's variables.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use tracing::{error, warn};

use super::child::{ChildEffect, ChildEnded, ChildStep, ScriptProcess};
use super::protocol::{ChildRequest, OutputRecord, StepReport};
use super::snapshot::Snapshot;
use crate::metrics::{AlertChanges, TriggerMetrics};
use crate::model::{Batch, Batches, Micros};
use crate::store::StateRows;
use crate::throttle::Throttle;
use crate::trigger::chain::{Gauges, StageCommand};
use crate::trigger::output::{DiscardingOutput, SPILL_LEN};
use crate::trigger::{Arrival, Output, StageContext, StageDefinition};

/// The stage fails when its child has ended this many times within one command, with no call to blame.
const MAX_UNEXPLAINED_ENDS: usize = 3;
/// A snapshot is taken once the logged commands are this many times the size of the last snapshot's changes,
/// within the bounds below.
const LOG_FACTOR: usize = 8;
const MIN_LOG_LEN: usize = 1 << 20;
const MAX_LOG_LEN: usize = 32 << 20;
/// A command's outputs are held back until it is done, unless they are longer than this.
const MAX_HELD_LEN: usize = 4 << 20;

/// The main process's proxy for a chain of triggers that runs in a child process.
pub struct RemoteChain {
    child: StageHandle,
    /// The value of [`ScriptProcess::ends`] when the stage last ran a step. If that has changed since, the
    /// stage must be rebuilt.
    loaded_at: Option<u64>,
    /// The step that loads the stage's definition.
    load: ChildStep,
    /// The stage's state at the last snapshot. `None` before the first.
    snapshot: Option<Snapshot>,
    /// The `Start` command, if the stage was running when the snapshot was taken.
    start: Option<ChildStep>,
    /// The last `Reassign` command before the snapshot. It tells which partitions are another worker's, which
    /// no snapshot holds.
    reassign: Option<ChildStep>,
    /// The commands since the snapshot.
    log: Vec<ChildStep>,
    /// The size of `log`, in bytes.
    log_len: usize,
    /// The size of `log` above which the next snapshot is taken.
    max_log_len: usize,
    /// Batches that will go to the child together, since each exchange costs more than many calls.
    waiting: Option<WaitingBatches>,
    /// The gauges of each trigger.
    gauges: Vec<Gauges>,
    /// The changes that the list of firing alerts has yet to get.
    pub alert_changes: AlertChanges,
    next_due: Option<Micros>,
    takes_rows: bool,
    /// Why the stage cannot be run. Once this is set, every command fails.
    failure: Option<String>,
    /// The triggers' names, for log lines.
    triggers: String,
    /// Limits the warnings about restarts of the child.
    end_logs: Throttle,
}

/// Batches that are gathered for one [`StageCommand::Take`].
struct WaitingBatches {
    /// The trigger to begin at, if that is not the stage's first.
    first: Option<String>,
    arrival: Arrival,
    batches: Batches,
}

/// A stage's registration with its process. Dropping the handle unloads the stage.
struct StageHandle {
    process: Rc<RefCell<ScriptProcess>>,
    /// The stage's number within the process.
    number: u64,
    context: StageContext,
    /// Whether the child announces each call. This is set after an unexplained end, to find the call to
    /// blame.
    announces_calls: bool,
}

impl StageHandle {
    fn run(&self, step: &mut ChildStep, take: &mut dyn FnMut(ChildEffect)) -> Result<StepReport, ChildEnded> {
        self.process.borrow_mut().run(self.number, step, self.announces_calls, &self.context, take)
    }

    /// Runs a step again, and discards its effects, which were passed on the first time. The inner result is
    /// the step's own outcome.
    fn rerun(&self, step: &mut ChildStep) -> Result<Result<(), String>, ChildEnded> {
        Ok(self.run(step, &mut drop)?.outcome.map(drop))
    }
}

impl Drop for StageHandle {
    fn drop(&mut self) {
        self.process.borrow_mut().remove_stage(self.number);
    }
}

impl RemoteChain {
    /// Loads a stage in this thread's child process.
    pub fn load(definition: &StageDefinition, context: &StageContext) -> Result<Self, String> {
        let json = serde_json::to_string(definition).map_err(|cause| cause.to_string())?;
        let process = ScriptProcess::for_this_thread();
        let number = process.borrow_mut().add_stage();
        let names = Vec::from_iter(definition.triggers().iter().map(|trigger| trigger.name.as_str()));
        let metrics = names.iter().map(|name| context.metrics.get(*name).cloned().unwrap_or_default());
        let mut chain = Self {
            child: StageHandle { process, number, context: context.clone(), announces_calls: false },
            loaded_at: None,
            load: ChildRequest::Load(json.clone()).into(),
            snapshot: None,
            start: None,
            reassign: None,
            log: Vec::new(),
            log_len: 0,
            max_log_len: MIN_LOG_LEN,
            waiting: None,
            gauges: metrics.map(Gauges::new).collect(),
            alert_changes: AlertChanges::new(),
            next_due: None,
            takes_rows: false,
            failure: None,
            triggers: names.join(", "),
            end_logs: Throttle::default(),
        };
        chain.run(&mut ChildRequest::Load(json).into(), &mut DiscardingOutput)?;
        Ok(chain)
    }

    pub fn takes_rows(&self) -> bool {
        self.takes_rows
    }

    pub fn next_due(&self) -> Option<Micros> {
        self.next_due
    }

    /// Returns why the stage cannot be run, if it has failed for good.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    /// Queues a batch for the child. The waiting batches are sent first if this one cannot join them. `first`
    /// is the trigger to begin at, if that is not the stage's first.
    pub fn take(
        &mut self,
        first: Option<&str>,
        batch: &Batch<'_>,
        arrival: Arrival,
        output: &mut dyn Output,
    ) {
        let fits = self.waiting.as_ref().is_some_and(|waiting| {
            waiting.first.as_deref() == first
                && waiting.arrival == arrival
                && waiting.batches.as_bytes().len() < SPILL_LEN
        });
        if !fits {
            self.flush(output);
        }
        let waiting = self.waiting.get_or_insert_with(|| WaitingBatches {
            first: first.map(String::from),
            arrival,
            batches: Batches::default(),
        });
        waiting.batches.push(batch);
    }

    /// Sends the waiting batches to the child.
    pub fn flush(&mut self, output: &mut dyn Output) {
        if let Some(WaitingBatches { first, arrival, batches }) = self.waiting.take() {
            // The caller learns of an error from `failure`.
            let _ = self.run_and_log(StageCommand::Take(first, arrival, batches), output);
        }
    }

    /// Runs a command, after the batches that are waiting.
    pub fn execute(&mut self, command: StageCommand, output: &mut dyn Output) -> Result<StateRows, String> {
        self.flush(output);
        match command {
            StageCommand::TakeChanges => Ok(self.take_snapshot()?.take_unsaved()),
            StageCommand::Migrate(..) => self.run(&mut ChildRequest::Run(command).into(), output),
            _ => self.run_and_log(command, output),
        }
    }

    /// Runs a command and logs it for a later rebuild. Takes a snapshot if the log has grown too long.
    fn run_and_log(&mut self, command: StageCommand, output: &mut dyn Output) -> Result<StateRows, String> {
        self.log_len += size_of::<ChildStep>();
        if let StageCommand::Take(.., batches) = &command {
            self.log_len += batches.as_bytes().len();
        }
        let mut step = ChildRequest::Run(command).into();
        let outcome = self.run(&mut step, output);
        self.log.push(step);
        if self.log_len > self.max_log_len {
            self.take_snapshot()?;
        }
        outcome
    }

    /// Fetches the changed rows from the child, merges them into the snapshot, and empties the log.
    fn take_snapshot(&mut self) -> Result<&mut Snapshot, String> {
        let changes =
            self.run(&mut ChildRequest::Run(StageCommand::TakeChanges).into(), &mut DiscardingOutput)?;
        let snapshot = self.snapshot.get_or_insert_default();
        for step in std::mem::take(&mut self.log) {
            match &step.request {
                ChildRequest::Run(StageCommand::Restore(rows)) => snapshot.update(rows, false),
                ChildRequest::Run(StageCommand::Start(_)) => self.start = Some(step),
                ChildRequest::Run(StageCommand::Stop(_)) => self.start = None,
                ChildRequest::Run(StageCommand::Reassign(_)) => self.reassign = Some(step),
                _ => {}
            }
        }
        snapshot.update(&changes, true);
        self.log_len = 0;
        self.max_log_len = (LOG_FACTOR * changes.size()).clamp(MIN_LOG_LEN, MAX_LOG_LEN);
        Ok(snapshot)
    }

    /// Runs a step to its end, in as many processes as that takes.
    fn run(&mut self, step: &mut ChildStep, output: &mut dyn Output) -> Result<StateRows, String> {
        let mut effects = StepEffects::default();
        let mut unexplained_ends = 0;
        let metrics = self.child.context.metrics.clone();
        self.child.announces_calls = false;
        loop {
            if self.child.context.abort.is_cancelled() && self.failure.is_none() {
                self.failure = Some("the script's run was cut short".into());
            }
            if let Some(failure) = &self.failure {
                return Err(failure.clone());
            }
            effects.begin_attempt();
            match self.attempt(step, &mut |effect| effects.take(effect, output, &metrics)) {
                Ok(Ok(report)) => {
                    effects.pass_on(output);
                    return self.take_report(report);
                }
                Ok(Err(problem)) => {
                    self.fail(format!("the script cannot be rebuilt after its process has ended: {problem}"));
                }
                Err(_) if self.child.context.abort.is_cancelled() => {}
                Err(ChildEnded::ByACall) => {}
                Err(ChildEnded::Unexplained(cause)) => {
                    unexplained_ends += 1;
                    self.child.announces_calls = true;
                    if unexplained_ends == MAX_UNEXPLAINED_ENDS {
                        self.fail(format!("the script's process does not keep running: {cause}"));
                    } else if self.end_logs.allows() {
                        warn!(trigger = self.triggers, cause, "a script's process is started again");
                    }
                }
            }
        }
    }

    /// Tries a step once, after rebuilding the stage if its process has ended. The inner error says why the
    /// stage cannot be rebuilt.
    fn attempt(
        &mut self,
        step: &mut ChildStep,
        take: &mut dyn FnMut(ChildEffect),
    ) -> Result<Result<StepReport, String>, ChildEnded> {
        let ends = self.child.process.borrow().ends;
        if self.loaded_at.is_some_and(|loaded_at| loaded_at != ends)
            && let Err(problem) = self.rebuild()?
        {
            return Ok(Err(problem));
        }
        let report = self.child.run(step, take)?;
        self.loaded_at = Some(ends);
        Ok(Ok(report))
    }

    /// Loads the stage in a new process, restores its snapshot, and runs the logged commands again. The inner
    /// error says why that is impossible.
    fn rebuild(&mut self) -> Result<Result<(), String>, ChildEnded> {
        if let Err(problem) = self.child.rerun(&mut self.load)? {
            return Ok(Err(problem));
        }
        if let Some(snapshot) = &self.snapshot {
            for command in
                [StageCommand::BeginRestore].into_iter().chain(snapshot.all().map(StageCommand::Restore))
            {
                match self.child.rerun(&mut ChildRequest::Run(command).into()) {
                    Ok(Ok(())) => {}
                    Err(ChildEnded::ByACall) => {
                        return Ok(Err("restoring its state has ended the process".into()));
                    }
                    other => return other,
                }
            }
        }
        for step in self.start.iter_mut().chain(&mut self.reassign).chain(&mut self.log) {
            // The step's outcome was handled when it first ran.
            let _ = self.child.rerun(step)?;
        }
        Ok(Ok(()))
    }

    /// Applies a report's status and metrics, and returns the step's outcome.
    fn take_report(&mut self, report: StepReport) -> Result<StateRows, String> {
        self.next_due = report.next_due;
        self.takes_rows = report.takes_rows;
        self.alert_changes.extend(report.alert_changes);
        if let Some(tracer) = self.child.context.tracer() {
            let (steps, has_missed) = report.traced;
            for step in &steps {
                tracer.record(step);
            }
            if has_missed {
                tracer.report_missed();
            }
        }
        for (gauges, counts) in self.gauges.iter_mut().zip(report.counts) {
            gauges.show(counts.gauges);
            let metrics = &gauges.metrics;
            for (counter, count) in metrics.counters().zip(counts.counters).filter(|(_, count)| *count > 0) {
                counter.inc_by(count);
            }
            for seen in counts.warnings {
                metrics.warnings.report(seen.warning, seen.count, || seen.example);
            }
            if let Some(cause) = counts.last_error {
                metrics.last_error.set(&cause);
            }
        }
        report.outcome
    }

    /// Logs the problem, and marks the stage as failed for good.
    fn fail(&mut self, problem: String) {
        error!(trigger = self.triggers, problem, "a script cannot be run");
        for gauges in &self.gauges {
            gauges.metrics.script_errors.inc();
        }
        self.failure = Some(problem);
        self.next_due = None;
    }
}

/// Passes each output of a step on once, however many attempts the step takes.
#[derive(Default)]
struct StepEffects {
    /// The outputs of this attempt that are not yet passed on.
    held: Vec<OutputRecord>,
    /// The size of `held`, in bytes.
    held_len: usize,
    /// The effects that this attempt has produced.
    given: EffectCounts,
    /// The effects that any attempt has passed on. For dead letters, the number that were counted in the
    /// metrics.
    passed: EffectCounts,
}

/// Numbers of effects, by kind.
#[derive(Clone, Copy, Default)]
struct EffectCounts {
    outputs: usize,
    log_lines: usize,
    dead_letters: usize,
}

impl StepEffects {
    /// Forgets the last attempt, except for what it has passed on.
    fn begin_attempt(&mut self) {
        *self = Self { passed: self.passed, ..Self::default() };
    }

    /// Takes an effect from the child, unless an earlier attempt has passed it on. An output is held, and a
    /// log line is written at once.
    fn take(
        &mut self,
        effect: ChildEffect,
        output: &mut dyn Output,
        metrics: &BTreeMap<String, TriggerMetrics>,
    ) {
        let Self { given, passed, .. } = self;
        match effect {
            ChildEffect::Output(record, len) => {
                if let OutputRecord::DeadLetter { trigger, reason, points, .. } = &record {
                    given.dead_letters += 1;
                    if given.dead_letters > passed.dead_letters
                        && let Some(metrics) = metrics.get(trigger)
                    {
                        passed.dead_letters = given.dead_letters;
                        metrics.dead_lettered.inc_by(points.iter().map(|batch| batch.points() as u64).sum());
                        metrics.last_error.set(reason);
                    }
                }
                given.outputs += 1;
                if given.outputs > passed.outputs {
                    self.held.push(record);
                    self.held_len += len;
                }
                if self.held_len > MAX_HELD_LEN {
                    self.pass_on(output);
                }
            }
            // Only a stream's script gives rows.
            ChildEffect::Rows(_) => {}
            ChildEffect::Log(line) => {
                given.log_lines += 1;
                if given.log_lines > passed.log_lines {
                    passed.log_lines += 1;
                    line.log();
                }
            }
        }
    }

    /// Passes the held outputs to `output`.
    fn pass_on(&mut self, output: &mut dyn Output) {
        self.passed.outputs += self.held.len();
        self.held_len = 0;
        for record in self.held.drain(..) {
            match record {
                OutputRecord::Points(frame_kind, precision, batches) => {
                    output.output(&frame_kind, precision, &batches);
                }
                OutputRecord::DeadLetter { trigger, reason, precision, points } => {
                    output.dead_letter(&trigger, reason, precision, &points);
                }
            }
        }
    }
}
