//! The worker, which reads the journal for its stages, lets time pass for them, and saves their checkpoints.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::oneshot::error::TryRecvError;
use tracing::error;

use super::command::{SharedCommand, WorkerCommand};
use super::cursor::{Cursor, Cursors};
use super::instance::StageInstance;
use super::leases::LeaseWatch;
use super::output::JournalOutput;
use super::versions::StageVersions;
use crate::journal::{Frame, FrameKind, JournalReader, PendingFrame, ReadResult, SyncAck, Tick};
use crate::matching::{Match, ShapeCache};
use crate::metrics::Metrics;
use crate::model::{Micros, PartitionId, batches, clock_at};
use crate::notifier::Notifier;
use crate::source::{WatermarkTracker, Watermarks};
use crate::storage::Storage;
use crate::store::StageChange;
use crate::throttle::Throttle;
use crate::trigger::{Arrival, StageContext, StageDefinition};

/// The least time between checkpoints. The input since the last one is read again after a crash.
/// Outputs are not repeated, so this costs only time.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(5);
/// The longest that the budget for disk writes puts a checkpoint off.
const MAX_CHECKPOINT_DELAY: Duration = Duration::from_secs(3600);
/// About how many bytes a stage's cursor takes in the store.
const CURSOR_ROW_LEN: usize = 64;
/// The time between checkpoints is at least this many times what the last one took.
/// A large state is thus saved less often, so that saving takes a tenth of the time at most.
const CHECKPOINT_PAUSE_FACTOR: u32 = 10;
/// The shortest time between two checks for due timers.
const TIMER_RESOLUTION: Duration = Duration::from_millis(50);
/// The wait after a failure to read the journal.
const READ_RETRY: Duration = Duration::from_secs(1);
/// The longest sleep, and so how soon a jump of the system's clock is noticed.
const MAX_WAIT: Duration = Duration::from_secs(10);

/// Everything that the engine gives a new worker.
pub struct WorkerSetup {
    /// The stages to run. [`Worker::load`] moves them into the instances, and leaves this empty.
    pub all_versions: Vec<StageVersions>,
    /// The worker's own cursor.
    pub cursor: Arc<Cursor>,
    /// All cursors, to which the worker adds one for each stage that it sets aside.
    pub cursors: Cursors,
    pub notifier: Notifier,
    pub storage: Storage,
    pub context: StageContext,
    pub watermarks: Watermarks,
    pub metrics: Metrics,
    /// The most journal bytes to read between checkpoints, since they cannot be removed before the next one.
    pub max_unsaved: u64,
}

/// Says how a worker's run has ended.
///
/// A [`WorkerCommand`] ends the run as `Paused` or `PauseFailed`, as `Finished`, or as `Halted`. Without a
/// command, the run ends as `NoStagesLeft` or `Aborted`. Only after `Paused` does the thread go on to another
/// worker.
pub enum RunOutcome {
    /// The worker was told to pause, and has saved all the state of these instances.
    Paused(Vec<StageInstance>),
    /// The worker was told to pause, but could not save its state, or was aborted while it saved.
    PauseFailed,
    /// The worker was told to finish, and has stopped its stages at the journal's head.
    Finished,
    /// The worker was told to halt, and has stopped its stages where they were.
    Halted,
    /// The worker was given no stage, or all its stages were removed and their removal is saved.
    NoStagesLeft,
    /// The abort token was cancelled, so the stages stay at their last checkpoint.
    Aborted,
}

