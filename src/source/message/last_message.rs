//! Keeps the start of a stream's last message and what became of it, for EXPLAIN STREAM.

use crate::codec::payload::Decoded;
use crate::codec::stream::Message;
use crate::model::{Batches, Micros};

/// The most bytes that are kept of a payload, and of its points.
const MAX_KEPT_LEN: usize = 8 << 10;

/// A stream's last message. Its buffers are used again for each, so keeping it allocates nothing.
#[derive(Debug, Clone, Default)]
pub struct LastMessage {
    /// `None` until a message has come.
    pub arrival: Option<Micros>,
    pub topic: String,
    /// The start of the payload, after any unpacking.
    pub payload: Vec<u8>,
    /// The length of the whole payload.
    pub len: usize,
    /// The first of the message's points.
    pub points: Batches,
    /// Whether the message has made more points than `points` holds.
    pub has_more_points: bool,
    /// Why the message has become a dead letter, if it has.
    pub refusal: Option<String>,
}

impl LastMessage {
    /// Begins the record of a new message.
    pub(super) fn begin(&mut self, message: &Message<'_>) {
        self.arrival = Some(message.arrival);
        message.topic.clone_into(&mut self.topic);
        message.payload.get(..MAX_KEPT_LEN).unwrap_or(message.payload).clone_into(&mut self.payload);
        self.len = message.payload.len();
        self.points.clear();
        self.has_more_points = false;
        self.refusal = None;
    }

    /// Adds a part of the message's points, as far as there is room.
    pub(super) fn add_points(&mut self, part: &mut Decoded) {
        for batch in part.batches().iter() {
            self.has_more_points |= self.points.as_bytes().len() + batch.encoded_len() > MAX_KEPT_LEN;
            if self.has_more_points {
                return;
            }
            self.points.push(&batch);
        }
    }
}
