//! Wires sources, triggers' logic and delivery together, and moves them from one configuration to the next.
//!
//! A change is checked into a `plan`, compared with what runs by `diff`, and carried out by `apply`.
//! The start is the first such change. docs/explanations/architecture.md gives the order in which locks are taken.

mod apply;
mod diff;
mod journalled;
mod lag;
mod plan;
mod shutdown;
mod sources;

use std::path::Path;

pub use lag::LagMeter;
pub use plan::{Plan, build_sinks};
pub use sources::FirstAttempts;

use crate::config::General;
use crate::delivery::{Delivery, resume};
use crate::engine::{self, Engine};
use crate::metrics::Metrics;
use crate::retention::Retention;
use crate::sink::Sinks;
use crate::source::Until;
use crate::storage::Storage;
use journalled::Journalled;
use sources::Sources;

/// All parts that run. Its blocking methods need a thread of their own within the async runtime.
pub struct Topology {
    pub storage: Storage,
    pub sources: Sources,
    pub journalled: Journalled,
    pub delivery: Delivery,
    pub metrics: Metrics,
    engine: Engine,
    retention: Retention,
    /// The sinks that are in use. `None` until the first plan is applied.
    sinks: Option<Sinks>,
}

/// Opens `data_dir`. The journal goes on after every offset that a route or a stage has saved.
pub fn open_storage(data_dir: &Path, settings: &General, metrics: &Metrics) -> anyhow::Result<Storage> {
    Storage::open(data_dir, settings, metrics, |store| {
        Ok(resume::known_end(&store.progress()?).max(engine::known_end(store.stages()?)?))
    })
}

impl Topology {
    /// Starts the threads, which have nothing to do until a plan is applied.
    pub fn new(storage: Storage, metrics: Metrics) -> anyhow::Result<Self> {
        let sources = Sources::new(&storage, &metrics);
        let delivery = Delivery::start(&storage, &metrics)?;
        let engine = Engine::new(&storage, &sources.watermarks, &metrics);
        let retention = Retention::start(delivery.dispatcher.clone(), engine.cursors.clone(), &storage)?;
        let journalled = Journalled::load(&storage.store)?;
        Ok(Self { storage, sources, journalled, delivery, metrics, engine, retention, sinks: None })
    }

    pub fn lag_meter(&self) -> LagMeter {
        LagMeter {
            dispatcher: self.delivery.dispatcher.clone(),
            cursors: self.engine.cursors.clone(),
            storage: self.storage.clone(),
            reclaimable: self.retention.reclaimable.clone(),
        }
    }

    /// Whether anything is kept under a trigger's name, also if the trigger is no longer configured.
    pub fn has_backlog(&self, trigger: &str) -> bool {
        self.delivery.routes.has_trigger(trigger) || self.engine.runs(trigger)
    }

    /// Whether a trigger that is gone still has work. Applying the same plan again clears what has finished.
    pub fn has_leftovers(&self) -> bool {
        self.delivery.routes.has_leftovers() || self.engine.has_leftovers()
    }

    /// Starts the sources. From now on, each change starts those that it adds.
    pub fn start_sources(&mut self, until: Until) -> FirstAttempts {
        self.sources.until = Some(until);
        self.sources.start()
    }
}
