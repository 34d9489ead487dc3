//! Runs the triggers that have logic. They read the journal, and append their outputs to it.
//!
//! The [`Engine`] places each stage on a `thread`, and steers the `worker` there with a `command`. A worker
//! reads the journal with one `cursor`. It has an `instance` of each of its stages, which moves through the
//! `versions` of the stage's definition. The stages' results reach the journal through the worker's `output`.
//! Where a source has a `state_topic`, an instance also has `partitions`, which the worker keeps in step with
//! the `leases`.

mod command;
mod cursor;
mod instance;
mod leases;
mod output;
mod partitions;
mod thread;
mod versions;
mod worker;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

pub use cursor::{Cursor, Cursors};
pub use output::failed_points_letter;
pub use thread::STACK_LEN;
pub use versions::{AllVersions, known_end};

use crate::config::{Config, GRACE};
use crate::metrics::Metrics;
use crate::source::Watermarks;
use crate::storage::Storage;
use crate::trigger::{Feedback, StageContext, StageDefinition};
use thread::{ThreadKind, WorkerThread};
use versions::StageVersions;
use worker::WorkerSetup;

/// The most threads for slow AFTER triggers. Further such triggers share these threads.
/// Each thread has at most one process for its scripts.
const MAX_DEDICATED_THREADS: usize = 64;

/// The definitions of stages, by name.
pub type Stages = BTreeMap<String, StageDefinition>;

/// The stages that each thread is to run, by the thread's index in [`Engine::threads`].
type Placement = BTreeMap<usize, Vec<StageVersions>>;

/// Owns the worker threads, and moves them from one configuration to the next.
///
/// A change calls [`Self::pause_for`], [`Self::switch_to`] and [`Self::loaded`], in that order.
pub struct Engine {
    threads: Vec<WorkerThread>,
    /// The stages as they were last resumed.
    stages: Stages,
    feedback: Arc<Feedback>,
    watermarks: Watermarks,
    pub cursors: Cursors,
    storage: Storage,
    metrics: Metrics,
}

/// Whether a stage is a trigger that is cheap enough to share a thread.
/// A stage that can be slow gets a thread of its own, and so slows no other.
fn is_light(stage: &str, config: &Config) -> bool {
    config.triggers.get(stage).is_some_and(|trigger| !trigger.analysis.is_heavy)
}

/// Returns the kind of thread that a stage calls for.
fn thread_kind_for(stage_versions: &StageVersions, config: &Config) -> ThreadKind {
    if is_light(&stage_versions.name, config) {
        ThreadKind::Shared
    } else if stage_versions.is_before() {
        ThreadKind::Before
    } else {
        ThreadKind::Dedicated
    }
}

impl Engine {
    pub fn new(storage: &Storage, watermarks: &Watermarks, metrics: &Metrics) -> Self {
        Self {
            threads: Vec::new(),
            stages: Stages::new(),
            feedback: Arc::default(),
            watermarks: watermarks.clone(),
            cursors: Cursors::default(),
            storage: storage.clone(),
            metrics: metrics.clone(),
        }
    }

    /// Whether the engine has any worker thread.
    pub fn is_at_work(&self) -> bool {
        !self.threads.is_empty()
    }

    /// Whether a thread still has a stage that is no longer configured.
    pub fn has_leftovers(&self) -> bool {
        self.threads.iter().flat_map(|thread| &thread.stages).any(|name| !self.stages.contains_key(name))
    }

    /// Whether a stage of this name has a thread.
    pub fn runs(&self, stage: &str) -> bool {
        self.threads.iter().any(|thread| thread.stages.contains(stage))
    }

    /// The stages as they were last resumed.
    pub fn stages(&self) -> &Stages {
        &self.stages
    }

