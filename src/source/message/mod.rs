//! What the sources that read a broker's messages share.

mod inbox;

use std::sync::Arc;

use parking_lot::Mutex;

pub use inbox::{Inbox, Incoming};

use crate::model::payload::{self, Decoded};
use crate::model::{Micros, Precision};
use crate::stream::{Misfits, Rows, Stream};

/// The broker that a source is subscribed at.
pub type Connected = Arc<Mutex<Option<String>>>;

pub struct Decoder {
    /// Of timestamps that do not state their own.
    pub precision: Precision,
    /// Reads the messages, in place of the usual payloads.
    pub stream: Option<Arc<Stream>>,
    pub max_len: u64,
}

impl Decoder {
    /// After an error, what was added to `out` is meaningless: a message counts whole or not at all.
    pub fn decode(&self, message: &[u8], time: Micros, out: &mut Decoded) -> Result<Misfits, String> {
        let Some(stream) = &self.stream else {
            return payload::decode(message, out).map(|()| Misfits::default());
        };
        let Rows { rows, misfits } = stream.rows(message)?;
        stream.points(rows, time, out.batches()).map(|()| misfits)
    }
}
