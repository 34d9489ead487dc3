//! The trait that a running source implements, and the context that it is given.

use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::{QueryLock, SourceWriter};
use crate::journal::Checkpoints;
use crate::lease::Leases;
use crate::metrics::Metrics;
use crate::model::Precision;
use crate::store::{DeadLetters, Store};

/// A source whose files have been read, and which is ready to run.
///
/// # Contract
///
/// - **Readiness.** It calls [`FirstAttempt::done`] once it takes input, or has failed once. The start waits for that.
/// - **Order.** It hands each device's points to the [`SourceWriter`] in the order of their arrival.
/// - **Checkpoints.** With the points it sets the checkpoints from which it would resume. Both are synced together.
///   They are kept under the source's name, also when its settings change.
/// - **Acknowledgement.** It acknowledges, commits or deletes nothing before the frame's sync is acknowledged.
///   So after a crash it may deliver points again, but it passes none over.
/// - **Back-pressure.** It stops reading while its window of unsynced frames is full, and waits for no sink.
/// - **Gaps.** It counts and logs whatever input it could not read.
/// - **Watermark.** Triggers' timers wait for the writer's `watermark`. The source calls `caught_up_to` whenever it
///   has read all input, also while idle: regularly, or when `asked` resolves. It calls `down` while it cannot read.
/// - **Health.** It sets its `health` among its metrics, and tries again by itself after a failure that may pass.
///
/// tests/suite/conformance/sources.rs tests each type against this.
#[async_trait]
pub trait Source: Send + Sync {
    /// Reads until `context.stop` is cancelled, and returns once all that was read is synced.
    ///
    /// An error is for a source that cannot start at all. Only one source of a name runs at a time.
    async fn run(self: Box<Self>, context: SourceContext) -> anyhow::Result<()>;

    /// Reaches the server or the files without taking anything, for `check --connect`.
    async fn probe(&self) -> Result<(), String>;

    /// Returns the unit of the source's timestamps, if the database's own files state it.
    fn detected_precision(&self) -> Option<Precision> {
        None
    }

    /// Returns advice for the operator about the database's own settings.
    fn advice(&self) -> &[String] {
        &[]
    }

    /// Takes hold of input that could vanish while the source which this one replaces is still ending.
    /// Returns whether it holds any. If so, it is run even if it is stopped before its turn.
    fn hold_input(
        &mut self,
        _name: &str,
        _until: Until,
        _metrics: &Metrics,
        _stop: &CancellationToken,
    ) -> bool {
        false
    }

    /// Makes the server drop what it keeps for this source, after DROP STREAM.
    async fn end_session(&self, _context: SourceContext) {}
}

/// Everything that one run of a source is given.
pub struct SourceContext {
    /// The writer into the journal. It holds the source's name and its watermark.
    pub writer: SourceWriter,
    /// All checkpoints in the journal. [`SourceWriter::own_checkpoints`] picks this source's.
    pub checkpoints: Checkpoints,
    /// Takes the messages that cannot be decoded.
    pub dead_letters: DeadLetters,
    /// A source that keeps its partitions' state elsewhere begins its leases here, and caches that state in `store`.
    pub leases: Leases,
    pub store: Arc<Store>,
    /// The registry, from which [`Metrics::source`] gets this source's metrics.
    pub metrics: Metrics,
    /// Must be told when the source has started, or the process never becomes ready.
    pub first_attempt: FirstAttempt,
    /// A client of a broker names here the one that it is connected to, for the status.
    pub connected_to: Connected,
    /// A number that was drawn for this `data_dir`, for names that must differ between processes.
    pub instance: u32,
    /// A log's tailer holds this while it reads, if a query's result could overwrite a later write.
    pub query_lock: QueryLock,
    pub until: Until,
    pub stop: CancellationToken,
}

/// The broker that a source is connected to, if any.
pub type Connected = Arc<Mutex<Option<String>>>;

/// How long the sources run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Until {
    /// Until they are told to stop.
    Stopped,
    /// Until they have read the input that is there, as with `run --once`.
    CaughtUp,
}

/// Holds up the process's readiness, or a reload, until a source has tried to start.
#[derive(Clone, Default)]
pub struct FirstAttempt(Arc<Mutex<Option<oneshot::Sender<anyhow::Error>>>>);

impl FirstAttempt {
    /// Creates the signal and its receiver. The receiver gets the error of a source that cannot start, and is
    /// closed otherwise.
    pub fn new() -> (Self, oneshot::Receiver<anyhow::Error>) {
        let (sender, receiver) = oneshot::channel();
        (Self(Arc::new(Mutex::new(Some(sender)))), receiver)
    }

    /// Says that the source takes whatever is written from now on, or has failed once and keeps trying.
    pub fn done(&self) {
        *self.0.lock() = None;
    }

    /// Reports that the source cannot start. Gives the error back if nobody waits for it any more.
    pub fn fail(&self, cause: anyhow::Error) -> Result<(), anyhow::Error> {
        match self.0.lock().take() {
            Some(sender) => sender.send(cause),
            None => Ok(()),
        }
    }
}
