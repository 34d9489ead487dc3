//! The thread that gives the backfills turns, each as far as its trigger's sinks keep up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::job::{JobKey, JobRecord};
use super::run::Outputs;
use super::{BackfillRun, Backfills, Extent, JobState, JobStatus, backfill_caveat, why_no_backfill};
use crate::config::{Config, Trigger};
use crate::engine::failed_points_letter;
use crate::journal::{Checkpoints, PendingFrame, SyncAck};
use crate::metrics::Metrics;
use crate::model::PartitionId;
use crate::source::{HISTORY_WANTED_KEY, HistoryError, checkpoint_key};
use crate::throttle::Throttle;
use crate::topology::LagMeter;

/// The most jobs that have sessions and state at once.
const MAX_OPEN_RUNS: usize = 4;
/// A run that has not advanced for this long makes way for another job.
const YIELD_AFTER: Duration = Duration::from_secs(10);
/// The waits for sinks double from the first of these to the second.
const WAITS: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(200));
/// How often a scheduler without jobs looks whether a source has asked for its history.
const IDLE_WAIT: Duration = Duration::from_secs(1);
/// The waits after an error that may pass, and after one that an operator must mend.
const RETRY_DELAY: Duration = Duration::from_secs(2);
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(30);

/// A job that is being worked on.
struct OpenRun {
    run: BackfillRun,
    /// The job's record as of the run's last slice. Within a device, this is ahead of the stored record.
    record: JobRecord,
    /// The job's token, which the run stops by.
    cancel: CancellationToken,
    advanced_at: Instant,
    /// Says when the last slice is on disk. The next one is queried meanwhile.
    syncing: Option<SyncAck>,
}

pub(super) struct Scheduler {
    backfills: Backfills,
    lag_meter: LagMeter,
    metrics: Metrics,
    runs: BTreeMap<JobKey, OpenRun>,
    retry_at: BTreeMap<JobKey, Instant>,
    failures: Throttle,
}

impl Scheduler {
    pub fn new(backfills: Backfills, lag_meter: LagMeter, metrics: Metrics) -> Self {
        Self {
            backfills,
            lag_meter,
            metrics,
            runs: BTreeMap::new(),
            retry_at: BTreeMap::new(),
            failures: Throttle::default(),
        }
    }

    pub fn run(mut self, config: impl Fn() -> Arc<Config>) {
        let mut wait = WAITS.0;
        while !self.backfills.stop.is_cancelled() {
            adopt_wanted_history(&self.backfills, &config());
            let mut jobs = Vec::new();
            for (key, job) in
                self.backfills.jobs.lock().iter().filter(|(_, job)| !job.status.state.has_ended())
            {
                jobs.push((key.clone(), job.status.clone(), job.cancel.clone()));
            }
            self.runs.retain(|_, open| !open.cancel.is_cancelled());
            self.metrics.backfills().set(jobs.len() as i64);
            if jobs.is_empty() {
                self.backfills.notifier.wait(IDLE_WAIT);
                continue;
            }
            // The head is read first, so that the lags can only make a trigger seem further behind.
            let head = self.backfills.storage.journal.head();
            let lags = self.lag_meter.measure();
            let mut has_advanced = false;
            for (key, status, cancel) in jobs {
                let lag = lags.get(&key.trigger).map_or(0, |lag| lag.bytes);
                has_advanced |= self.give_turn(&config(), &key, &status, &cancel, (head, lag));
            }
            if has_advanced {
                wait = WAITS.0;
            } else {
                self.backfills.notifier.wait(wait);
                wait = WAITS.1.min(2 * wait);
            }
        }
    }

