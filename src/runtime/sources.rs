//! Starts and stops the configured sources.

use std::collections::BTreeMap;

use anyhow::{Context, bail};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, error_span, info, warn};

use super::Storage;
use crate::bell::Bell;
use crate::config::{Config, before_name};
use crate::metrics::Metrics;
use crate::model::{Audience, Precision, Selection};
use crate::setting::Invalid;
use crate::source::iotdb_wal::{self, Until};
use crate::source::{Hearing, Intake, SourceSettings, mqtt};

/// A source whose settings have been put to the test, as far as that needs no connection.
pub enum Planned {
    Log(iotdb_wal::Plan),
    Broker(Box<mqtt::Settings>),
}

impl Planned {
    pub fn new(name: &str, settings: &SourceSettings) -> Result<Self, Invalid> {
        match settings {
            SourceSettings::IotdbWal(source) => source.plan().map(Self::Log),
            SourceSettings::Mqtt(source) => {
                source.broker().and_then(|broker| broker.dialer()).map(|_| Self::Broker(source.clone()))
            }
        }
        .map_err(|invalid| invalid.under(&format!("sources.{name}")))
    }
}

#[derive(Default)]
pub struct Sources {
    pub hearings: BTreeMap<String, Hearing>,
    pub precisions: BTreeMap<String, Precision>,
    stop: CancellationToken,
    bells: Vec<Bell>,
    running: JoinSet<()>,
    first_attempts: Vec<oneshot::Receiver<()>>,
}

impl Sources {
    pub fn new(planned: &BTreeMap<String, Planned>) -> Self {
        let precision = |source: &Planned| match source {
            Planned::Log(plan) => plan.precision,
            Planned::Broker(settings) => settings.precision,
        };
        Self {
            hearings: planned.keys().map(|name| (name.clone(), Hearing::default())).collect(),
            precisions: planned.iter().map(|(name, source)| (name.clone(), precision(source))).collect(),
            ..Self::default()
        }
    }

    pub async fn start(
        &mut self,
        planned: BTreeMap<String, Planned>,
        config: &Config,
        until: Until,
        storage: &Storage,
        metrics: &Metrics,
    ) -> anyhow::Result<()> {
        let stages = config.stages(false);
        for (name, source) in planned {
            let triggers = config.triggers.values().filter(|trigger| trigger.selector.sees(&name));
            let paths = triggers
                .flat_map(|trigger| trigger.findings.also_reads.iter().chain([&trigger.selector.path]));
            let needed = Selection::new(paths.chain(&config.general.journal.keep));
            let audience = if stages.contains_key(&before_name(&name)) {
                Audience::BeforeTriggers
            } else {
                Audience::Triggers
            };
            let hearing = self.hearings.get(&name).cloned().unwrap_or_default();
            let intake = Intake::new(&name, storage.journal.clone(), needed, audience, hearing);
            // At this level the span shows on every line, whatever the log's level.
            let span = error_span!("source", source = name);
            let started = match source {
                Planned::Log(plan) => {
                    self.start_log(plan, until, intake, storage, metrics).instrument(span).await
                }
                Planned::Broker(settings) => {
                    span.in_scope(|| self.start_broker(&settings, intake, storage, metrics))
                }
            };
            started.with_context(|| format!("cannot start the source {name}"))?;
        }
        Ok(())
    }

    async fn start_log(
        &mut self,
        plan: iotdb_wal::Plan,
        until: Until,
        intake: Intake,
        storage: &Storage,
        metrics: &Metrics,
    ) -> anyhow::Result<()> {
        plan.advice.iter().for_each(|advice| warn!("{advice}"));
        info!(dirs = ?plan.dirs, precision = %plan.precision, replicated = plan.replicated, "reading IoTDB's WAL");
        let (marks, metrics, span) =
            (storage.marks.clone(), metrics.log_source(&intake.source), tracing::Span::current());
        let prepare = move || span.in_scope(|| iotdb_wal::prepare(plan, until, intake, &marks, metrics));
        let prepared = tokio::task::spawn_blocking(prepare).await??;
        if let Some(problem) = prepared.problem().filter(|_| until == Until::CaughtUp) {
            bail!("{problem}");
        }
        self.bells.push(prepared.bell());
        let (stop, span) = (self.stop.clone(), tracing::Span::current());
        self.running.spawn_blocking(move || span.in_scope(|| prepared.run(&stop)));
        Ok(())
    }

    fn start_broker(
        &mut self,
        settings: &mqtt::Settings,
        intake: Intake,
        storage: &Storage,
        metrics: &Metrics,
    ) -> anyhow::Result<()> {
        let metrics = metrics.broker_source(&intake.source);
        let subscriber = mqtt::Subscriber::new(
            settings,
            storage.store.instance,
            intake,
            &storage.marks,
            storage.dead_letters.clone(),
            metrics,
        )?;
        let (tried, first_attempt) = oneshot::channel();
        self.first_attempts.push(first_attempt);
        self.running.spawn(subscriber.run(tried, self.stop.clone()).in_current_span());
        Ok(())
    }

    /// Waits until each source either takes what is written from now on, or has failed once.
    pub async fn tried_once(&mut self) {
        futures_util::future::join_all(&mut self.first_attempts).await;
    }

    pub async fn ended(&mut self) {
        while self.running.join_next().await.is_some() {}
    }

    pub fn stop(&self) {
        self.stop.cancel();
        self.bells.iter().for_each(Bell::ring);
    }
}
