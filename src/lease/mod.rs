//! Ties points, outputs and state to this process's ownership of a Kafka partition, for a source with a
//! `state_topic`.
//!
//! Each time that a partition is assigned, it gets a new [`Lease`], whose id all its frames carry. Nothing of
//! a lease outlasts it here: once it has ended, stages forget its state, and its frames are neither read nor
//! delivered. The partition's next owner goes on from the last commit in Kafka.
//!
//! A commit has three steps. A [`Barrier`] collects the stages' changes as of one position of the journal,
//! delivery settles all outputs up to there, and one transaction stores the changes with the offset.

mod barrier;
mod registry;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use barrier::{Barrier, BarrierResult, StageSnapshot};
pub use registry::{DeliveryProgress, DeliveryView, Leases, Readers};

use crate::journal::Checkpoints;
use crate::model::{Assignment, Micros, PartitionId};
use crate::store::StateRows;

/// One ownership of one partition.
pub struct Lease {
    pub id: PartitionId,
    pub source: String,
    /// The partition as `topic/number`, for log lines.
    pub partition: String,
    /// The journal's offset at which stages take the lease up. None of its frames is before that.
    pub from: u64,
    /// When the lease began. An earlier watermark says nothing about its partition.
    pub began: Micros,
    /// An assignment of just this partition, by which triggers know which `expected` devices to watch.
    pub assignment: Assignment,
    pub local_state: LocalState,
    pub saved: Mutex<SavedStates>,
    /// The decoder's checkpoints as of the last barrier, for the dead letters that are sent again.
    pub decoder: Mutex<Checkpoints>,
    pub session: Arc<Session>,
    pub has_ended: AtomicBool,
}

/// What becomes of any state that `data_dir` has for a partition, from before the source had a `state_topic`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LocalState {
    /// This `data_dir` has never read the partition without a lease.
    None,
    /// Kafka has no state for the partition, or an older one, so the lease takes over the local one. The
    /// local state includes the partition's records before this offset.
    Adopt(u64),
    /// Kafka's state is newer.
    Discard,
}

/// The state of each stage as of the partition's last commit, until the stage takes it.
#[derive(Default)]
pub struct SavedStates {
    pub by_stage: BTreeMap<String, StateRows>,
    /// The stages that have taken their rows.
    taken: BTreeSet<String>,
}

impl Lease {
    pub fn is_live(&self) -> bool {
        !self.has_ended.load(Relaxed) && self.session.is_live()
    }

    /// Gives a stage its saved rows. A stage that asks again has lost the state that it had built on them, as
    /// when it was abandoned. That ends the session, so that the source reads again from its last commit.
    pub fn take_saved(&self, stage: &str) -> Option<StateRows> {
        let mut saved = self.saved.lock();
        if !saved.taken.insert(stage.into()) {
            self.session
                .end(format!("the trigger {stage} has lost its state of partition {}", self.partition));
            return None;
        }
        Some(saved.by_stage.remove(stage).unwrap_or_default())
    }
}

impl std::fmt::Debug for Lease {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.partition)
    }
}

/// One membership in a consumer group, which all of its leases depend on.
///
/// A process that was frozen learns only later that the group has gone on without it. So a thread renews the
/// session all the time, and a session that has missed that for too long is over at once.
pub struct Session {
    timeout: Duration,
    /// When the session was last renewed, or why it is over.
    renewed: Mutex<Result<Instant, String>>,
}

impl Session {
    pub fn start(timeout: Duration) -> std::io::Result<Arc<Self>> {
        let session = Arc::new(Self { timeout, renewed: Mutex::new(Ok(Instant::now())) });
        let watched = Arc::downgrade(&session);
        std::thread::Builder::new().name("session".into()).spawn(move || {
            while watched.upgrade().is_some_and(|session| session.renew()) {
                std::thread::sleep(timeout / 10);
            }
        })?;
        Ok(session)
    }

    /// Renews the session, unless it is over. Returns whether it was renewed.
    fn renew(&self) -> bool {
        let mut renewed = self.renewed.lock();
        if let Ok(last) = *renewed {
            *renewed = match last.elapsed() {
                gap if gap < self.timeout => Ok(Instant::now()),
                gap => Err(format!(
                    "the process was frozen for {} s, so its partitions may have moved",
                    gap.as_secs()
                )),
            };
        }
        renewed.is_ok()
    }

    fn is_live(&self) -> bool {
        self.renewed.lock().as_ref().is_ok_and(|last| last.elapsed() < self.timeout)
    }

    pub fn end(&self, reason: String) {
        *self.renewed.lock() = Err(reason);
    }

    /// Fails with the reason if the session is over.
    pub fn check(&self) -> Result<(), String> {
        self.renew();
        self.renewed.lock().clone().map(drop)
    }
}