    /// Moves a job on if possible. `lag` is how far the job's trigger was behind `head`. Returns whether a
    /// slice was read.
    fn give_turn(
        &mut self,
        config: &Config,
        key: &JobKey,
        status: &JobStatus,
        cancel: &CancellationToken,
        (head, lag): (u64, u64),
    ) -> bool {
        let trigger = config.triggers.get(&key.trigger).filter(|trigger| {
            trigger.selector.sees(&key.source)
                && config.sources.contains_key(&key.source)
                && why_no_backfill(trigger).is_none()
        });
        let Some(trigger) = trigger.filter(|_| !cancel.is_cancelled()) else {
            // A stop cancels the jobs' tokens too, and must leave the jobs stored.
            if !self.backfills.stop.is_cancelled() {
                self.cancel(key);
            }
            return false;
        };
        if let JobState::Delivering(end) = status.state {
            if head.saturating_sub(lag) >= end {
                info!(
                    trigger = key.trigger,
                    source = key.source,
                    points = status.record.points,
                    "a backfill is done"
                );
                self.update(key, |status| status.state = JobState::Done);
            }
            return false;
        }
        // The live points wait behind what a backfill has journalled, so that is kept small.
        let has_room = lag <= 2 * self.backfills.storage.journal.max_bulk_len() as u64;
        if trigger.logic.is_stopped() {
            let problem = HistoryError::lasting(format!(
                "the trigger `{}` is stopped; run START TRIGGER to go on",
                key.trigger
            ));
            self.update(key, |status| status.problem = Some(problem));
            return false;
        }
        if !has_room || self.retry_at.get(key).is_some_and(|at| Instant::now() < *at) {
            return false;
        }
        match self.read_slice(config, key, trigger, &status.record, cancel) {
            Ok(has_advanced) => has_advanced,
            Err(_) if cancel.is_cancelled() => false,
            Err(error) => {
                self.fail(key, error);
                false
            }
        }
    }

    /// Journals a job's next slice, unless too many runs are open or the query must wait for the rate.
    /// Returns whether a slice was journalled.
    fn read_slice(
        &mut self,
        config: &Config,
        key: &JobKey,
        trigger: &Trigger,
        stored: &JobRecord,
        cancel: &CancellationToken,
    ) -> Result<bool, HistoryError> {
        let Some(mut open) = self.take_run(config, key, trigger, stored, cancel)? else { return Ok(false) };
        if !open.run.query_lock.delay().is_zero() {
            open.advanced_at = Instant::now();
            self.runs.insert(key.clone(), open);
            return Ok(false);
        }
        let record = &mut open.record;
        let stepped = open.run.step(|run, outputs, slice| {
            record.points += outputs.points();
            record.failed += outputs.failed_points();
            record.cursor.clone_from(&slice.cursor);
            let is_stored = run.can_resume_after(&slice);
            let checkpoint = match &slice.cursor {
                None => Some(Vec::new()),
                Some(_) => is_stored.then(|| record.to_json()),
            };
            // The checkpoint moves past the failed points, so their dead letters must be stored first.
            self.store_failed(key, &outputs)?;
            Ok((slice, is_stored, self.journal(key, &outputs, checkpoint, cancel)))
        });
        // A query that has failed can be made again. After any other error the run is dropped, and a new one goes
        // on from the stored record.
        let (slice, is_stored, synced) = match stepped {
            Ok(Some(stepped)) => stepped?,
            Ok(None) => {
                open.advanced_at = Instant::now();
                self.runs.insert(key.clone(), open);
                return Ok(true);
            }
            Err(error) => {
                if error.may_pass {
                    self.runs.insert(key.clone(), open);
                }
                return Err(error);
            }
        };
        let Some(synced) = synced else { return Ok(false) };
        let awaited = if slice.cursor.is_some() { open.syncing.replace(synced) } else { Some(synced) };
        if let Some(awaited) = awaited {
            awaited.blocking_recv().map_err(HistoryError::passing)?;
        }
        let head = self.backfills.storage.journal.head();
        self.update(key, |status| {
            if is_stored || slice.cursor.is_none() {
                status.record = open.record.clone();
            }
            status.points = open.record.points;
            status.progress = slice.progress;
            status.problem = None;
            if slice.cursor.is_none() {
                status.state = JobState::Delivering(head);
            }
        });
        self.retry_at.remove(key);
        if slice.cursor.is_some() {
            open.advanced_at = Instant::now();
            self.runs.insert(key.clone(), open);
        }
        Ok(true)
    }

    /// Stores the points that the logic has failed on as dead letters.
    fn store_failed(&self, key: &JobKey, outputs: &Outputs) -> Result<(), HistoryError> {
        let letters = Vec::from_iter(outputs.failed.iter().map(|(reason, precision, points)| {
            failed_points_letter(&key.trigger, None, reason.clone(), *precision, points)
        }));
        if !letters.is_empty() {
            self.backfills.storage.dead_letters.add_now(&letters).map_err(HistoryError::passing)?;
        }
        Ok(())
    }

