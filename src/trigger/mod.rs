//! A trigger's logic, which runs between matching and delivery: batches in, outputs out.
//!
//! Only `process`, which keeps scripts apart from the main process, reads a clock or does I/O. Time comes
//! with each batch and with ticks, so the same input gives the same output in a live run, after a crash, and
//! on a simulated clock.

mod alert;
mod attributes;
mod buffered;
mod chain;
mod definition;
mod destination;
mod feedback;
mod order;
mod output;
mod process;
mod query;
mod rules;
#[cfg_attr(not(feature = "scripts"), path = "script/absent.rs")]
mod script;
mod simulation;
mod stage;
mod summary;
mod table;
#[cfg(test)]
mod tests;
mod trace;
mod window;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

pub use alert::AlertSettings;
pub use attributes::Texts;
pub use definition::{
    Analysis, Cql, DEFAULT_MAX_AHEAD_SECONDS, Definition, Pause, Recipient, ScriptFile, Select,
    StageDefinition, StateLimits,
};
pub use feedback::{Channel, Feedback};
pub use output::{DiscardingOutput, Output};
pub use process::{SCRIPT_PROCESS_COMMAND, ScriptProcess, StreamScript, serve_scripts};
pub use query::{PointQuery, RowQuery};
pub use rules::Program;
pub use simulation::{OBJECT, Simulated, Simulation, simulated_point};
pub use stage::Stage;
pub use window::WindowSettings;

use crate::metrics::{FiringAlerts, TriggerMetrics};
use crate::model::{Micros, PartitionId, Precision};
use crate::trace::Tracer;

/// When a batch arrived, from which partition, and in what unit its timestamps are.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Arrival {
    /// The time at which the source read the batch.
    pub clock: Micros,
    pub precision: Precision,
    pub partition_id: PartitionId,
}

impl Arrival {
    /// Returns the arrival of a frame's points.
    pub fn of(frame: &crate::journal::Frame) -> Self {
        let clock = crate::model::clock_at(frame.received);
        Self { clock, precision: frame.precision, partition_id: frame.partition_id.stable() }
    }

    /// Creates the arrival of a batch from a source without partitions.
    pub fn new(clock: Micros, precision: Precision) -> Self {
        Self { clock, precision, partition_id: PartitionId::default() }
    }
}

/// The handles that a stage shares with the rest of the process.
#[derive(Clone, Default)]
pub struct StageContext {
    /// Refuses output that would come back to its trigger.
    pub feedback: Arc<Feedback>,
    /// The metrics of each trigger, by name. A trigger that is missing here is counted nowhere.
    pub metrics: Arc<BTreeMap<String, TriggerMetrics>>,
    /// The list to which the stage adds its firing alerts.
    pub alerts: FiringAlerts,
    /// Ends the child process that runs a stage's scripts. The stage's state must not be saved after that.
    pub abort: CancellationToken,
}

impl StageContext {
    /// Returns the tracer that the stage's triggers share, unless they are counted nowhere.
    fn tracer(&self) -> Option<&Tracer> {
        self.metrics.values().next().map(|metrics| &metrics.tracer)
    }
}

/// A callback for each changed key of a trigger's state. It gets the key and its value, or `None` if the key
/// was removed.
type Changed<'a> = &'a mut dyn FnMut(&str, Option<&[u8]>);