    /// Pauses the workers of the `changed` stages, and those that may be given a new one.
    /// A worker that does not pause in time goes back to its last checkpoint.
    pub fn pause_for(&mut self, mut changed: BTreeSet<String>, stages: &Stages, config: &Config) {
        // Each change gives the stages that are set aside another try.
        changed.extend(self.cursors.set_aside().iter().map(|cursor| cursor.first_stage().into()));
        let has_light = changed.iter().any(|name| stages.contains_key(name) && is_light(name, config));
        let has_heavy = changed.iter().any(|name| stages.contains_key(name) && !is_light(name, config));
        // Where the limit on threads may be reached, the least used one pauses too, so that it can take a
        // stage.
        if has_heavy
            && self.dedicated_threads().count() + changed.len() > MAX_DEDICATED_THREADS
            && let Some(thread) = self.least_used_dedicated_thread()
            && let Some(stage) = thread.stages.first()
        {
            changed.insert(stage.clone());
        }
        // A worker cannot pause while it waits for room in the journal.
        let _waiver = self.storage.journal.waive_size_for_outputs();
        let mut pausing = Vec::new();
        for thread in &mut self.threads {
            let may_gain_stage = thread.kind == ThreadKind::Shared && has_light;
            if may_gain_stage || !thread.stages.is_disjoint(&changed) {
                thread.ask_to_pause();
                pausing.push(thread);
            }
        }
        let deadline = Instant::now() + 2 * GRACE;
        for thread in pausing {
            thread.wait_for_pause(deadline, &self.storage.journal);
        }
        self.threads.retain(|thread| !thread.has_ended());
    }

    /// The threads of slow AFTER triggers, with their indexes.
    fn dedicated_threads(&self) -> impl Iterator<Item = (usize, &WorkerThread)> {
        self.threads.iter().enumerate().filter(|(_, thread)| thread.kind == ThreadKind::Dedicated)
    }

    fn least_used_dedicated_thread(&self) -> Option<&WorkerThread> {
        self.dedicated_threads().map(|(_, thread)| thread).min_by_key(|thread| thread.stages.len())
    }

    /// Gives each stage a thread, and starts a new worker on each paused thread. [`Self::loaded`] must
    /// follow.
    ///
    /// The routes must have their starting points, since outputs may come at once.
    pub fn switch_to(
        &mut self,
        all_versions: AllVersions,
        stages: &Stages,
        config: &Config,
    ) -> anyhow::Result<()> {
        self.feedback.adopt(&config.feedback);
        let names =
            BTreeSet::from_iter(all_versions.all.iter().map(|stage_versions| stage_versions.name.clone()));
        let placement = self.place_stages(all_versions.all, stages, config)?;
        self.release_set_aside_cursors();
        self.start_workers(placement, config);
        // A thread that has kept running may still list a stage whose removal has been saved since.
        for thread in &mut self.threads {
            thread.stages.retain(|name| names.contains(name));
        }
        self.cursors
            .replace_worker_cursors(self.threads.iter().flat_map(|thread| thread.cursor.clone()).collect());
        self.stages = stages.clone();
        Ok(())
    }

    /// Chooses a thread for each stage, and spawns one where none fits.
    fn place_stages(
        &mut self,
        all_versions: Vec<StageVersions>,
        stages: &Stages,
        config: &Config,
    ) -> anyhow::Result<Placement> {
        let mut placement = Placement::new();
        for stage_versions in all_versions {
            let name = &stage_versions.name;
            let kind = thread_kind_for(&stage_versions, config);
            let is_removed = !stages.contains_key(name);
            let existing =
                self.current_thread(name, kind, is_removed).or_else(|| self.thread_to_join(kind, &placement));
            let index = match existing {
                Some(index) => index,
                None => {
                    self.threads.push(WorkerThread::spawn(kind, &self.storage)?);
                    self.threads.len() - 1
                }
            };
            placement.entry(index).or_default().push(stage_versions);
        }
        Ok(placement)
    }

    /// Returns the index of the thread that has the stage now, if the stage may stay there.
    /// A stage must leave a shared thread when it is no longer light, unless it was removed.
    fn current_thread(&self, stage: &str, wanted: ThreadKind, is_removed: bool) -> Option<usize> {
        let may_share = wanted == ThreadKind::Shared || is_removed;
        self.threads.iter().position(|thread| {
            thread.stages.contains(stage) && (thread.kind != ThreadKind::Shared || may_share)
        })
    }