    /// Takes out a job's run, or makes one. Returns `None` if too many are open.
    fn take_run(
        &mut self,
        config: &Config,
        key: &JobKey,
        trigger: &Trigger,
        stored: &JobRecord,
        cancel: &CancellationToken,
    ) -> Result<Option<OpenRun>, HistoryError> {
        if let Some(open) = self.runs.remove(key)
            && config.sources.get(&key.source).is_some_and(|source| open.run.is_for(trigger, source))
        {
            return Ok(Some(open));
        }
        if self.runs.len() >= MAX_OPEN_RUNS {
            self.runs.retain(|_, open| open.advanced_at.elapsed() < YIELD_AFTER);
        }
        if self.runs.len() >= MAX_OPEN_RUNS {
            return Ok(None);
        }
        let place = (&stored.extent, stored.cursor.clone());
        let run = BackfillRun::new(&self.backfills, config, (trigger, &key.source), place, cancel);
        let run = run.map_err(HistoryError::lasting)?;
        Ok(Some(OpenRun {
            run,
            record: stored.clone(),
            cancel: cancel.clone(),
            advanced_at: Instant::now(),
            syncing: None,
        }))
    }

    /// Appends a slice's outputs, and then the job's checkpoint if there is one. Returns the acknowledgement of
    /// all that, or `None` if the job was cancelled, which may have cut the outputs short.
    fn journal(
        &self,
        key: &JobKey,
        outputs: &Outputs,
        checkpoint: Option<Vec<u8>>,
        cancel: &CancellationToken,
    ) -> Option<SyncAck> {
        if cancel.is_cancelled() {
            return None;
        }
        let journal = &self.backfills.storage.journal;
        for (kind, precision, batches) in &outputs.frames {
            let origin = (*precision, PartitionId::default());
            drop(journal.append(PendingFrame::new(
                &key.source,
                kind,
                origin,
                SystemTime::now(),
                Checkpoints::new(),
                batches,
            )));
        }
        self.metrics.backfilled().inc_by(outputs.points());
        Some(match checkpoint {
            Some(json) => journal.append(PendingFrame::only_checkpoints([(key.checkpoint(), json)].into())),
            None => journal.settled(),
        })
    }

    fn cancel(&mut self, key: &JobKey) {
        info!(trigger = key.trigger, source = key.source, "a backfill is cancelled");
        self.runs.remove(key);
        self.retry_at.remove(key);
        let removal = PendingFrame::only_checkpoints([(key.checkpoint(), Vec::new())].into());
        // If the journal has closed, the job goes on at the next start.
        let _ = self.backfills.storage.journal.append(removal).blocking_recv();
        self.update(key, |status| status.state = JobState::Cancelled);
    }

    fn fail(&mut self, key: &JobKey, error: HistoryError) {
        let delay = if error.may_pass { RETRY_DELAY } else { RETRY_AFTER_REFUSAL };
        self.retry_at.insert(key.clone(), Instant::now() + delay);
        self.metrics.last_error_of(&key.trigger).set(&format!("its backfill waits: {error}"));
        if self.failures.allows() {
            error!(
                trigger = key.trigger,
                source = key.source,
                cause = error.message,
                "a backfill cannot go on; trying again"
            );
        }
        self.update(key, |status| status.problem = Some(error));
    }

    fn update(&self, key: &JobKey, change: impl FnOnce(&mut JobStatus)) {
        if let Some(job) = self.backfills.jobs.lock().get_mut(key) {
            change(&mut job.status);
        }
    }
}

/// Turns each source's request for its history into a job for each trigger that reads the source.
fn adopt_wanted_history(backfills: &Backfills, config: &Config) {
    let journal = &backfills.storage.journal;
    for source in config.sources.keys() {
        let request_key = checkpoint_key(source, HISTORY_WANTED_KEY);
        if !journal.has_checkpoint(&request_key) {
            continue;
        }
        let triggers = config
            .triggers
            .iter()
            .filter(|(_, trigger)| trigger.selector.sees(source) && why_no_backfill(trigger).is_none());
        for (name, trigger) in triggers.clone() {
            if let Some(caveat) = backfill_caveat(trigger) {
                warn!(trigger = name, "{caveat}");
            }
        }
        let keys = triggers.map(|(trigger, _)| JobKey { trigger: trigger.clone(), source: source.clone() });
        let mut checkpoints = backfills.add_jobs(&mut backfills.jobs.lock(), keys, &Extent::default());
        info!(source, triggers = checkpoints.len(), "sending the database's history");
        checkpoints.insert(request_key, Vec::new());
        // If the journal has closed, the request stays for the next start.
        let _ = journal.append(PendingFrame::only_checkpoints(checkpoints)).blocking_recv();
    }
}
