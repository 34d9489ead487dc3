//! Sends a trigger the past that a database holds.
//!
//! Each trigger and source has at most one `job`, which is stored in the journal and outlasts a restart. One
//! `scheduler` thread gives the jobs turns. In each turn a `run` queries one slice and puts it through the
//! trigger. The results are journalled as the trigger's outputs, so they share its queues with the live points.

mod job;
mod run;
mod scheduler;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

pub use job::{Extent, JobState, JobStatus};
pub use run::{BackfillRun, backfill_caveat, why_no_backfill};

use crate::config::Config;
use crate::engine::STACK_LEN;
use crate::journal::{Checkpoints, PendingFrame};
use crate::metrics::Metrics;
use crate::notifier::Notifier;
use crate::source::{HISTORY_WANTED_KEY, QueryLocks, checkpoint_key};
use crate::storage::Storage;
use crate::topology::LagMeter;
use job::{Job, JobKey, JobRecord};
use scheduler::Scheduler;

/// How often a caller who waits for the jobs looks at them.
const POLL: Duration = Duration::from_millis(50);

/// A handle to all backfills. Clones share them.
#[derive(Clone)]
pub struct Backfills {
    /// All jobs. One that has ended stays until the next of its trigger begins, so that its outcome can be
    /// read.
    jobs: Arc<Mutex<BTreeMap<JobKey, Job>>>,
    storage: Storage,
    query_locks: QueryLocks,
    notifier: Notifier,
    stop: CancellationToken,
}

impl Backfills {
    /// Reads the jobs of earlier runs.
    pub fn load(storage: &Storage, query_locks: QueryLocks) -> anyhow::Result<Self> {
        let stop = CancellationToken::new();
        let mut jobs = BTreeMap::new();
        for (key, json) in storage.journal.checkpoints() {
            if let Some(key) = JobKey::from_checkpoint(&key) {
                let record = serde_json::from_slice(&json).context("cannot read a saved backfill")?;
                jobs.insert(key, Job::new(record, &stop));
            }
        }
        let jobs = Arc::new(Mutex::new(jobs));
        Ok(Self { jobs, storage: storage.clone(), query_locks, notifier: Notifier::default(), stop })
    }

    /// Starts the thread that works on the jobs. `config` returns the configuration that is in effect.
    pub fn start(
        &self,
        config: impl Fn() -> Arc<Config> + Send + 'static,
        lag_meter: LagMeter,
        metrics: Metrics,
    ) -> anyhow::Result<()> {
        let backfills = self.clone();
        let runtime = Handle::current();
        std::thread::Builder::new().name("backfill".into()).stack_size(STACK_LEN).spawn(move || {
            let _entered = runtime.enter();
            Scheduler::new(backfills, lag_meter, metrics).run(config);
        })?;
        Ok(())
    }

    /// Ends the work, which the next start resumes.
    pub fn stop(&self) {
        self.stop.cancel();
        self.notifier.notify();
    }

    /// Begins a job for each of the sources, and returns once those are saved. Fails if the trigger has a
    /// job that has not ended.
    pub fn begin(&self, trigger: &str, sources: &[String], extent: &Extent) -> anyhow::Result<()> {
        let keys = sources.iter().map(|source| JobKey { trigger: trigger.into(), source: source.clone() });
        let saved = {
            let mut jobs = self.jobs.lock();
            if jobs.iter().any(|(key, job)| key.trigger == trigger && !job.status.state.has_ended()) {
                bail!(
                    "the trigger has a backfill already; wait for it, or end it with `afterwrite backfill --cancel`"
                );
            }
            jobs.retain(|key, _| key.trigger != trigger);
            let checkpoints = self.add_jobs(&mut jobs, keys, extent);
            self.storage.journal.append(PendingFrame::only_checkpoints(checkpoints))
        };
        self.notifier.notify();
        saved.blocking_recv().context("afterwrite is stopping")
    }

    /// Adds jobs, and returns the checkpoints that store them.
    fn add_jobs(
        &self,
        jobs: &mut BTreeMap<JobKey, Job>,
        keys: impl Iterator<Item = JobKey>,
        extent: &Extent,
    ) -> Checkpoints {
        let mut checkpoints = Checkpoints::new();
        for key in keys {
            let record = JobRecord { extent: extent.clone(), ..JobRecord::default() };
            checkpoints.insert(key.checkpoint(), record.to_json());
            if let Some(former) = jobs.insert(key, Job::new(record, &self.stop)) {
                former.cancel.cancel();
            }
        }
        checkpoints
    }

    /// Has a trigger's jobs end. What they have journalled is still delivered.
    pub fn cancel(&self, trigger: &str) {
        for (_, job) in self.jobs.lock().iter().filter(|(key, _)| key.trigger == trigger) {
            job.cancel.cancel();
        }
        self.notifier.notify();
    }

    /// Returns the status of each of a trigger's jobs.
    pub fn status(&self, trigger: &str) -> Vec<JobStatus> {
        self.jobs
            .lock()
            .iter()
            .filter(|(key, _)| key.trigger == trigger)
            .map(|(_, job)| job.status.clone())
            .collect()
    }

    /// Returns a token that a stop cancels.
    pub fn token(&self) -> CancellationToken {
        self.stop.child_token()
    }

    /// Waits until the history that any source has asked for is journalled. Fails if a job needs an operator.
    pub async fn finish(&self, config: &Config) -> anyhow::Result<()> {
        let is_wanted = |source: &String| {
            self.storage.journal.has_checkpoint(&checkpoint_key(source, HISTORY_WANTED_KEY))
        };
        while config.sources.keys().any(is_wanted) {
            tokio::time::sleep(POLL).await;
        }
        loop {
            let statuses = Vec::from_iter(self.jobs.lock().values().map(|job| job.status.clone()));
            if let Some(error) =
                statuses.iter().filter_map(|status| status.problem.as_ref()).find(|error| !error.may_pass)
            {
                bail!("cannot read the history: {error}");
            }
            if statuses.iter().all(|status| status.state != JobState::Reading) {
                return Ok(());
            }
            tokio::time::sleep(POLL).await;
        }
    }
}
