//! Chooses how to make room in a full journal whose oldest segment is still needed.
//!
//! First a segment is compacted if that makes it much smaller, because many of its points are delivered or
//! its frames are small. Only when there is no such segment are undelivered points dropped, and only for
//! the consumers that hold the most. So a few points that wait for one sink outlast any amount of other
//! traffic.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::usage::{Consumer, ConsumerPositions, Usage};
use crate::journal::{Journal, Segment};

/// The next step towards making room in a full journal.
pub enum ReclaimAction {
    /// This segment must be read before anything can be chosen.
    Examine(Segment),
    /// Compacting this segment frees enough to be worth the copy.
    Compact(Segment),
    /// No segment is worth compacting, so only dropping undelivered points would make room.
    Drop {
        /// The consumers that hold the most.
        victims: BTreeSet<Consumer>,
        /// The first segment that one of the victims needs.
        oldest: Segment,
        /// The bytes that all routes hold together.
        held_for_sinks: u64,
    },
    /// Nothing can be freed, since only the newest segment takes any room.
    Nothing,
}

/// One consumer's need of a segment, as of when the segment was read.
#[derive(Clone, Copy)]
struct ConsumerUsage {
    /// The consumer's id in [`Reclaimer::ids`].
    id: usize,
    bytes: u64,
    /// How many of the consumer's queues had yet to pass the segment.
    queues: usize,
}

/// The need of all consumers for one segment.
struct SegmentUsage {
    /// The bytes that any consumer needs.
    total: u64,
    /// The bytes that all of the segment would take once it is compacted, needed or not.
    whole: u64,
    consumers: Vec<ConsumerUsage>,
}

/// Chooses how to make room, and compacts segments.
///
/// The reclaimer remembers what was needed of each segment, so that none is read again and again. That only
/// guides the choice: a compaction works out anew what it must keep.
#[derive(Default)]
pub struct Reclaimer {
    /// A number for each consumer. Unlike its index in a [`ConsumerPositions`], the id lasts from round to
    /// round.
    ids: BTreeMap<Consumer, usize>,
    /// The usage of each segment that was read, by the segment's base.
    examined: BTreeMap<u64, SegmentUsage>,
}

/// Finds the consumers of one [`ConsumerPositions`] by their ids.
struct PositionsById<'a> {
    positions: &'a ConsumerPositions,
    /// For each id, the consumer's index in `positions`. `None` if the consumer is gone.
    indexes: Vec<Option<usize>>,
}

impl PositionsById<'_> {
    /// Returns how many of a consumer's queues have yet to pass `offset`. A consumer that is gone has none.
    fn queues_before(&self, id: usize, offset: u64) -> usize {
        match self.indexes.get(id) {
            Some(Some(index)) => self.positions.queues_before(*index, offset),
            _ => 0,
        }
    }
}

impl Reclaimer {
    /// Reads a segment, and remembers what is needed of it.
    pub fn examine(
        &mut self,
        journal: &Journal,
        segment: &Segment,
        positions: &ConsumerPositions,
    ) -> io::Result<()> {
        let usage = positions.scan(journal, segment, &mut |_, _| Ok(()))?;
        self.remember(segment, usage, positions);
        Ok(())
    }

    /// Rewrites a segment with only the batches that are needed, and remembers who needs them.
    pub fn compact(
        &mut self,
        journal: &Journal,
        segment: &Segment,
        positions: &ConsumerPositions,
    ) -> io::Result<()> {
        let mut compaction = journal.begin_compaction(*segment)?;
        let usage =
            positions.scan(journal, segment, &mut |frame, batches| compaction.keep(frame, batches))?;
        let compacted = journal.finish_compaction(compaction)?;
        self.remember(&compacted, Usage { whole: usage.total, ..usage }, positions);
        Ok(())
    }

    fn remember(&mut self, segment: &Segment, usage: Usage, positions: &ConsumerPositions) {
        let mut consumers = Vec::new();
        for (index, (consumer, bytes)) in
            positions.consumers().zip(usage.by_consumer.iter().copied()).enumerate()
        {
            if bytes == 0 {
                continue;
            }
            let next_id = self.ids.len();
            let id = *self.ids.entry(consumer).or_insert(next_id);
            consumers.push(ConsumerUsage {
                id,
                bytes: usage.fitted_to(segment, bytes),
                queues: positions.queues_before(index, segment.end()),
            });
        }
        let total = usage.fitted_to(segment, usage.total);
        let whole = usage.fitted_to(segment, usage.whole);
        self.examined.insert(segment.base, SegmentUsage { total, whole, consumers });
    }

