//! Manages a running configuration: statements, reloads, live queries, traces, dead letters and replay.
//!
//! What runs is the file's configuration plus what statements have defined. Changes come one at a time.
//! The methods block, and need a thread of their own within the async runtime.

mod access;
mod alerts;
mod backfill;
mod changes;
mod definitions;
mod findings;
mod gaps;
mod letters;
mod lines;
mod losses;
mod outputs;
mod query;
mod refusal;
mod replay;
mod status;
mod streams;
mod timeline;
mod trace;
mod trigger_status;
mod triggers;
pub mod wire;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use anyhow::Context;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard, RwLock};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracing::{error, warn};

pub use access::Caller;
pub use changes::Unfinished;
pub use lines::{Job, Lines};
pub use refusal::Refusal;

use crate::config::Config;
use crate::metrics::Metrics;
use crate::recovery::Backfills;
use crate::setting::ReadFiles;
use crate::source::{Until, Watchers};
use crate::sql::{self, Statement};
use crate::storage::Storage;
use crate::topology::{FirstAttempts, LagMeter, Topology, open_storage};
use definitions::SetAside;
use losses::Losses;
use timeline::Timeline;
use wire::Reply;

/// The most replays that can run at once.
const MAX_REPLAYS: usize = 4;
/// The most traces and queries of outputs that can run at once.
const MAX_FOLLOWERS: usize = 8;

/// The result of a statement: one reply, or a job that streams lines.
pub enum Answer {
    Reply(Reply),
    Lines(Job),
}

/// A snapshot of the configuration in effect, with the stored definitions that do not fit it.
#[derive(Clone)]
struct ConfigView {
    config: Arc<Config>,
    set_aside: Vec<SetAside>,
}

/// The running pipeline, which only one change at a time may touch.
struct Running {
    topology: Topology,
    /// When to apply the configuration again, and the delay that led to that time. `None` if no work is left.
    reconcile: Option<(Instant, Duration)>,
}

/// A handle through which the API and the reloader inspect and change the running process. Clones share all
/// state.
#[derive(Clone)]
pub struct Control {
    /// Locked for the whole of each change. `None` once the process stops.
    state: Arc<Mutex<Option<Running>>>,
    /// The current configuration, which can be read without waiting for a change.
    view: Arc<RwLock<Arc<ConfigView>>>,
    /// The files that the configuration was read from. A change to one of them causes a reload.
    pub files: Arc<Mutex<ReadFiles>>,
    pub metrics: Metrics,
    pub lag_meter: LagMeter,
    pub backfills: Backfills,
    storage: Storage,
    watchers: Watchers,
    until: Until,
    started: Instant,
    /// Keeps two callers from sending the same dead letter.
    dead_letter_lock: Arc<Mutex<()>>,
    replays: Arc<Semaphore>,
    followers: Arc<Semaphore>,
    timeline: Arc<Mutex<Timeline>>,
    losses: Arc<Mutex<Losses>>,
    /// Set by a DROP after a failed reload, since the dropped definition may have been the obstacle.
    reload_requested: Arc<AtomicBool>,
}

impl Control {
    /// Opens `data_dir`, and begins to deliver its backlog.
    pub fn open(config: Config, data_dir: &Path, metrics: Metrics, until: Until) -> anyhow::Result<Self> {
        let storage = open_storage(data_dir, &config.general, &metrics)?;
        let mut view = definitions::restore(config, &storage.store)?;
        if until == Until::CaughtUp {
            view.config_mut().sources.retain(|_, source| source.stream().is_none());
        }
        for definition in &view.set_aside {
            error!(
                problem = definition.problem,
                "{definition} does not fit the configuration, and does not run"
            );
        }
        for warning in view.config.warnings() {
            warn!("{warning}");
        }
        let topology = Topology::new(storage.clone(), metrics.clone())?;
        let plan =
            topology.plan(view.config.clone()).map_err(|invalid| view.config.places.locate(&invalid))?;
        let files = view.config.files.take();
        // Asking for a metric registers it, so that these are scraped as zero from the start.
        metrics.discarded();
        metrics.replayed();
        metrics.backfilled();
        metrics.backfills();
        metrics.reloads().is_current.set(true);
        let control = Self {
            lag_meter: topology.lag_meter(),
            backfills: Backfills::load(&storage, topology.sources.query_locks.clone())?,
            watchers: topology.sources.watchers.clone(),
            state: Arc::new(Some(Running { topology, reconcile: None }).into()),
            view: Arc::new(Arc::new(view.clone()).into()),
            files: Arc::new(files.into()),
            started: Instant::now(),
            dead_letter_lock: Arc::default(),
            reload_requested: Arc::default(),
            replays: Semaphore::new(MAX_REPLAYS).into(),
            followers: Semaphore::new(MAX_FOLLOWERS).into(),
            timeline: Arc::default(),
            losses: Arc::default(),
            metrics,
            storage,
            until,
        };
        control.apply_with_pending_drop(&mut *control.lock()?, plan, view)?;
        Ok(control)
    }

