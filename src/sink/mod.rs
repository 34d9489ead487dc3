//! Sinks take messages out of the process.
//!
//! Each type of sink has a folder or file, and a line in [`TYPES`]. Its `TYPE` reads a table of the file into a
//! [`SinkConfig`], which chooses an [`Encoder`] and builds a [`Sink`]. Batching, retries, dead letters
//! and metrics are the work of `delivery`.

mod alertmanager;
#[cfg_attr(not(feature = "cassandra"), path = "cassandra/absent.rs")]
mod cassandra;
pub mod http;
mod iotdb;
#[cfg_attr(not(feature = "kafka"), path = "kafka/absent.rs")]
mod kafka;
pub mod mqtt;
pub mod stdout;

mod contract;
mod dead_letter;
mod encoder;
mod message;
mod notes;
mod rate_limit;
mod set;
mod settings;
pub mod shape;
mod threads;
mod typed_point;

pub use contract::{Failure, Sink};
pub use encoder::Encoder;
pub use message::{Message, SeriesRun};
pub use notes::{AnswerWait, PartId, SendNotes};
pub use rate_limit::{Rate, RateLimiter, Turn};
pub use set::{PoolSizes, SinkContext, Sinks};
pub use settings::{MessageFormat, SinkConfig, SinkSettings, SinkType};
pub use threads::SenderThreads;

use typed_point::TypedPoint;

/// Every type of sink. Parsing, the schema, `check` and the status all follow from this table.
pub const TYPES: &[&SinkType] = &[
    &http::TYPE,
    &mqtt::TYPE,
    &kafka::TYPE,
    &stdout::TYPE,
    &iotdb::TYPE,
    &cassandra::TYPE,
    &alertmanager::TYPE,
];
