//! The steps before a stream's rows can be read: unpacking, its script, its schema registry, and Sparkplug's births.

use std::sync::Arc;

use bytes::Bytes;
use tokio_util::sync::CancellationToken;

use super::registry::Registry;
use super::{RunningScript, StreamDefinition};
use crate::codec::stream::sparkplug::{Content, Delivery, EdgeNodes};
use crate::codec::stream::{Encoding, Message, Prepared, split_framing};
use crate::metrics::{PendingWarnings, Warning};
use crate::net::MAX_SMALL_LEN;

/// Why a message could not be prepared.
#[derive(Debug)]
pub enum PrepareError {
    /// The message is at fault, and becomes a dead letter.
    Malformed(String),
    /// The script or the registry is at fault, and the message should be tried again.
    Unavailable(String),
}

impl From<String> for PrepareError {
    fn from(reason: String) -> Self {
        Self::Malformed(reason)
    }
}

/// How long the preparation of a message may take.
#[derive(Clone, Copy)]
pub enum Patience<'a> {
    /// The preparation runs on the network thread, and must neither wait nor work for long.
    None,
    /// The preparation has a thread of its own, and may wait until this token is cancelled.
    Until(&'a CancellationToken),
}

/// The outcome of preparing a message.
pub enum Preparation {
    Ready(Prepared),
    /// The message is one of the protocol's own, and has no readings.
    NoData,
    /// The message must be prepared on a thread of its own. Nothing was changed.
    Slow {
        /// Whether its preparation takes much more memory than the message does.
        unpacks: bool,
    },
}

/// Prepares the messages of one stream, and keeps what it needs from one to the next.
pub struct Preparer {
    stream: Arc<StreamDefinition>,
    /// The setting `max_message_size`, which also limits what a message unpacks to.
    max_len: usize,
    script: Option<Box<dyn RunningScript>>,
    registry: Option<Registry>,
    /// The schema that the first message has named, where there is no registry.
    first_schema_id: Option<u32>,
    pub edge_nodes: EdgeNodes,
}

impl Preparer {
    /// Makes a preparer that goes on from `saved`, the source's checkpoints.
    pub fn new<'a>(
        stream: Arc<StreamDefinition>,
        max_len: usize,
        saved: impl Iterator<Item = (&'a str, &'a [u8])>,
    ) -> Self {
        Self {
            script: stream.script.as_ref().map(|script| script.instance()),
            registry: stream.schema_registry.clone().map(Registry::new),
            first_schema_id: None,
            edge_nodes: EdgeNodes::new(saved, stream.asks_for_rebirths),
            max_len,
            stream,
        }
    }

    /// Prepares a message. `warnings` counts even if the message is refused.
    pub fn prepare(
        &mut self,
        message: &Message<'_>,
        delivery: Delivery,
        patience: Patience<'_>,
        warnings: &mut PendingWarnings,
    ) -> Result<Preparation, PrepareError> {
        let (max_len, abort) = match patience {
            Patience::None => (self.max_len.min(MAX_SMALL_LEN), None),
            Patience::Until(abort) => (self.max_len, Some(abort)),
        };
        let too_large = || {
            if max_len < self.max_len {
                let unpacks =
                    self.stream.compression.is_some() || self.stream.encoding == Encoding::Sparkplug;
                return Ok(Preparation::Slow { unpacks });
            }
            Err(format!("it unpacks to more than max_message_size, {max_len} bytes").into())
        };
        let mut prepared = Prepared::default();
        if message.payload.len() > max_len {
            return too_large();
        }
        if let Some(compression) = self.stream.compression {
            let Some(unpacked) = compression.unpack(message.payload, max_len)? else { return too_large() };
            prepared.payload = Some(unpacked.into());
        }
        let payload = prepared.payload_of(message);
        if let Some(script) = &mut self.script {
            let Some(abort) = abort else { return Ok(Preparation::Slow { unpacks: false }) };
            prepared.payload = Some(script.decode(&Message { payload, ..*message }, abort)?.into());
        } else if let Encoding::FramedAvro(_) = self.stream.encoding {
            let (id, _) = split_framing(payload)?;
            match (&mut self.registry, abort) {
                (Some(registry), _) if let Some(schema) = registry.known(id) => {
                    prepared.schema = Some(schema);
                }
                (Some(registry), Some(abort)) => prepared.schema = Some(registry.fetch(id, abort)?),
                (Some(_), None) => return Ok(Preparation::Slow { unpacks: false }),
                (None, _) => {
                    let first = *self.first_schema_id.get_or_insert(id);
                    warnings.add(Warning::OtherSchema, (id != first).into(), || {
                        format!("the ids {first} and {id}")
                    });
                }
            }
        } else if self.stream.encoding == Encoding::Sparkplug {
            let bytes = prepared.payload.take().unwrap_or_else(|| Bytes::copy_from_slice(message.payload));
            match self.edge_nodes.read(message, &bytes, delivery, max_len, warnings)? {
                Content::Rows(rows) => prepared.rows = rows,
                Content::NoData => return Ok(Preparation::NoData),
                Content::TooLarge => return too_large(),
            }
        }
        Ok(Preparation::Ready(prepared))
    }
}