    /// Starts the sources, and returns a handle for awaiting their first attempts to connect.
    pub fn start_sources(&self) -> FirstAttempts {
        self.lock().map(|mut state| state.topology.start_sources(self.until)).unwrap_or_default()
    }

    /// Resumes the stored backfills, and takes on new ones. The sources must have started, so that their logs
    /// show whatever is written after a query.
    pub fn start_backfills(&self) -> anyhow::Result<()> {
        let view = self.view.clone();
        self.backfills.start(move || view.read().config.clone(), self.lag_meter.clone(), self.metrics.clone())
    }

    /// Starts the backfills, and waits until all their points are in the journal.
    pub async fn finish_backfills(&self) -> anyhow::Result<()> {
        self.start_backfills()?;
        self.backfills.finish(&self.config()).await
    }

    /// Takes the topology out for shutdown. This waits for a change that is under way, and later changes are
    /// refused.
    pub async fn into_topology(self) -> anyhow::Result<Topology> {
        let take = move || loop {
            match self.state.try_lock_for(Duration::from_secs(1)) {
                Some(mut state) => return state.take(),
                // The change may be waiting for the disk, which must not hold up a stop.
                None if self.storage.journal.is_failing() => self.storage.journal.close(),
                None => {}
            }
        };
        let state = tokio::task::spawn_blocking(take).await?;
        Ok(state.context("it has stopped already")?.topology)
    }

    pub fn config(&self) -> Arc<Config> {
        self.view().config.clone()
    }

    fn view(&self) -> Arc<ConfigView> {
        self.view.read().clone()
    }

    /// Takes the lock that every change holds. Fails once the process is stopping.
    fn lock(&self) -> Result<MappedMutexGuard<'_, Running>, Refusal> {
        MutexGuard::try_map(self.state.lock(), Option::as_mut)
            .map_err(|_| Refusal::busy("afterwrite is stopping"))
    }

    /// Returns a permit to run a replay, a dry run or a trace of the past.
    fn permit_to_replay(&self) -> Result<OwnedSemaphorePermit, Refusal> {
        self.replays.clone().try_acquire_owned().map_err(|_| {
            Refusal::busy(format!("{MAX_REPLAYS} replays are running, which is the most; dry runs and traces of the past count too"))
        })
    }

    /// Returns a permit to run a live trace or a query of outputs.
    fn permit_to_follow(&self) -> Result<OwnedSemaphorePermit, Refusal> {
        self.followers.clone().try_acquire_owned().map_err(|_| {
            Refusal::busy(format!("{MAX_FOLLOWERS} traces and queries of triggers are running, which is the most; end one of them"))
        })
    }

    /// Parses and runs one statement.
    pub fn execute(&self, caller: &Caller, text: &str) -> Result<Answer, Refusal> {
        let statement = sql::parse_statement(text)?;
        let is_change = matches!(
            statement,
            Statement::CreateTrigger(_)
                | Statement::DropTrigger { .. }
                | Statement::StartTrigger(_)
                | Statement::StopTrigger(_)
                | Statement::CreateStream(_)
                | Statement::DropStream { .. }
        );
        let mut reply = match statement {
            Statement::Select(select) => return self.select(caller, select).map(Answer::Lines),
            Statement::CreateTrigger(statement) => self.create_trigger(caller, &statement, text),
            Statement::DropTrigger { name, if_exists, on } => {
                self.drop_trigger(caller, &name, if_exists, on.as_ref())
            }
            Statement::StartTrigger(name) => self.start_trigger(caller, &name),
            Statement::StopTrigger(name) => self.stop_trigger(caller, &name),
            Statement::ShowTriggers => self.show_triggers(caller),
            Statement::ShowCreateTrigger(name) => self.show_create_trigger(caller, &name),
            Statement::CreateStream(statement) => self.create_stream(caller, &statement, text),
            Statement::DropStream { name, if_exists } => self.drop_stream(caller, &name, if_exists),
            Statement::DescribeStream(name) => self.describe_stream(caller, &name),
            Statement::ExplainStream(name) => self.explain_stream(caller, &name),
            Statement::ShowGaps => self.show_gaps(caller),
            Statement::ShowAlerts => self.show_alerts(caller),
            Statement::ShowStreams => self.show_streams(caller),
        }?;
        if is_change && self.config().has_leases() {
            reply.warnings.push(
                "this applies to this worker only, and is lost with its data_dir; to change all workers, edit their \
                 configuration file, which under Kubernetes is the chart's ConfigMap"
                    .into(),
            );
        }
        Ok(Answer::Reply(reply))
    }
}