    /// Returns the index of a paused thread that can take one more stage. `None` calls for a new thread.
    fn thread_to_join(&self, wanted: ThreadKind, placement: &Placement) -> Option<usize> {
        match wanted {
            ThreadKind::Shared => {
                self.threads.iter().position(|thread| thread.kind == ThreadKind::Shared && thread.is_paused())
            }
            ThreadKind::Dedicated if self.dedicated_threads().count() >= MAX_DEDICATED_THREADS => {
                let paused = self.dedicated_threads().filter(|(_, thread)| thread.is_paused());
                paused.map(|(index, _)| index).min_by_key(|index| placement.get(index).map_or(0, Vec::len))
            }
            ThreadKind::Dedicated | ThreadKind::Before => None,
        }
    }

    /// Drops the cursors of the stages that are set aside, except where their worker has kept running.
    /// The new worker that is given such a stage holds its backlog, until it sets the stage aside again.
    fn release_set_aside_cursors(&self) {
        let running = Vec::from_iter(self.threads.iter().filter(|thread| !thread.is_paused()));
        self.cursors.retain_set_aside(|name| running.iter().any(|thread| thread.stages.contains(name)));
    }

    /// Starts a worker on each paused thread, with the stages that were placed there.
    fn start_workers(&mut self, mut placement: Placement, config: &Config) {
        for (index, thread) in self.threads.iter_mut().enumerate() {
            if !thread.is_paused() {
                continue;
            }
            let all_versions = placement.remove(&index).unwrap_or_default();
            let triggers =
                all_versions.iter().flat_map(StageVersions::definitions).flat_map(StageDefinition::triggers);
            let metrics =
                triggers.map(|trigger| (trigger.name.clone(), self.metrics.trigger(&trigger.name))).collect();
            thread.resume(WorkerSetup {
                cursor: Cursor::new(&all_versions, &self.metrics).into(),
                all_versions,
                notifier: thread.notifier.clone(),
                storage: self.storage.clone(),
                context: StageContext {
                    feedback: self.feedback.clone(),
                    metrics: Arc::new(metrics),
                    alerts: self.metrics.alerts.clone(),
                    abort: thread.abort.clone(),
                },
                watermarks: self.watermarks.clone(),
                cursors: self.cursors.clone(),
                metrics: self.metrics.clone(),
                max_unsaved: config.general.journal.max_size.0 / 8,
            });
        }
    }

    /// Waits until all workers that were resumed have loaded their stages, and then returns the first
    /// failure.
    pub fn loaded(&mut self) -> anyhow::Result<()> {
        let mut outcome = Ok(());
        for thread in &mut self.threads {
            let loaded = thread.wait_until_loaded();
            if outcome.is_ok() {
                outcome = loaded;
            }
        }
        outcome
    }

    /// Waits until each stage has read the journal to its end and saved its state. The sources must have
    /// ended.
    pub async fn catch_up(&mut self) {
        // The BEFORE triggers finish first, since the AFTER triggers read their output.
        self.finish_threads(&[ThreadKind::Before]).await;
        self.finish_threads(&[ThreadKind::Shared, ThreadKind::Dedicated]).await;
    }

    /// Tells all threads of these kinds to finish, and then waits until they have exited.
    async fn finish_threads(&mut self, kinds: &[ThreadKind]) {
        let mut threads =
            Vec::from_iter(self.threads.iter_mut().filter(|thread| kinds.contains(&thread.kind)));
        for thread in &mut threads {
            thread.finish();
        }
        for thread in threads {
            thread.wait_for_exit().await;
        }
    }

    /// Waits until each stage has finished the frame that it is at, and saved its state.
    pub async fn halt(&mut self) {
        for thread in &self.threads {
            thread.halt();
        }
        self.catch_up().await;
    }
}