/// Runs a fixed set of stages on one thread, from one change of configuration to the next that touches them.
pub struct Worker {
    setup: WorkerSetup,
    /// The stage instances, in the order by which the cursor numbers them.
    instances: Vec<StageInstance>,
    reader: JournalReader,
    cache: ShapeCache<[Match]>,
    output: JournalOutput,
    /// The earliest journal offset at which an instance moves on to its next version.
    next_switch: Option<u64>,
    /// When to check the stages' timers again.
    timers_due: Instant,
    /// The sync acknowledgement of the last tick that the worker appended.
    tick_sync_ack: Option<SyncAck>,
    /// Whether the worker has appended a tick, and has since read neither a tick nor to the journal's end.
    has_tick_ahead: bool,
    /// The watermark of the source whose BEFORE triggers this worker runs. The worker holds it back to the
    /// input that has passed those triggers.
    held_watermark: Option<WatermarkTracker>,
    checkpoint_due: Instant,
    /// From this time on, a checkpoint that is due is made whatever the budget says.
    checkpoint_deadline: Instant,
    /// Whether the worker has read a frame or switched a version since the last saved checkpoint.
    has_unsaved: bool,
    /// A checkpoint that could not be saved, and is to be tried again.
    failed_checkpoint: Option<Checkpoint>,
    lease_watch: LeaseWatch,
    failures: Throttle,
}

/// The changes to the stages' state, as of one journal position.
struct Checkpoint {
    position: u64,
    changes: Vec<StageChange>,
}

impl Worker {
    /// Makes an instance of each stage in the setup. Where one of the `former` worker's instances fits, it
    /// goes on with the state that it has in memory. The others load their state from the store.
    pub fn load(mut setup: WorkerSetup, former: Vec<StageInstance>) -> Self {
        let all_versions = std::mem::take(&mut setup.all_versions);
        let WorkerSetup { storage, context, watermarks, .. } = &setup;
        let mut output =
            JournalOutput::new(storage.journal.clone(), storage.dead_letters.clone(), context.abort.clone());
        if let Some(StageDefinition::Before { source, .. }) =
            all_versions.iter().flat_map(StageVersions::definitions).next()
        {
            output.source.clone_from(source);
        }
        let held_watermark = watermarks.of(&output.source);
        if let Some(watermark) = &held_watermark {
            watermark.hold_at(Some(0));
        }
        let mut former =
            BTreeMap::from_iter(former.into_iter().map(|instance| (instance.name().to_owned(), instance)));
        let checkpoints = storage.journal.checkpoints();
        let mut instances = Vec::with_capacity(all_versions.len());
        for stage_versions in all_versions {
            let running =
                former.remove(&stage_versions.name).filter(|instance| instance.can_continue(&stage_versions));
            let continued =
                running.and_then(|instance| instance.continue_with(stage_versions.clone(), context).ok());
            instances
                .push(continued.unwrap_or_else(|| StageInstance::load(stage_versions, &setup, &checkpoints)));
        }
        Self {
            instances,
            reader: storage.journal.reader(),
            cache: ShapeCache::default(),
            output,
            next_switch: Some(0),
            timers_due: Instant::now(),
            tick_sync_ack: None,
            has_tick_ahead: false,
            held_watermark,
            checkpoint_due: Instant::now(),
            checkpoint_deadline: Instant::now(),
            has_unsaved: true,
            failed_checkpoint: None,
            lease_watch: LeaseWatch::default(),
            failures: Throttle::default(),
            setup,
        }
    }

    /// Starts the stages that are new, and reads the journal until the run ends.
    pub fn run(mut self, command: &SharedCommand) -> RunOutcome {
        let now = clock_at(SystemTime::now());
        for instance in &mut self.instances {
            if !instance.has_started {
                instance.start(now, &self.setup, &mut self.output);
            }
        }
        let outcome = self.work(command);
        if let Some(watermark) = &self.held_watermark {
            // After a pause, the watermark stays held for the next worker.
            let has_paused = matches!(outcome, RunOutcome::Paused(_));
            watermark.hold_at(has_paused.then_some(0));
        }
        outcome
    }

