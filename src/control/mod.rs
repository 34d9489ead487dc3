//! Manages a running configuration: statements, reloads, live queries, dead letters and replay.
//!
//! What runs is the file's configuration plus what statements have defined. Changes come one at a time.
//! The methods block, and need a thread of their own within the async runtime.

mod access;
mod definitions;
mod letters;
mod lines;
mod query;
mod refusal;
mod replay;
mod streams;
mod triggers;
pub mod wire;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard, RwLock};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tracing::{error, warn};

pub use access::Caller;
pub use lines::{Job, Lines};
pub use refusal::Refusal;

use crate::config::Config;
use crate::metrics::Metrics;
use crate::runtime::{Backlog, DeliveryState, FirstAttempts, Intent, Plan, Runtime, Storage};
use crate::setting::{Invalid, ReadFiles};
use crate::source::Watchers;
use crate::source::iotdb_wal::Until;
use crate::sql::{self, Statement};
use crate::store::Record;
use definitions::SetAside;
use wire::Reply;

/// So long a change waits to hear that a new source takes what is written.
const FIRST_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(6);
const TIDY_DELAYS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(600));
const MAX_REPLAYS: usize = 4;

pub enum Answer {
    Reply(Reply),
    Lines(Job),
}

#[derive(Clone)]
struct View {
    config: Arc<Config>,
    set_aside: Vec<SetAside>,
}

struct State {
    runtime: Runtime,
    /// When to apply the configuration again, and how long that was put off.
    tidy: Option<(Instant, Duration)>,
}

#[derive(Clone)]
pub struct Control {
    /// `None` once the process stops.
    state: Arc<Mutex<Option<State>>>,
    view: Arc<RwLock<Arc<View>>>,
    /// A change to one of these calls for a reload.
    pub files: Arc<Mutex<ReadFiles>>,
    pub metrics: Metrics,
    pub delivery: DeliveryState,
    storage: Storage,
    watchers: Watchers,
    until: Until,
    /// Keeps two callers from sending the same dead letter.
    letters_in_hand: Arc<Mutex<()>>,
    replays: Arc<Semaphore>,
}

/// A reload that has passed all checks. No other change can come between.
pub struct Checked<'a> {
    state: MappedMutexGuard<'a, State>,
    view: View,
    plan: Plan,
}

impl Checked<'_> {
    pub fn config(&self) -> &Config {
        &self.view.config
    }
}

impl Control {
    /// Opens `data_dir`, and begins to deliver its backlog. `files` are those that `config` was read from.
    pub fn open(
        config: Config,
        mut files: ReadFiles,
        data_dir: &Path,
        metrics: Metrics,
        until: Until,
    ) -> anyhow::Result<Self> {
        let storage = Storage::open(data_dir, &config.general, &metrics)?;
        let mut view = definitions::restore(config, &storage.store)?;
        if until == Until::CaughtUp {
            Arc::make_mut(&mut view.config).sources.retain(|_, source| source.stream().is_none());
        }
        view.set_aside.iter().for_each(|one| {
            error!(problem = one.problem, "{one} does not fit the configuration, and does not run")
        });
        view.config.warnings().iter().for_each(|warning| warn!("{warning}"));
        let runtime = Runtime::new(storage.clone(), metrics.clone())?;
        let plan =
            runtime.plan(view.config.clone()).map_err(|invalid| view.config.places.locate(&invalid))?;
        files.add(ReadFiles::take());
        let _from_the_start = (metrics.discarded(), metrics.replayed(), metrics.reloads().is_current.set(1));
        let control = Self {
            delivery: runtime.delivery_state(),
            watchers: runtime.watchers(),
            state: Arc::new(Some(State { runtime, tidy: None }).into()),
            view: Arc::new(Arc::new(view.clone()).into()),
            files: Arc::new(files.into()),
            letters_in_hand: Arc::default(),
            replays: Semaphore::new(MAX_REPLAYS).into(),
            metrics,
            storage,
            until,
        };
        control.apply(&mut *control.lock()?, plan, view, Intent::Configure)?;
        Ok(control)
    }

    pub fn start_sources(&self) -> FirstAttempts {
        self.lock().map(|mut state| state.runtime.start_sources(self.until)).unwrap_or_default()
    }

    /// Waits for a change that is under way, and refuses any other.
    pub async fn into_runtime(self) -> anyhow::Result<Runtime> {
        let state = tokio::task::spawn_blocking(move || self.state.lock().take()).await?;
        Ok(state.context("it has stopped already")?.runtime)
    }

    pub fn config(&self) -> Arc<Config> {
        self.view().config.clone()
    }

    fn view(&self) -> Arc<View> {
        self.view.read().clone()
    }

