//! Sources bring points into the journal.
//!
//! Each type of source has a folder, and a line in [`TYPES`]. Its `TYPE` reads a table of the file into a
//! [`SourceConfig`], which prepares a [`Source`], which runs. The other modules serve all types: `writer` leads
//! into the journal, `log` adds what readers of files need, and `message` what clients of brokers need.

#[cfg_attr(not(feature = "cassandra"), path = "cassandra/absent.rs")]
pub mod cassandra;
mod demo;
pub mod iotdb_wal;
#[cfg_attr(not(feature = "kafka"), path = "kafka/absent.rs")]
pub mod kafka;
pub mod mqtt;

mod ack_window;
mod contract;
mod gaps;
mod history;
mod log;
mod message;
mod settings;
mod watchers;
mod watermarks;
mod writer;

pub use contract::{Connected, FirstAttempt, Source, SourceContext, Until};
pub use gaps::Gap;
pub use history::{HISTORY_WANTED_KEY, History, HistoryError, HistoryQuery, QueryLock, QueryLocks, Slice};
pub use message::{
    Decoder, DecoderScript, DecoderSettings, Inbox, Incoming, LastMessage, PrepareError, RunningScript,
    StreamDefinition, Unavailable, report_warnings,
};
pub use settings::{Capabilities, SourceConfig, SourceSettings, SourceType, StreamRequest, stream_types};
pub use watchers::{Watch, WatchItem, Watchers};
pub use watermarks::{WatermarkTracker, Watermarks};
pub use writer::{CheckpointWriter, Demand, SourceWriter, checkpoint_key, trace_read};

use settings::{LogStart, Start};

/// Every type of source. Parsing, the schema, `check` and the status all follow from this table.
pub const TYPES: &[&SourceType] =
    &[&iotdb_wal::TYPE, &cassandra::TYPE, &mqtt::TYPE, &kafka::TYPE, &demo::TYPE];