    /// The worker's main loop. Each turn checks the command, does the work that is due, and reads one frame.
    fn work(&mut self, command: &SharedCommand) -> RunOutcome {
        while !self.setup.context.abort.is_cancelled() {
            let position = self.setup.cursor.next();
            self.reach(position);
            // The command is read before the journal. In the other order, a frame could arrive between an
            // empty read and `Finish`, and would stay unread.
            let may_finish = match command.get() {
                WorkerCommand::Run => false,
                WorkerCommand::Finish => true,
                WorkerCommand::Pause => return self.pause(position),
                WorkerCommand::Halt => {
                    self.stop(position);
                    return RunOutcome::Halted;
                }
            };
            let wait = self.run_due_work(position);
            if self.failed_checkpoint.is_none() && self.instances.iter().all(StageInstance::is_removed) {
                self.setup.cursor.release();
                return RunOutcome::NoStagesLeft;
            }
            match self.setup.cursor.read_next(&mut self.reader) {
                Ok(ReadResult::Frame(frame)) => self.process_frame(&frame),
                Ok(ReadResult::SkipTo(_)) => self.has_unsaved = true,
                Ok(ReadResult::Nothing) if may_finish => {
                    self.stop(position);
                    return RunOutcome::Finished;
                }
                Ok(ReadResult::Nothing) => {
                    self.hold_watermark_at(None);
                    self.has_tick_ahead = false;
                    self.setup.notifier.wait(wait);
                }
                Err(cause) => {
                    self.log_failure("cannot read the journal for triggers; trying again", &cause.into());
                    self.setup.notifier.wait(READ_RETRY);
                }
            }
        }
        RunOutcome::Aborted
    }

    /// Saves all state, and gives up the instances if that succeeds.
    fn pause(&mut self, position: u64) -> RunOutcome {
        if self.save_all(position) {
            RunOutcome::Paused(std::mem::take(&mut self.instances))
        } else {
            RunOutcome::PauseFailed
        }
    }

    /// Holds the source's watermark back at `time`, or releases it with `None`, if this worker runs BEFORE
    /// triggers.
    ///
    /// The hold stays as it is while they are set aside. They then let no point through, so time must not
    /// move on for the other triggers.
    fn hold_watermark_at(&self, time: Option<Micros>) {
        if let Some(watermark) = &self.held_watermark
            && !self.instances.iter().any(StageInstance::is_set_aside)
        {
            watermark.hold_at(time);
        }
    }

    /// Gives a frame to the stages that take it, and appends their outputs to the journal.
    fn process_frame(&mut self, frame: &Frame) {
        self.reach(frame.offset);
        self.hold_watermark_at(Some(clock_at(frame.received)));
        self.output.received = frame.received;
        self.output.partition_id = frame.partition_id;
        let used = match &frame.kind {
            FrameKind::Output { .. } => BTreeSet::new(),
            FrameKind::Tick(tick) => self.process_tick(frame, tick),
            FrameKind::Input | FrameKind::BeforeInput | FrameKind::Resent { .. } => {
                self.process_batches(frame)
            }
        };
        if !used.is_empty() {
            self.timers_due = self.timers_due.min(Instant::now() + TIMER_RESOLUTION);
        }
        for index in used {
            if let Some(instance) = self.instances.get_mut(index) {
                // A replay runs a script after its `onStart`, and perhaps in a new version, so it must stay
                // short.
                if instance.stage().is_some_and(|stage| stage.definition.has_script()) {
                    self.checkpoint_deadline = self.checkpoint_due;
                }
                instance.end_frame(frame, &mut self.output);
                instance.set_aside_if_failed(&self.setup);
            }
        }
        self.output.end_frame();
        self.has_unsaved = true;
    }

    /// Gives a tick to each instance whose state does not include it yet. Returns the indexes of those
    /// instances.
    fn process_tick(&mut self, frame: &Frame, tick: &Tick) -> BTreeSet<usize> {
        self.has_tick_ahead = false;
        let mut used = BTreeSet::new();
        for (index, instance) in self.instances.iter_mut().enumerate() {
            if instance.awaits(frame) {
                instance.tick(frame, tick, &self.setup, &mut self.output);
                used.insert(index);
            }
        }
        used
    }

    /// Gives each batch of a frame to the instances that it matches. Returns the indexes of those instances.
    fn process_batches(&mut self, frame: &Frame) -> BTreeSet<usize> {
        let cursor = &self.setup.cursor;
        let arrival = Arrival::of(frame);
        let mut used = BTreeSet::new();
        for batch in batches(frame.batch_bytes()) {
            let matches = cursor.matches(&batch, &mut self.cache);
            for index in matches.iter().filter_map(|found| cursor.instance_for(found, frame)) {
                let Some(instance) = self.instances.get_mut(index) else { continue };
                instance.process(frame, &mut self.output, |stage, output| match &frame.kind {
                    FrameKind::Resent { trigger } => stage.take_from(trigger, &batch, arrival, output),
                    _ => stage.take(&batch, arrival, output),
                });
                used.insert(index);
            }
        }
        used
    }

