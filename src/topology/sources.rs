//! Starts and stops sources as they are configured, and tells them what the triggers need.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use tokio::sync::{Mutex, oneshot, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::{Instrument, error, error_span};

use super::journalled::needed_paths;
use crate::config::{Config, Intent, before_name};
use crate::engine::Stages;
use crate::journal::{Checkpoints, FrameKind};
use crate::metrics::Metrics;
use crate::model::{Assignment, Kind};
use crate::source::{
    Connected, Demand, FirstAttempt, QueryLocks, Source, SourceContext, SourceSettings, SourceWriter, Until,
    Watchers, Watermarks,
};
use crate::storage::Storage;
use crate::trigger::StageDefinition;

/// The first attempts of the sources that were just started.
#[derive(Default)]
pub struct FirstAttempts(Vec<oneshot::Receiver<anyhow::Error>>);

impl FirstAttempts {
    /// Waits until each source either takes what is written from now on, or has failed once.
    /// Fails if a source cannot start at all.
    pub async fn made(self) -> anyhow::Result<()> {
        let attempts = self.0.into_iter().map(async |attempt| match attempt.await {
            Ok(cause) => Err(cause),
            Err(_closed) => Ok(()),
        });
        try_join_all(attempts).await?;
        Ok(())
    }
}

/// One configured source.
struct ConfiguredSource {
    settings: SourceSettings,
    /// The source itself, until it is started.
    unstarted: Option<Box<dyn Source>>,
    /// See [`Source::hold_input`].
    holds_input: bool,
    demand: watch::Sender<Demand>,
    stop: CancellationToken,
    connected_to: Connected,
}

/// All sources, each of which runs as a task.
pub struct Sources {
    pub watermarks: Watermarks,
    pub watchers: Watchers,
    pub query_locks: QueryLocks,
    /// How long the sources are to run. No source starts before this is set.
    pub until: Option<Until>,
    configured: BTreeMap<String, ConfiguredSource>,
    /// A lock for each name, which a source holds while it runs. So its successor resumes from its last checkpoints.
    turns: BTreeMap<String, Arc<Mutex<()>>>,
    /// The sources that have had BEFORE triggers in this run.
    with_before: BTreeSet<String>,
    stop: CancellationToken,
    tasks: TaskTracker,
    storage: Storage,
    metrics: Metrics,
}

impl Sources {
    pub fn new(storage: &Storage, metrics: &Metrics) -> Self {
        Self {
            watermarks: Watermarks::default(),
            watchers: Watchers::default(),
            query_locks: QueryLocks::default(),
            until: None,
            configured: BTreeMap::new(),
            turns: BTreeMap::new(),
            with_before: BTreeSet::new(),
            stop: CancellationToken::new(),
            tasks: TaskTracker::new(),
            storage: storage.clone(),
            metrics: metrics.clone(),
        }
    }

    /// Whether a source of this name has these very settings.
    pub fn runs(&self, name: &str, settings: &SourceSettings) -> bool {
        self.configured.get(name).is_some_and(|source| source.settings == *settings)
    }

    pub fn settings(&self) -> BTreeMap<String, SourceSettings> {
        self.configured.iter().map(|(name, source)| (name.clone(), source.settings.clone())).collect()
    }

    /// The broker that a source is connected to.
    pub fn connected_to(&self, name: &str) -> Option<String> {
        self.configured.get(name)?.connected_to.lock().clone()
    }

    /// Makes a writer whose points count as that source's.
    pub fn writer(&self, name: &str) -> Option<SourceWriter> {
        let demand = self.configured.get(name)?.demand.subscribe();
        let watermark = self.watermarks.of(name)?;
        Some(SourceWriter::new(name, self.storage.journal.clone(), demand, watermark, self.watchers.clone()))
    }

