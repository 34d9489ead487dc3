//! The process's leases and barriers, through which sources, stages and delivery work together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use super::{Barrier, BarrierResult, Lease};
use crate::model::PartitionId;

/// The stages and triggers that a commit of one source must wait for.
#[derive(Clone, Default)]
pub struct Readers {
    /// The source's BEFORE stage, which is among `stages` too.
    pub before_stage: Option<String>,
    pub stages: BTreeSet<String>,
    /// The triggers whose routes can have the source's points, or outputs of them.
    pub triggers: BTreeSet<String>,
}

/// How far the routes of some triggers have come.
pub struct DeliveryProgress {
    /// The journal's offset before which all their points are settled.
    pub settled_before: u64,
    /// A sink that one of them cannot deliver to.
    pub failing_sink: Option<String>,
}

/// Delivery, as a commit needs it.
pub trait DeliveryView: Send + Sync {
    fn progress(&self, triggers: &BTreeSet<String>) -> DeliveryProgress;

    /// Sends the points that are queued now without their `linger`.
    fn flush(&self, triggers: &BTreeSet<String>);
}

#[derive(Default)]
struct RegistryState {
    leases: BTreeMap<PartitionId, Arc<Lease>>,
    /// The barriers, each of which ends when its source drops it.
    barriers: Vec<Weak<Barrier>>,
    /// The readers of each source that has a `state_topic`.
    readers: BTreeMap<String, Readers>,
    /// The sinks that repeat firing alerts, and so must be told of those that a lease brings.
    repeating_sinks: BTreeSet<String>,
    /// When hand-overs must give up, once the process is stopping.
    stop_deadline: Option<Instant>,
}

#[derive(Default)]
struct Registry {
    state: Mutex<RegistryState>,
    /// Counts the changes that the stages' workers must look at.
    generation: AtomicU64,
    wake_workers: Option<Box<dyn Fn() + Send + Sync>>,
    delivery: OnceLock<Box<dyn DeliveryView>>,
}

/// A handle to the registry. Clones share it.
#[derive(Clone, Default)]
pub struct Leases(Arc<Registry>);

impl Leases {
    pub fn new(wake_workers: impl Fn() + Send + Sync + 'static) -> Self {
        Self(Arc::new(Registry { wake_workers: Some(Box::new(wake_workers)), ..Registry::default() }))
    }

    fn announce_change(&self) {
        self.0.generation.fetch_add(1, SeqCst);
        if let Some(wake) = &self.0.wake_workers {
            wake();
        }
    }

    /// Returns a number that changes whenever a lease or a barrier needs a worker's attention.
    pub fn generation(&self) -> u64 {
        self.0.generation.load(SeqCst)
    }

    pub fn begin(&self, lease: Arc<Lease>) {
        self.0.state.lock().leases.insert(lease.id, lease);
        self.announce_change();
    }

    pub fn end(&self, lease: &Lease) {
        lease.has_ended.store(true, Relaxed);
        lease.saved.lock().by_stage.clear();
        self.0.state.lock().leases.remove(&lease.id);
        self.announce_change();
    }

    /// Returns the lease of this id, unless it is over.
    pub fn live(&self, id: PartitionId) -> Option<Arc<Lease>> {
        self.0.state.lock().leases.get(&id).filter(|lease| lease.is_live()).cloned()
    }

    /// Returns the leases and the barriers as of one moment.
    pub fn current(&self) -> (Vec<Arc<Lease>>, Vec<Arc<Barrier>>) {
        let state = self.0.state.lock();
        (state.leases.values().cloned().collect(), state.barriers.iter().filter_map(Weak::upgrade).collect())
    }

    /// Adds the readers that a new configuration has. Earlier ones stay, since they may have a backlog.
    pub fn configure(&self, readers: BTreeMap<String, Readers>, repeating_sinks: BTreeSet<String>) {
        let mut state = self.0.state.lock();
        // A source that has lost its `state_topic` may still be handing its partitions over.
        let with_leases = BTreeSet::from_iter(state.leases.values().map(|lease| lease.source.clone()));
        state.readers.retain(|source, _| readers.contains_key(source) || with_leases.contains(source));
        for (source, Readers { before_stage, stages, triggers }) in readers {
            let known = state.readers.entry(source).or_default();
            known.before_stage = before_stage.or(known.before_stage.take());
            known.stages.extend(stages);
            known.triggers.extend(triggers);
        }
        state.repeating_sinks = repeating_sinks;
    }

