//! Runs a configuration: opens `data_dir`, starts delivery, triggers and then sources, and stops in order.

mod cohorts;
mod delivery;
mod dispatcher;
mod engine;
mod keeper;
mod queue;
mod resume;
mod route;
mod sender;
mod sources;
mod storage;
mod target;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use tokio::time::{Instant, timeout_at};
use tracing::warn;

pub use delivery::DeliveryState;
pub use sources::Planned;

use crate::config::{Config, ConfigError};
use crate::metrics::Metrics;
use crate::sink::{self, Sinks};
use crate::source::iotdb_wal::Until;
use delivery::Delivery;
use engine::{Engine, Histories};
use sender::Phase;
use sources::Sources;
use storage::Storage;

/// A configuration whose files have all been read. Nothing is opened or connected yet.
pub struct Plan {
    pub config: Config,
    sources: BTreeMap<String, Planned>,
    sinks: Sinks,
}

impl Plan {
    pub fn new(config: Config) -> Result<Self, ConfigError> {
        let sources =
            config.sources.iter().map(|(name, source)| Ok((name.clone(), Planned::new(name, source)?)));
        let sources = sources.collect::<Result<_, _>>().map_err(|invalid| config.places.locate(&invalid))?;
        Ok(Self { sinks: build_sinks(&config)?, sources, config })
    }
}

pub fn build_sinks(config: &Config) -> Result<Sinks, ConfigError> {
    sink::build(&config.sinks, config.general.forward.pool_sizes())
        .map_err(|invalid| config.places.locate(&invalid))
}

pub struct Runtime {
    storage: Storage,
    delivery: Delivery,
    engine: Engine,
    sources: Sources,
    /// The sources that are yet to be started.
    waiting: BTreeMap<String, Planned>,
    config: Config,
    metrics: Metrics,
}

impl Runtime {
    /// Opens `data_dir`, and begins to deliver its backlog.
    pub fn open(plan: Plan, data_dir: &Path, metrics: Metrics) -> anyhow::Result<Self> {
        let Plan { config, sources: waiting, sinks } = plan;
        let storage = Storage::open(data_dir, &config.general, &metrics)?;
        let (histories, sources) = (Histories::resume(&config, &storage)?, Sources::new(&waiting));
        let (fed_routes, mut engine) = (histories.routes(), Engine::default());
        let workers = engine.prepare(histories, &config, &sources, &storage, &metrics);
        let delivery =
            Delivery::start(&config, &sinks, &fed_routes, engine.cursors.clone(), &storage, &metrics)?;
        engine.start(workers)?;
        Ok(Self { storage, delivery, engine, sources, waiting, config, metrics })
    }

    pub fn delivery_state(&self) -> DeliveryState {
        self.delivery.state.clone()
    }

    /// Returns once each source takes what is written from now on, or has failed its first attempt.
    pub async fn start_sources(&mut self, until: Until) -> anyhow::Result<()> {
        let planned = std::mem::take(&mut self.waiting);
        self.sources.start(planned, &self.config, until, &self.storage, &self.metrics).await?;
        self.sources.tried_once().await;
        Ok(())
    }

    /// Waits until the sources have ended, and all their points are delivered or their trigger has halted.
    pub async fn caught_up(&mut self) {
        self.sources.ended().await;
        self.engine.catch_up().await;
        self.delivery.drain(Phase::Flushing).await;
    }

    /// Stops within `shutdown_timeout`, or as soon as `hurry` resolves. Returns whether all was delivered.
    ///
    /// The first half of the time is for the sources and the backlog. The second is only for sends in
    /// flight, since one that is cut off may be delivered twice.
    pub async fn stop(mut self, hurry: impl Future<Output = ()>) -> anyhow::Result<bool> {
        let (start, allowed) = (Instant::now(), self.config.general.shutdown_timeout.0);
        self.sources.stop();
        let in_order = async {
            let _out_of_time = timeout_at(start + allowed / 2, async {
                self.sources.ended().await;
                self.engine.catch_up().await;
                self.delivery.drain(Phase::Draining).await;
            })
            .await;
            let (sends, _triggers) = tokio::join!(
                timeout_at(start + allowed, self.delivery.finish_sends()),
                timeout_at(start + allowed, self.engine.halt())
            );
            if sends.is_err() {
                warn!(
                    "shutdown_timeout has passed; sends still in flight will be made again at the next start"
                );
            }
        };
        tokio::select! {
            () = in_order => {}
            () = hurry => {}
        }
        let state = self.delivery_state();
        drop(self.engine);
        self.storage.journal.close();
        self.delivery.close().await?;
        let behind: BTreeSet<_> = state.unfinished().map(|lane| &lane.route.name).collect();
        for name in &behind {
            warn!(
                trigger = name.trigger,
                sink = name.sink,
                "stopped with a backlog, which waits in the journal"
            );
        }
        Ok(behind.is_empty())
    }
}