    fn lock(&self) -> Result<MappedMutexGuard<'_, State>, Refusal> {
        MutexGuard::try_map(self.state.lock(), Option::as_mut)
            .map_err(|_| Refusal::busy("afterwrite is stopping"))
    }

    pub fn execute(&self, caller: &Caller, text: &str) -> Result<Answer, Refusal> {
        let reply = match sql::parse_statement(text)? {
            Statement::Select(select) => return self.select(caller, select).map(Answer::Lines),
            Statement::CreateTrigger(statement) => self.create_trigger(caller, &statement, text),
            Statement::DropTrigger { name, if_exists, on } => {
                self.drop_trigger(caller, &name, if_exists, on.as_ref())
            }
            Statement::StartTrigger(name) => self.start_trigger(caller, &name),
            Statement::StopTrigger(name) => self.stop_trigger(caller, &name),
            Statement::ShowTriggers => self.show_triggers(caller),
            Statement::CreateStream(statement) => self.create_stream(caller, &statement, text),
            Statement::DropStream { name, if_exists } => self.drop_stream(caller, &name, if_exists),
            Statement::DescribeStream(name) => self.describe_stream(caller, &name),
            Statement::ExplainStream(name) => self.explain_stream(caller, &name),
            Statement::ShowStreams => self.show_streams(caller),
        };
        // Those of a statement that was refused are of no interest.
        let read = ReadFiles::take();
        reply.inspect(|_| self.files.lock().add(read)).map(Answer::Reply)
    }

    /// Checks a file's configuration together with what statements have defined.
    pub fn check_reload(&self, config: Config) -> anyhow::Result<Checked<'_>> {
        let (state, running) = (self.lock()?, self.view());
        if config.general.data_dir != running.config.general.data_dir {
            return Err(config
                .places
                .locate(&Invalid::new("data_dir", "changes only with a restart"))
                .into());
        }
        let view = definitions::restore(config, &self.storage.store)?;
        if let Some(broken) = view.set_aside.iter().find(|one| !running.has_set_aside(one.kind, &one.name)) {
            anyhow::bail!(
                "{broken} would no longer fit; put that right, or drop it first: {}",
                broken.problem
            );
        }
        let plan =
            state.runtime.plan(view.config.clone()).map_err(|invalid| view.config.places.locate(&invalid))?;
        Ok(Checked { state, view, plan })
    }

    pub fn reload(&self, Checked { mut state, view, plan }: Checked<'_>) -> anyhow::Result<()> {
        self.apply(&mut state, plan, view, Intent::Configure).map(drop)
    }

    /// Clears what removed triggers have finished with, and completes a change that the disk cut short.
    pub fn tidy(&self) {
        let Some(mut state) = self.state.try_lock() else { return };
        let Some(state @ &mut State { tidy: Some((due, delay)), .. }) = state.as_mut() else { return };
        if due <= Instant::now() {
            let view = View::clone(&self.view());
            let plan = state.runtime.plan(view.config.clone()).map_err(anyhow::Error::from);
            if let Err(cause) = plan.and_then(|plan| self.apply(state, plan, view, Intent::Configure)) {
                error!(cause = format!("{cause:#}"), "cannot apply the configuration; trying again");
            } else {
                let delay = TIDY_DELAYS.1.min(2 * delay);
                state.tidy = state.tidy.map(|_| (Instant::now() + delay, delay));
            }
        }
    }

    /// Checks what a statement has made of the configuration, saves its records, and applies it.
    fn commit(
        &self,
        state: &mut State,
        mut view: View,
        records: &[(Record, &str, Option<&str>)],
        intent: Intent<'_>,
    ) -> Result<Backlog, Refusal> {
        Arc::make_mut(&mut view.config).link()?;
        let plan = state.runtime.plan(view.config.clone())?;
        self.storage.store.save_records(records)?;
        Ok(self.apply(state, plan, view, intent).context("it is saved, but not yet in effect")?)
    }

    /// The view is the one to reach, also if this attempt fails.
    fn apply(
        &self,
        state: &mut State,
        plan: Plan,
        view: View,
        intent: Intent<'_>,
    ) -> anyhow::Result<Backlog> {
        self.metrics.reloads().set_aside.set(view.set_aside.len() as i64);
        *self.view.write() = Arc::new(view);
        let applied = definitions::forget_pauses(&self.view(), &self.storage.store)
            .and_then(|()| state.runtime.apply(plan, intent));
        let is_untidy = applied.is_err() || state.runtime.has_leftovers();
        state.tidy = is_untidy.then(|| (Instant::now() + TIDY_DELAYS.0, TIDY_DELAYS.0));
        let applied = applied?;
        let first_attempts =
            async { tokio::time::timeout(FIRST_ATTEMPT_TIMEOUT, applied.first_attempts.made()).await };
        if let Ok(Err(cause)) = Handle::current().block_on(first_attempts) {
            warn!("{cause:#}");
        }
        Ok(applied.discarded)
    }
}
