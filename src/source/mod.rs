//! Sources bring points into the journal.
//!
//! A source hands batches to an [`Intake`] in arrival order, together with the marks from which it
//! would resume. It acknowledges nothing, to anyone, before the frame's receipt has resolved. After a
//! crash it may therefore deliver points again, but it passes none over.

mod hearing;
mod intake;
pub mod iotdb_wal;
pub mod mqtt;

pub use hearing::Hearing;
pub use intake::Intake;

use crate::model::Precision;

#[derive(Debug, Clone)]
pub enum SourceSettings {
    IotdbWal(iotdb_wal::Settings),
    Mqtt(Box<mqtt::Settings>),
}

impl SourceSettings {
    /// The sink that writes its points to the database.
    pub fn store(&self) -> Option<&String> {
        if let Self::Mqtt(source) = self { source.store.as_ref() } else { None }
    }

    /// As far as the file tells, without IoTDB's own settings.
    pub fn stated_precision(&self) -> Precision {
        match self {
            Self::IotdbWal(source) => source.precision.unwrap_or_default(),
            Self::Mqtt(source) => source.precision,
        }
    }
}
