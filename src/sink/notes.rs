//! What a sender and a sink tell each other about one send, beside its result.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::{Message, Turn};

/// The identity of one request or publish of a message, which stays the same when the message is sent again.
pub type PartId = [u8; 16];

/// The time since which a send has been waiting for its receiver. Clones share it, so that the status can be read
/// during the send.
#[derive(Debug, Clone, Default)]
pub struct AnswerWait(Arc<Mutex<Option<Instant>>>);

impl AnswerWait {
    pub fn begin(&self) {
        *self.0.lock() = Some(Instant::now());
    }

    /// Stops the clock, for a wait that is not the receiver's doing.
    pub fn pause(&self) {
        *self.0.lock() = None;
    }

    pub fn elapsed(&self) -> Duration {
        self.0.lock().map(|since| since.elapsed()).unwrap_or_default()
    }
}

/// The notes that go with a [`Message`].
#[derive(Debug, Default)]
pub struct SendNotes {
    /// The turn under the sink's rate limit that the sender has waited for.
    pub turn: Option<Turn>,
    /// The first parts of the message, which the receiver took before a later one failed. The sender passes
    /// them on to its next attempt, which skips them. `None` before any failure.
    pub accepted: Option<Vec<PartId>>,
    /// The wait for the answer that is due now. A sink that makes several requests begins it anew for each.
    pub wait: AnswerWait,
    /// The longest that the receiver took to answer, if the sink has waited for other things too.
    pub longest_answer: Option<Duration>,
    /// How many items lacked a placeholder's value, and an example.
    pub missing: Option<(u64, String)>,
    /// What was sent and answered, with secrets masked. Only `check --send` keeps a transcript.
    pub transcript: Option<Vec<String>>,
}

impl Message {
    /// Returns the identity of the message's part `number`, which goes to `target`.
    pub fn part_id(&self, number: usize, target: &str, payload: &[u8]) -> PartId {
        let mut hasher = Sha256::new();
        for figure in [self.origin, number as u64, target.len() as u64] {
            hasher.update(figure.to_be_bytes());
        }
        hasher.update(target);
        hasher.update(payload);
        hasher.finalize().first_chunk().copied().unwrap_or_default()
    }

    /// Counts the first of these parts that an earlier attempt has delivered.
    pub fn count_accepted(&self, parts: impl Iterator<Item = PartId>) -> usize {
        let notes = self.notes.lock();
        notes.accepted.iter().flatten().zip(parts).take_while(|(earlier, part)| *earlier == part).count()
    }

    /// Adds an entry to the transcript, if one is kept.
    pub fn transcribe(&self, entry: impl FnOnce() -> String) {
        if let Some(transcript) = &mut self.notes.lock().transcript {
            transcript.push(entry());
        }
    }
}
