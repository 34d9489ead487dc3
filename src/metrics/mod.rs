//! Metrics, and the warnings, last errors and firing alerts that the status shows.
//!
//! `registry` keeps all series. `source`, `trigger`, `delivery`, `storage` and `process` define the metrics of
//! their subjects, each with its name and meaning. A metric that only one type of source has is defined in
//! that source's folder.

mod alerts;
mod delivery;
mod last_error;
mod merges;
mod pending;
mod process;
mod registry;
mod source;
mod status;
mod storage;
mod totals;
mod trigger;
mod warnings;

pub use alerts::{AlertChanges, AlertKey, AlertPart, FiringAlerts};
pub use delivery::{RouteMetrics, SinkMetrics};
pub use last_error::LastError;
pub use merges::Merges;
pub use pending::PendingWarnings;
pub use registry::{Labelled, Labels, Metrics};
pub use source::{BrokerMetrics, SourceMetrics};
pub use status::{Health, Mirrored};
pub use storage::{DeadLetterMetrics, JournalMetrics};
pub use totals::Totals;
pub use trigger::{Skip, StageMetrics, TriggerMetrics};
pub use warnings::{Occurrences, Warning, Warnings};
