//! Sources bring points into the journal.
//!
//! A source hands batches to an [`Intake`] in arrival order, together with the marks from which it
//! would resume. It acknowledges nothing, to anyone, before the frame's receipt has resolved. After a
//! crash it may therefore deliver points again, but it passes none over.

mod intake;
pub mod iotdb_wal;
pub mod mqtt;
mod selection;

pub use intake::Intake;
pub use selection::Selection;

#[derive(Debug, Clone)]
pub enum SourceSettings {
    IotdbWal(iotdb_wal::Settings),
    Mqtt(mqtt::Settings),
}