    /// Forgets the segments that are gone, or that all consumers have passed.
    pub fn keep_only(&mut self, needed: &[Segment]) {
        self.examined.retain(|base, _| needed.binary_search_by_key(base, |segment| segment.base).is_ok());
        if self.examined.is_empty() {
            self.ids.clear();
        }
    }

    /// Chooses the next step. The oldest segment that must be examined or is worth compacting comes first.
    /// A full disk has no room for the copy of a segment that only compression would make smaller.
    pub fn choose(
        &self,
        sealed: &[Segment],
        positions: &ConsumerPositions,
        is_disk_full: bool,
    ) -> ReclaimAction {
        let positions = self.by_id(positions);
        let mut held = vec![0; self.ids.len()];
        let mut first_needed = BTreeMap::new();
        for segment in sealed.iter().filter(|segment| segment.size > 0) {
            let Some(needed) = self.still_needed(segment, &positions) else {
                return ReclaimAction::Examine(*segment);
            };
            // Copying a fuller segment would cost more than it frees.
            let size = if is_disk_full { needed.whole } else { segment.size };
            if needed.total <= size / 4 * 3 {
                return ReclaimAction::Compact(*segment);
            }
            for consumer in needed.consumers {
                if let Some(held) = held.get_mut(consumer.id) {
                    *held += consumer.bytes;
                }
                first_needed.entry(consumer.id).or_insert(*segment);
            }
        }
        self.choose_victims(&held, &first_needed)
    }

    /// Chooses as victims the consumers that hold more than half as much as the one that holds the most.
    ///
    /// `held` has each consumer's bytes, and `first_needed` the first segment that it needs, both by id.
    fn choose_victims(&self, held: &[u64], first_needed: &BTreeMap<usize, Segment>) -> ReclaimAction {
        let most = held.iter().copied().max().unwrap_or(0);
        let held_by = |id: usize| held.get(id).copied().unwrap_or(0);
        let victims = || self.ids.iter().filter(|(_, id)| held_by(**id) > most / 2);
        let Some(oldest) =
            victims().filter_map(|(_, id)| first_needed.get(id)).min_by_key(|segment| segment.base)
        else {
            return ReclaimAction::Nothing;
        };
        let routes = self.ids.iter().filter(|(consumer, _)| matches!(consumer, Consumer::Route(_)));
        ReclaimAction::Drop {
            victims: victims().map(|(consumer, _)| consumer.clone()).collect(),
            oldest: *oldest,
            held_for_sinks: routes.map(|(_, id)| held_by(*id)).sum(),
        }
    }

    /// Returns how many bytes compacting the segments is known to free, and the segments that are yet to be
    /// read.
    pub fn count_delivered(&self, needed: &[Segment], positions: &ConsumerPositions) -> (u64, Vec<Segment>) {
        let positions = self.by_id(positions);
        let mut delivered = 0;
        let mut unknown = Vec::new();
        for segment in needed.iter().filter(|segment| segment.size > 0) {
            match self.still_needed(segment, &positions) {
                Some(usage) => delivered += segment.size.saturating_sub(usage.total),
                None => unknown.push(*segment),
            }
        }
        (delivered, unknown)
    }

    /// Looks up where in `positions` each consumer with an id is.
    fn by_id<'a>(&self, positions: &'a ConsumerPositions) -> PositionsById<'a> {
        let mut indexes = vec![None; self.ids.len()];
        if !self.ids.is_empty() {
            for (index, consumer) in positions.consumers().enumerate() {
                if let Some(slot) = self.ids.get(&consumer).and_then(|id| indexes.get_mut(*id)) {
                    *slot = Some(index);
                }
            }
        }
        PositionsById { positions, indexes }
    }

    /// Returns how many bytes of a segment are still needed at most, and by whom.
    ///
    /// `None` means that the segment must be read to tell: it has not been read yet, or only some of a
    /// consumer's queues have passed it since.
    fn still_needed(&self, segment: &Segment, positions: &PositionsById<'_>) -> Option<SegmentUsage> {
        let examined = self.examined.get(&segment.base)?;
        let mut consumers = Vec::new();
        for consumer in &examined.consumers {
            let queues = positions.queues_before(consumer.id, segment.end());
            if queues == 0 {
                continue;
            }
            if queues < consumer.queues {
                return None;
            }
            consumers.push(*consumer);
        }
        let total = examined.total.min(consumers.iter().map(|consumer| consumer.bytes).sum());
        Some(SegmentUsage { total, whole: examined.whole, consumers })
    }
}