    /// Records that a stage was removed, and that its last outputs are in the journal before `end`.
    pub fn remove_stage(&self, stage: &str, end: u64) {
        let mut state = self.0.state.lock();
        for readers in state.readers.values_mut() {
            readers.stages.remove(stage);
            readers.before_stage.take_if(|before| before == stage);
        }
        for lease in state.leases.values() {
            let mut saved = lease.saved.lock();
            saved.taken.remove(stage);
            saved.by_stage.remove(stage);
        }
        for barrier in state.barriers.iter().filter_map(Weak::upgrade) {
            barrier.answer([stage].into_iter(), BarrierResult { end, ..BarrierResult::default() });
        }
        drop(state);
        self.announce_change();
    }

    /// Has the sources that a trigger reads go on from their last commits.
    pub fn end_sessions_of(&self, trigger: &str, reason: &str) {
        let state = self.0.state.lock();
        for lease in state.leases.values() {
            if state.readers.get(&lease.source).is_some_and(|readers| readers.triggers.contains(trigger)) {
                lease.session.end(reason.into());
            }
        }
    }

    /// Whether the source has a `state_topic`.
    pub fn is_leased(&self, source: &str) -> bool {
        self.0.state.lock().readers.contains_key(source)
    }

    pub fn is_read_by(&self, source: &str, stage: &str) -> bool {
        self.0.state.lock().readers.get(source).is_some_and(|readers| readers.stages.contains(stage))
    }

    pub fn repeats_alerts(&self, sink: &str) -> bool {
        self.0.state.lock().repeating_sinks.contains(sink)
    }

    /// Asks a source's stages for their changes as of `offset`. `is_for_before_stage` says that the source's
    /// frames go to its BEFORE stage.
    pub fn post_barrier(
        &self,
        source: &str,
        leases: Vec<PartitionId>,
        offset: u64,
        is_for_before_stage: bool,
        is_final: bool,
    ) -> Arc<Barrier> {
        let mut state = self.0.state.lock();
        let Readers { before_stage, stages, .. } = state.readers.get(source).cloned().unwrap_or_default();
        let first = before_stage.filter(|_| is_for_before_stage);
        let barrier = Arc::new(Barrier::new(leases, is_final, offset, first, stages));
        state.barriers.retain(|barrier| barrier.strong_count() > 0);
        state.barriers.push(Arc::downgrade(&barrier));
        drop(state);
        self.announce_change();
        barrier
    }

    /// Records the answer of some stages, whose outputs so far are synced.
    pub fn answer<'a>(
        &self,
        barrier: &Barrier,
        stages: impl Iterator<Item = &'a str>,
        answer: BarrierResult,
    ) {
        if barrier.answer(stages, answer) {
            self.announce_change();
        }
    }

    pub fn set_delivery(&self, delivery: Box<dyn DeliveryView>) {
        self.0.delivery.get_or_init(|| delivery);
    }

    /// Returns how far a source's points and outputs are delivered. With `flushes`, they do not linger.
    pub fn delivery_progress(&self, source: &str, flushes: bool) -> Option<DeliveryProgress> {
        let triggers = self.0.state.lock().readers.get(source)?.triggers.clone();
        let delivery = self.0.delivery.get()?;
        if flushes {
            delivery.flush(&triggers);
        }
        Some(delivery.progress(&triggers))
    }

    /// Limits the hand-overs of a process that is stopping.
    pub fn set_stop_deadline(&self, deadline: Instant) {
        self.0.state.lock().stop_deadline = Some(deadline);
    }

    pub fn stop_deadline(&self) -> Option<Instant> {
        self.0.state.lock().stop_deadline
    }
}
