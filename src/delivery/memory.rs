//! Bounds the memory of all queues together, and shares it among the sinks.
//!
//! A sink's queues may grow while they hold less than is still free. So one dead sink takes half at
//! most, and each further one half of the rest. However many are dead, each sink keeps an equal part
//! of another half. A queue that may not grow reads its points from the journal later.
//!
//! A queue keeps the memory of delivered points for its next ones. That spare memory has a total bound too.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::config::{Config, QueueSettings};

/// The usual bound on all queues together.
/// More is allowed only where one trigger's queues are set to need it.
const MIN_TOTAL: usize = 32 << 20;
/// The room above which queues that wait for memory are woken.
/// Less will do where a sink's assured part is small.
const AMPLE_ROOM: usize = 1 << 20;

/// The limits and the use of all queues together, in bytes.
#[derive(Debug, Default)]
struct MemoryTotals {
    max: AtomicUsize,
    used: AtomicUsize,
    spare: AtomicUsize,
    /// The bytes that each sink may have, whatever the others use.
    assured: AtomicUsize,
}

/// The memory of one queue, in bytes.
#[derive(Debug, Clone, Copy, Default)]
pub struct Allocation {
    pub used: usize,
    /// The bytes that are allocated, but hold no point.
    pub spare: usize,
}

/// The memory budget that the queues of all sinks share.
#[derive(Debug, Clone, Default)]
pub struct QueueMemory(Arc<MemoryTotals>);

impl QueueMemory {
    /// Sets the limits from the triggers' queue settings and the number of sinks.
    pub fn configure(&self, config: &Config) {
        let largest = config.triggers.values().map(|trigger| capacity(&trigger.queues)).max().unwrap_or(0);
        self.set_limits(MIN_TOTAL.max(largest.saturating_mul(2)), config.sinks.len());
    }

    fn set_limits(&self, max: usize, sinks: usize) {
        self.0.max.store(max, Relaxed);
        self.0.assured.store(max / 2 / sinks.max(1), Relaxed);
    }

    /// Returns the part of the budget for a new sink, with nothing used yet.
    pub fn for_a_sink(&self) -> SinkMemory {
        SinkMemory { total: self.0.clone(), used: Arc::default(), is_failing: Arc::default() }
    }
}

/// Returns the most bytes that one route's queues hold by their own limits.
fn capacity(queues: &QueueSettings) -> usize {
    let of_one = (queues.size * super::buffer::BYTES_PER_POINT).max(2 * queues.batch_bytes);
    of_one.saturating_mul(queues.number)
}

/// One sink's part of the memory budget, which all queues that lead to the sink share.
#[derive(Debug, Clone)]
pub struct SinkMemory {
    total: Arc<MemoryTotals>,
    used: Arc<AtomicUsize>,
    /// Whether the last send of any of those queues has failed.
    pub is_failing: Arc<AtomicBool>,
}

impl SinkMemory {
    /// Returns a budget with no limit, for queues that belong to no sink.
    pub fn unlimited() -> Self {
        let memory = QueueMemory::default();
        memory.set_limits(usize::MAX, 1);
        memory.for_a_sink()
    }

    /// Returns the bytes that the sink's queues hold, or zero if waiting for the sink would free none.
    pub fn draining(&self) -> usize {
        if self.is_failing.load(Relaxed) { 0 } else { self.used.load(Relaxed) }
    }

    /// Returns by how many bytes the sink's queues may grow now. While this is above zero, one more row fits.
    pub fn room(&self) -> usize {
        let used = self.used.load(Relaxed);
        let free = self.total.max.load(Relaxed).saturating_sub(self.total.used.load(Relaxed));
        // Memory that the sink takes is no longer free, so the sink may take only half of the difference.
        let shared_room = free.saturating_sub(used) / 2;
        let assured_room = self.total.assured.load(Relaxed).saturating_sub(used);
        shared_room.max(assured_room)
    }

    /// Whether it is worth waking the queues that wait for room.
    pub fn has_ample_room(&self) -> bool {
        self.room() > AMPLE_ROOM.min(self.total.assured.load(Relaxed) / 2)
    }

    /// Whether queues must give back what they do not use.
    pub fn has_too_much_spare(&self) -> bool {
        self.total.spare.load(Relaxed) > self.total.max.load(Relaxed) / 4
    }

    /// Notes that a queue's memory has changed.
    pub fn resize(&self, from: Allocation, to: Allocation) {
        // A wrapped difference subtracts when it is added.
        let growth = to.used.wrapping_sub(from.used);
        self.used.fetch_add(growth, Relaxed);
        self.total.used.fetch_add(growth, Relaxed);
        self.total.spare.fetch_add(to.spare.wrapping_sub(from.spare), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dead_sinks_stay_within_the_bound_and_leave_room_for_the_last() {
        let memory = QueueMemory::default();
        memory.set_limits(MIN_TOTAL, 100);
        let sinks = Vec::from_iter((0..100).map(|_| memory.for_a_sink()));
        assert_eq!(sinks[0].room(), MIN_TOTAL / 2);
        for dead in &sinks[..99] {
            dead.resize(Allocation::default(), Allocation { used: dead.room(), spare: 0 });
            assert_eq!(dead.room(), 0);
        }
        assert_eq!(sinks[99].room(), MIN_TOTAL / 200);
        assert!(memory.0.used.load(Relaxed) <= MIN_TOTAL * 3 / 2);
    }
}
