//! Sources bring points into the journal.
//!
//! A source hands batches to an [`Intake`] in arrival order, together with the marks from which it
//! would resume. It acknowledges nothing, to anyone, before the frame's receipt has resolved. After a
//! crash it may therefore deliver points again, but it passes none over.

mod hearing;
mod intake;
pub mod iotdb_wal;
pub mod mqtt;
mod watchers;

pub use hearing::{Hearing, Hearings};
pub use intake::{Demand, Intake};
pub use watchers::{Seen, Watch, Watchers};

use std::sync::Arc;

use crate::model::{Pattern, Precision};
use crate::stream::{Stream, stream_path};

#[derive(Debug, Clone, PartialEq)]
pub enum SourceSettings {
    IotdbWal(iotdb_wal::Settings),
    Mqtt(Box<mqtt::Settings>),
}

impl SourceSettings {
    /// The sink that writes its points to the database.
    pub fn store(&self) -> Option<&String> {
        if let Self::Mqtt(source) = self { source.store.as_ref() } else { None }
    }

    pub fn stream(&self) -> Option<&Arc<Stream>> {
        if let Self::Mqtt(source) = self { source.stream.as_ref() } else { None }
    }

    /// Covers all of its series, if they are known.
    pub fn only(&self) -> Option<Pattern> {
        Some(stream_path(&self.stream()?.name))
    }

    pub fn may_have(&self, path: &Pattern) -> bool {
        self.only().is_none_or(|only| only.overlaps(path))
    }

    /// As far as the file tells, without IoTDB's own settings.
    pub fn stated_precision(&self) -> Precision {
        match self {
            Self::IotdbWal(source) => source.precision.unwrap_or_default(),
            Self::Mqtt(source) => source.precision,
        }
    }
}