    /// Does what is due before the frame at `position`: changes of version, leases and barriers.
    fn reach(&mut self, position: u64) {
        self.switch_versions(position);
        if self.lease_watch.serve(position, &mut self.instances, &self.setup, &mut self.output) {
            self.timers_due = self.timers_due.min(Instant::now() + TIMER_RESOLUTION);
        }
    }

    /// Moves each instance on to the version that holds at `position`. A switch makes a checkpoint and a
    /// check of the timers due at once.
    fn switch_versions(&mut self, position: u64) {
        if self.next_switch.is_some_and(|switch| switch <= position) {
            self.output.received = SystemTime::now();
            for instance in &mut self.instances {
                instance.switch_version(position, &self.setup, &mut self.output);
            }
            // A stage that has come back after its removal must take the leases up.
            self.lease_watch = LeaseWatch::default();
            self.next_switch = self.instances.iter().filter_map(StageInstance::next_switch).min();
            self.has_unsaved = true;
            self.checkpoint_due = Instant::now();
            self.checkpoint_deadline = Instant::now();
            self.timers_due = Instant::now();
        }
    }

    /// Runs the check of the timers and the checkpoint if they are due, and returns the time until the next.
    fn run_due_work(&mut self, position: u64) -> Duration {
        let now = Instant::now();
        if now >= self.timers_due {
            self.timers_due = now + self.check_timers();
        }
        let is_urgent = self.failed_checkpoint.is_none()
            && position.saturating_sub(self.setup.cursor.saved()) > self.setup.max_unsaved;
        if self.has_unsaved && (now >= self.checkpoint_due || is_urgent) {
            if is_urgent || now >= self.checkpoint_deadline || self.is_checkpoint_worthwhile() {
                self.checkpoint(position);
            } else {
                self.checkpoint_due = now + CHECKPOINT_INTERVAL;
            }
        }
        let due = if self.has_unsaved { self.timers_due.min(self.checkpoint_due) } else { self.timers_due };
        due.saturating_duration_since(now)
    }

    /// Whether the budget allows a checkpoint, or the journal needs one before it can remove a segment.
    fn is_checkpoint_worthwhile(&self) -> bool {
        let Storage { checkpoint_budget, journal, .. } = &self.setup.storage;
        checkpoint_budget.allows(journal.disk_writes()) || self.setup.cursor.saved() < journal.sealed_end()
    }

    /// Appends a tick if a stage needs one, and returns the time until the next check.
    ///
    /// For a stage, time passes only through the journal. So it needs a tick when its watermark has reached
    /// one of its timers, and also when its partitions have changed.
    fn check_timers(&mut self) -> Duration {
        let tick = self.setup.watermarks.tick();
        let now = clock_at(SystemTime::now());
        let mut earliest = Micros::MAX;
        let mut needs_tick = false;
        for stage in self.instances.iter_mut().filter_map(StageInstance::stage) {
            needs_tick |= stage.is_reassigned(&tick);
            let Some(due) = stage.next_due() else { continue };
            earliest = earliest.min(due);
            let Some(watermark) = stage.watermark(&tick) else { continue };
            if due <= watermark.until {
                needs_tick = true;
            } else if due <= now {
                ask_for_watermarks(&stage.definition, &tick, &self.setup.watermarks);
            }
        }
        for (due, source, watermark) in
            self.instances.iter_mut().flat_map(|instance| instance.partitions.timers(&tick))
        {
            earliest = earliest.min(due);
            if watermark.is_some_and(|watermark| due <= watermark.until) {
                needs_tick = true;
            } else if due <= now
                && let Some(tracker) = self.setup.watermarks.of(source)
            {
                tracker.ask();
            }
        }
        let is_tick_unsynced = self
            .tick_sync_ack
            .as_mut()
            .is_some_and(|sync_ack| sync_ack.try_recv() == Err(TryRecvError::Empty));
        if needs_tick && !is_tick_unsynced && !self.has_tick_ahead {
            self.has_tick_ahead = true;
            // The tick is appended like a source's frame, so that it overtakes no point that waits for room.
            self.tick_sync_ack = Some(self.setup.storage.journal.append(PendingFrame::tick(tick)));
        }
        let ahead = earliest.saturating_sub(now).max(0);
        Duration::from_micros(ahead.unsigned_abs()).clamp(TIMER_RESOLUTION, MAX_WAIT)
    }