    /// Stops some sources, and takes new ones in, which wait for [`Self::start`].
    /// The future that is returned resolves once the stopped ones have ended.
    pub fn change(
        &mut self,
        config: &Config,
        to_stop: &BTreeSet<String>,
        to_start: BTreeMap<String, Box<dyn Source>>,
        intent: Intent<'_>,
    ) -> impl Future + use<> {
        // This comes first, so that a successor holds the input before its predecessor lets go of it.
        let mut added = Vec::new();
        for (name, source) in to_start {
            if let Some(settings) = config.sources.get(&name) {
                added.push((self.configure(&name, settings, source), name));
            }
        }
        let mut ending = Vec::new();
        for name in to_stop {
            if intent == Intent::DropStream(name) {
                self.end_session(name);
            }
            if let Some(source) = self.configured.remove(name) {
                source.stop.cancel();
            }
            ending.extend(self.turns.get(name).cloned());
        }
        self.turns.retain(|_, turn| Arc::strong_count(turn) > 1);
        self.watermarks.retain(|name| config.sources.contains_key(name));
        for (source, name) in added {
            let detected = source.unstarted.as_ref().and_then(|source| source.detected_precision());
            let precision = detected.unwrap_or(source.settings.stated_precision());
            self.watermarks.declare(&name, precision, source.settings.only());
            self.configured.insert(name, source);
        }
        self.update_demands(config);
        join_all(ending.into_iter().map(async |turn| drop(turn.lock().await)))
    }

    fn configure(
        &self,
        name: &str,
        settings: &SourceSettings,
        mut source: Box<dyn Source>,
    ) -> ConfiguredSource {
        let stop = self.stop.child_token();
        let mut holds_input = false;
        if let Some(until) = self.until
            && self.configured.contains_key(name)
        {
            let _entered = error_span!("source", source = name).entered();
            holds_input = source.hold_input(name, until, &self.metrics, &stop);
        }
        ConfiguredSource {
            settings: settings.clone(),
            unstarted: Some(source),
            holds_input,
            demand: watch::Sender::default(),
            stop,
            connected_to: Connected::default(),
        }
    }

    /// Has the sources stop gathering, and waits until they have journalled what they had gathered. So points that
    /// came before a change are not treated as later ones. [`Self::change`] lets them gather again.
    pub fn end_gathering(&self) {
        let mut longest = Duration::ZERO;
        for source in self.configured.values() {
            source.demand.send_if_modified(|demand| {
                longest = longest.max(demand.gather_time());
                demand.linger = Duration::ZERO;
                false
            });
        }
        // A quarter more leaves time for the read that ends the gathering.
        std::thread::sleep(longest + longest / 4);
    }

    /// Tells each source which series the configuration needs of it.
    fn update_demands(&self, config: &Config) {
        for (name, source) in &self.configured {
            let paths = Vec::from_iter(needed_paths(config, name).map(|(path, kinds)| (path.clone(), kinds)));
            let store = source.settings.store().and_then(|store| config.sinks.get(store));
            let mut unstored = vec![Kind::Part, Kind::Delete];
            unstored.retain(|kind| store.is_some_and(|sink| !sink.takes(*kind)));
            let triggers = config.triggers.values().filter(|trigger| trigger.selector.sees(name));
            let linger = triggers.map(|trigger| trigger.queues.linger).min().unwrap_or_default();
            source.demand.send_if_modified(|demand| {
                let is_modified = demand.paths != paths || demand.unstored != unstored;
                demand.linger = linger;
                demand.paths = paths;
                demand.unstored = unstored;
                is_modified
            });
        }
    }

    /// Adds an empty stage for each source whose BEFORE triggers are gone. Frames for those triggers can be
    /// on their way at any time, and the stage passes them on.
    pub fn keep_before_stages(&mut self, config: &Config, stages: &mut Stages) {
        let with_before = config.sources.keys().filter(|name| stages.contains_key(&before_name(name)));
        self.with_before.extend(with_before.cloned());
        for source in &self.with_before {
            let empty = StageDefinition::Before { source: source.clone(), triggers: Vec::new() };
            stages.entry(before_name(source)).or_insert(empty);
        }
    }

    /// Tells each source with BEFORE triggers to address its frames to their stage, which must be running.
    pub fn address_before_stages(&self, stages: &Stages) {
        for (name, source) in &self.configured {
            if stages.contains_key(&before_name(name)) {
                source.demand.send_if_modified(|demand| {
                    let is_modified = demand.frame_kind != FrameKind::BeforeInput;
                    demand.frame_kind = FrameKind::BeforeInput;
                    is_modified
                });
            }
        }
    }

