//! Has a worker's stages take leases up and answer barriers, each at its position of the journal.

use std::time::Instant;

use super::instance::StageInstance;
use super::output::JournalOutput;
use super::worker::WorkerSetup;
use crate::lease::{Barrier, BarrierResult};

/// Remembers when a worker must next look at the leases.
#[derive(Default)]
pub struct LeaseWatch {
    /// The registry's generation at the last look. `None` before the first.
    generation: Option<u64>,
    /// The offset of the next lease or barrier that the worker has yet to reach.
    next_offset: u64,
}

impl LeaseWatch {
    /// Does all that is due before the frame at `position`. Returns whether there was anything to look at.
    ///
    /// This must be called after a frame is read and before it is processed, since a barrier before that
    /// frame can have been posted meanwhile.
    pub fn serve(
        &mut self,
        position: u64,
        instances: &mut [StageInstance],
        setup: &WorkerSetup,
        output: &mut JournalOutput,
    ) -> bool {
        let generation = Some(setup.storage.leases.generation());
        if generation == self.generation && position < self.next_offset {
            return false;
        }
        *self = Self { generation, next_offset: u64::MAX };
        let (leases, barriers) = setup.storage.leases.current();
        for instance in instances.iter_mut() {
            instance.partitions.forget_ended();
            for lease in &leases {
                if self.has_reached(lease.from, position) {
                    instance.take_up(lease, setup, output);
                }
            }
        }
        output.end_frame();
        for barrier in barriers {
            self.answer(&barrier, position, instances, setup, output);
        }
        true
    }

    /// Whether the worker has come to an offset. If not, the next look is due there at the latest.
    fn has_reached(&mut self, offset: u64, position: u64) -> bool {
        if offset > position {
            self.next_offset = self.next_offset.min(offset);
        }
        offset <= position
    }

    /// Answers a barrier for the stages that have reached it. One that is set aside does not answer, and so
    /// holds the source's commits back.
    fn answer(
        &mut self,
        barrier: &Barrier,
        position: u64,
        instances: &mut [StageInstance],
        setup: &WorkerSetup,
        output: &mut JournalOutput,
    ) {
        let began = Instant::now();
        let mut snapshots = Vec::new();
        let mut stages = Vec::new();
        for instance in instances {
            let name = instance.name().to_owned();
            if !barrier.offset_for(&name).is_some_and(|offset| self.has_reached(offset, position)) {
                continue;
            }
            let own = instance.partitions.snapshots(&name, barrier, output);
            instance.set_aside_if_failed(setup);
            if instance.is_set_aside() {
                barrier.mark_stuck();
            } else {
                snapshots.extend(own);
                stages.push(name);
            }
        }
        let cost = began.elapsed();
        if !stages.is_empty() && output.sync() {
            let answer = BarrierResult { snapshots, end: setup.storage.journal.head(), cost };
            setup.storage.leases.answer(barrier, stages.iter().map(String::as_str), answer);
        }
    }
}