    /// Syncs the outputs, and then saves the stages' state as of `position`.
    /// If an earlier checkpoint has failed, that one is saved instead.
    fn checkpoint(&mut self, position: u64) {
        let began = Instant::now();
        if !self.output.sync() {
            return;
        }
        let checkpoint = match self.failed_checkpoint.take() {
            Some(failed) => failed,
            None => {
                let changes = self.instances.iter_mut().filter_map(|instance| instance.checkpoint(position));
                Checkpoint { position, changes: changes.collect() }
            }
        };
        for instance in &mut self.instances {
            instance.set_aside_if_failed(&self.setup);
        }
        // An abort cuts short the saving of a script's state too, so the changes may be incomplete.
        if self.setup.context.abort.is_cancelled() {
            return;
        }
        match self.setup.storage.store.save_stages(&checkpoint.changes) {
            Ok(()) => {
                self.setup.cursor.set_saved(checkpoint.position);
                for change in &checkpoint.changes {
                    let is_removed = change.forgets && change.cursor.is_none();
                    if is_removed {
                        self.output.remove_checkpoint(&change.stage);
                        self.setup
                            .storage
                            .leases
                            .remove_stage(&change.stage, self.setup.storage.journal.head());
                    }
                }
                self.has_unsaved = checkpoint.position < position;
                let row_bytes = checkpoint.changes.iter().map(|change| CURSOR_ROW_LEN + change.rows.size());
                self.setup.storage.checkpoint_budget.spend(row_bytes.sum());
                if !self.has_unsaved {
                    self.checkpoint_deadline = Instant::now() + MAX_CHECKPOINT_DELAY;
                }
            }
            Err(cause) => {
                self.log_failure("cannot save the state of triggers; trying again", &cause);
                self.failed_checkpoint = Some(checkpoint);
            }
        }
        self.checkpoint_due =
            Instant::now() + CHECKPOINT_INTERVAL.max(began.elapsed() * CHECKPOINT_PAUSE_FACTOR);
    }

    /// Tells each stage that the run ends, and saves all state.
    fn stop(&mut self, position: u64) {
        self.output.received = SystemTime::now();
        self.output.partition_id = PartitionId::UNKNOWN;
        let now = clock_at(self.output.received);
        for stage in self.instances.iter_mut().filter_map(StageInstance::stage) {
            stage.stop(now, &mut self.output);
        }
        self.save_all(position);
    }

    /// Saves any checkpoint that has failed, and then one at `position`. Returns whether all state is saved.
    fn save_all(&mut self, position: u64) -> bool {
        if self.failed_checkpoint.is_some() {
            self.checkpoint(position);
        }
        self.checkpoint(position);
        self.failed_checkpoint.is_none() && !self.setup.context.abort.is_cancelled()
    }

    /// Logs an error, unless one was logged recently.
    fn log_failure(&self, what: &str, cause: &anyhow::Error) {
        if self.failures.allows() {
            error!(cause = format!("{cause:#}"), "{what}");
        }
    }
}

/// Asks the sources on which a stage's timers depend to advance their watermarks to the present.
fn ask_for_watermarks(definition: &StageDefinition, tick: &Tick, watermarks: &Watermarks) {
    for (source, snapshot) in tick {
        if definition.listens_to(source, snapshot)
            && let Some(watermark) = watermarks.of(source)
        {
            watermark.ask();
        }
    }
}