    /// Starts the sources that are not running yet.
    pub fn start(&mut self) -> FirstAttempts {
        let mut attempts = FirstAttempts::default();
        let Some(until) = self.until else { return attempts };
        for name in Vec::from_iter(self.configured.keys().cloned()) {
            let Some(configured) = self.configured.get_mut(&name) else { continue };
            let Some(source) = configured.unstarted.take() else { continue };
            let holds_input = configured.holds_input;
            let is_partitioned = configured.settings.capabilities().is_partitioned;
            let Some(mut context) = self.context(&name, until) else { continue };
            let (first_attempt, outcome) = FirstAttempt::new();
            context.first_attempt = first_attempt;
            attempts.0.push(outcome);
            self.spawn_in_turn(context, move |context| run(source, context, is_partitioned, holds_input));
        }
        attempts
    }

    /// Ends a stream's session at its broker, once the stream's source has stopped.
    fn end_session(&mut self, name: &str) {
        let Some(source) = self.configured.get(name).and_then(|source| source.settings.prepare().ok()) else {
            return;
        };
        let Some(mut context) = self.context(name, Until::Stopped) else { return };
        // The stream's own metrics are about to be forgotten, and must not come back.
        context.metrics = Metrics::default();
        let stop = self.stop.clone();
        self.spawn_in_turn(context, async move |context| {
            stop.run_until_cancelled(source.end_session(context)).await;
        });
    }

    /// A source's context, as yet without its checkpoints.
    fn context(&self, name: &str, until: Until) -> Option<SourceContext> {
        let source = self.configured.get(name)?;
        Some(SourceContext {
            writer: self.writer(name)?,
            checkpoints: Checkpoints::new(),
            dead_letters: self.storage.dead_letters.clone(),
            leases: self.storage.leases.clone(),
            store: self.storage.store.clone(),
            metrics: self.metrics.clone(),
            first_attempt: FirstAttempt::default(),
            connected_to: source.connected_to.clone(),
            query_lock: self.query_locks.of(name),
            instance: self.storage.store.instance,
            until,
            stop: source.stop.clone(),
        })
    }

    /// Runs the work once all earlier work under the source's name has ended, with the checkpoints as of then.
    fn spawn_in_turn<Work: Future<Output = ()> + Send>(
        &mut self,
        mut context: SourceContext,
        work: impl FnOnce(SourceContext) -> Work + Send + 'static,
    ) {
        let name = context.writer.source.as_str();
        // At this level the span shows on every line, whatever the log's level.
        let span = error_span!("source", source = name);
        let turn = self.turns.entry(name.into()).or_default().clone();
        let journal = self.storage.journal.clone();
        let in_turn = async move {
            let _turn = turn.lock().await;
            context.checkpoints = journal.checkpoints();
            work(context).await;
        };
        self.tasks.spawn(in_turn.instrument(span));
    }

    /// Waits until all sources have ended.
    pub async fn ended(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    pub fn stop(&self) {
        self.stop.cancel();
    }
}

/// Runs one source to its end, and reports if it could not start.
async fn run(source: Box<dyn Source>, context: SourceContext, is_partitioned: bool, holds_input: bool) {
    let name = context.writer.source.clone();
    let watermark = context.writer.watermark.clone();
    let first_attempt = context.first_attempt.clone();
    let until = context.until;
    if !is_partitioned {
        // An earlier source of this name may have had partitions.
        watermark.assign(Assignment::default());
    }
    // A source that holds files runs even if it has been told to stop, since nothing else can read them once
    // the database has deleted them.
    let is_needless = context.stop.is_cancelled() && !holds_input;
    let outcome = if is_needless { Ok(()) } else { source.run(context).await };
    // With `--once`, keep the final watermark, so that due timers fire.
    if until == Until::Stopped {
        watermark.down();
    }
    if let Err(cause) = outcome
        && let Err(unheard) = first_attempt.fail(cause.context(format!("cannot start the source {name}")))
    {
        error!("{unheard:#}");
    }
    first_attempt.done();
}
