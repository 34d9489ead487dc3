//! Saves how far delivery has come, and keeps the journal within its size and retention.
//!
//! One thread does both in rounds, since a segment may go only after the positions that have passed it are
//! saved. `checkpointer` saves them, and `trimmer` removes segments. In a full journal, `usage` finds what is
//! still needed of a segment, and `reclaim` chooses between compacting and dropping.

mod checkpointer;
mod reclaim;
mod trimmer;
mod usage;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::thread::JoinHandle;

use anyhow::anyhow;
use parking_lot::{Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;

use crate::delivery::dispatcher::Dispatcher;
use crate::engine::Cursors;
use crate::notifier::Notifier;
use crate::storage::Storage;
use trimmer::Trimmer;

/// The thread that saves checkpoints and trims the journal.
pub struct Retention {
    trimmer: Arc<Mutex<Trimmer>>,
    /// The bytes after the oldest undelivered point that are known to be delivered.
    pub reclaimable: Arc<AtomicU64>,
    stop: CancellationToken,
    /// Wakes the thread when the journal is full, or when it is to stop.
    notifier: Notifier,
    thread: JoinHandle<()>,
}

impl Retention {
    pub fn start(
        dispatcher: Arc<Mutex<Dispatcher>>,
        cursors: Cursors,
        storage: &Storage,
    ) -> anyhow::Result<Self> {
        let reclaimable = Arc::new(AtomicU64::new(0));
        let trimmer = Arc::new(Mutex::new(Trimmer::new(dispatcher, cursors, storage, reclaimable.clone())));
        let stop = CancellationToken::new();
        let notifier = storage.journal_full.clone();
        let thread = std::thread::Builder::new().name("retention".into()).spawn({
            let trimmer = trimmer.clone();
            let stop = stop.clone();
            let notifier = notifier.clone();
            move || {
                while !stop.is_cancelled() {
                    let wait = trimmer.lock().round();
                    notifier.wait(wait);
                }
            }
        })?;
        Ok(Self { trimmer, reclaimable, stop, notifier, thread })
    }

    /// Waits for the current round to end, and holds off the next until the guard is dropped.
    pub fn pause(&self) -> MutexGuard<'_, Trimmer> {
        self.trimmer.lock()
    }

    /// Ends the thread, and saves a last checkpoint. No send may be in flight.
    pub fn close(self) -> anyhow::Result<()> {
        self.stop.cancel();
        self.notifier.notify();
        self.thread
            .join()
            .map_err(|_| anyhow!("the thread that saves progress and trims the journal has failed"))?;
        self.trimmer.lock().checkpointer.save()
    }
}
