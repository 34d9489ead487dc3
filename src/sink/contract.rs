//! The [`Sink`] trait with its contract, and the ways in which a send can fail.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use super::{Message, RateLimiter};
use crate::metrics::Metrics;
use crate::store::Store;

/// The most characters of a receiver's own words that a failure keeps.
const MAX_DETAIL_LEN: usize = 1024;

/// A receiver of messages.
///
/// # Contract
///
/// - **Order.** Several sends may run at once, but never two with points of the same trigger and device.
/// - **Duplicates.** A message can come again, whole or in parts, after a failure or a crash.
/// - **Cancellation.** A send may be cancelled at any moment.
/// - **Secrets.** A failure's `cause` is logged, and so holds no secret and no point's data.
///
/// tests/suite/conformance/sinks.rs tests each type against this.
#[async_trait]
pub trait Sink: Any + Send + Sync {
    /// Sends one message. `Ok` promises that the receiver has acknowledged every point, which are then forgotten.
    async fn send(&self, message: &Message) -> Result<(), Failure>;

    /// Reaches the receiver without delivering anything, for `check --connect`.
    async fn probe(&self) -> Result<(), String>;

    /// Starts any work of the sink's own. This is called within the async runtime before any send, and at
    /// each reload.
    fn start(&self, _name: &str, _store: &Arc<Store>, _metrics: &Metrics) -> anyhow::Result<()> {
        Ok(())
    }

    /// The longest JSON message that the receiver takes, in bytes.
    fn max_message_len(&self) -> usize {
        usize::MAX
    }

    /// The most points that a message should have.
    fn max_points(&self) -> usize {
        usize::MAX
    }

    /// The limit on the sink's requests. A sender waits for its turn before it makes a message, so that the
    /// message has the points that came meanwhile.
    fn rate_limiter(&self) -> Option<RateLimiter> {
        None
    }

    /// How long the sink waits for an answer. Batches stop growing well before answers take so long.
    fn timeout(&self) -> Duration {
        Duration::from_secs(30)
    }

    /// Spells a refused message as a dead letter, which [`Message::from_dead_letter`] must be able to read.
    fn dead_letter(&self, message: &Message) -> Bytes {
        message.json()
    }
}

/// Why a send failed, and so what becomes of its points.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Failure {
    /// The trouble may pass. The receiver may have said how long to wait.
    Retry { cause: String, after: Option<Duration> },
    /// The receiver closed the connection while it was given the message, as some do with one that is too long.
    HungUp { cause: String },
    /// An operator must fix something. The points are kept and tried again.
    Hold { cause: String },
    /// Some point is refused for good. `detail` is the receiver's own words, kept out of the log.
    Refused { cause: String, detail: String },
    /// The trouble may pass, or some point may be to blame. The failure counts as a refusal once it has
    /// lasted.
    Unsure { cause: String, detail: String },
}

impl Failure {
    pub fn retry(cause: impl ToString) -> Self {
        Self::Retry { cause: cause.to_string(), after: None }
    }

    pub fn refused(cause: String, detail: &str) -> Self {
        Self::Refused { cause, detail: format!("{detail:.MAX_DETAIL_LEN$}") }
    }

    /// Turns a refusal into [`Self::Unsure`].
    pub fn unsure(self) -> Self {
        match self {
            Self::Refused { cause, detail } => Self::Unsure { cause, detail },
            other => other,
        }
    }

    /// Whether the message is, or may be, to blame.
    pub fn is_about_the_message(&self) -> bool {
        matches!(self, Self::Refused { .. } | Self::Unsure { .. })
    }

    /// The cause with the receiver's own words, which are not for the log.
    pub fn in_full(&self) -> String {
        match self {
            Self::Refused { cause, detail } | Self::Unsure { cause, detail } if !detail.is_empty() => {
                format!("{cause}: {detail}")
            }
            _ => self.cause().into(),
        }
    }

    pub fn cause(&self) -> &str {
        match self {
            Self::Retry { cause, .. }
            | Self::HungUp { cause }
            | Self::Hold { cause }
            | Self::Refused { cause, .. }
            | Self::Unsure { cause, .. } => cause,
        }
    }
}
