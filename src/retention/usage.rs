//! Works out what the routes and the stages still need of a segment.

use std::io;
use std::sync::Arc;

use super::checkpointer::SharedProgress;
use crate::delivery::matcher::Matcher;
use crate::delivery::route::{device_hash, queue_of};
use crate::engine::Cursor;
use crate::journal::{Frame, FrameKind, Journal, RECORD_OVERHEAD, Segment, compacted_len};
use crate::matching::{Match, ShapeCache};
use crate::model::Batch;
use crate::store::{Position, RouteName};

/// A reader that has a position of its own in the journal.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Consumer {
    Route(RouteName),
    /// The stages that share a cursor, by the name of the first.
    Stages(String),
}

/// An estimate of the bytes that the needed part of one segment would take once it is compacted.
pub struct Usage {
    /// The same estimate for all of the segment, needed or not.
    pub whole: u64,
    /// The bytes that any consumer needs.
    pub total: u64,
    /// The bytes that each consumer needs, in the order of [`ConsumerPositions::consumers`].
    /// A batch counts for all that need it.
    pub by_consumer: Vec<u64>,
}

impl Usage {
    /// Corrects an estimate by the size of the segment's file. That is the true size of a compacted segment's
    /// batches, and an upper bound for any other's.
    pub fn fitted_to(&self, segment: &Segment, bytes: u64) -> u64 {
        if !segment.is_compacted && self.whole <= segment.size {
            return bytes;
        }
        (u128::from(bytes) * u128::from(segment.size)).div_ceil(self.whole.max(1).into()) as u64
    }
}

/// A callback that gets each needed frame, with the needed batches and their offsets in the frame.
pub type Keep<'a> = &'a mut dyn FnMut(&Frame, &[(u32, Batch<'_>)]) -> io::Result<()>;

/// The positions of all consumers as of one moment.
pub struct ConsumerPositions {
    pub routes: Vec<SharedProgress>,
    /// The stages' cursors, each with the offset of its last checkpoint.
    pub cursors: Vec<(Arc<Cursor>, u64)>,
}

impl ConsumerPositions {
    /// Lists the routes and then the cursors. A consumer's index is its place in this order.
    pub fn consumers(&self) -> impl Iterator<Item = Consumer> {
        let routes = self.routes.iter().map(Arc::as_ref).map(|(name, _)| Consumer::Route(name.clone()));
        routes.chain(self.cursors.iter().map(|(cursor, _)| Consumer::Stages(cursor.first_stage().into())))
    }

    /// The offset of the oldest frame that any consumer needs.
    pub fn first_offset(&self) -> Option<u64> {
        let of_routes = self
            .routes
            .iter()
            .map(Arc::as_ref)
            .flat_map(|(_, progress)| &progress.queues)
            .map(|position| position.frame);
        of_routes.chain(self.cursors.iter().map(|(_, saved)| *saved)).min()
    }

    /// How many of a consumer's queues have yet to pass `offset`. A cursor counts as one queue.
    pub fn queues_before(&self, consumer: usize, offset: u64) -> usize {
        match self.routes.get(consumer).map(Arc::as_ref) {
            Some((_, progress)) => progress.queues.iter().filter(|position| position.frame < offset).count(),
            None => self
                .cursors
                .get(consumer - self.routes.len())
                .map_or(0, |(_, saved)| usize::from(*saved < offset)),
        }
    }

    /// Reads the segment, gives `keep` all that is needed of it, and returns the size of that.
    pub fn scan(&self, journal: &Journal, segment: &Segment, keep: Keep<'_>) -> io::Result<Usage> {
        let mut scan = UsageScan {
            positions: self,
            matcher: Matcher::new(
                self.routes.iter().map(Arc::as_ref).map(|(name, progress)| (name, progress)),
            ),
            caches: self.cursors.iter().map(|_| ShapeCache::default()).collect(),
            usage: Usage { whole: 0, total: 0, by_consumer: vec![0; self.routes.len() + self.cursors.len()] },
        };
        for frame in journal.reader().frames(segment.base..segment.end()) {
            scan.read(&*frame?, keep)?;
        }
        Ok(scan.usage)
    }
}

/// The state of one pass over a segment.
struct UsageScan<'a> {
    positions: &'a ConsumerPositions,
    matcher: Matcher,
    /// One cache of matches for each cursor.
    caches: Vec<ShapeCache<[Match]>>,
    usage: Usage,
}

impl UsageScan<'_> {
    /// Adds what is needed of a frame to the usage, and gives it to `keep`.
    fn read(&mut self, frame: &Frame, keep: Keep<'_>) -> io::Result<()> {
        let ConsumerPositions { routes, cursors } = self.positions;
        // The cursors that have not passed the frame, with their indexes.
        let mut cursors_behind = Vec::new();
        for (index, (cursor, saved)) in cursors.iter().enumerate() {
            if *saved <= frame.offset {
                cursors_behind.push((index, cursor));
            }
        }
        // The uses of the current tick or batch, each as the consumer's index and the length that it needs.
        let mut uses = Vec::new();
        if let FrameKind::Tick(_) = frame.kind {
            uses.extend(cursors_behind.iter().map(|(index, _)| (routes.len() + index, 0)));
        }
        let mut is_needed = !uses.is_empty();
        self.charge(&mut uses);
        self.usage.whole += RECORD_OVERHEAD;
        let addressed_routes = self.matcher.addressed_routes(frame);
        let mut kept = Vec::new();
        for (offset, batch) in frame.batches_from(0) {
            let len = compacted_len(&batch);
            self.usage.whole += len;
            if let Some(addressed_routes) = &addressed_routes {
                let matches = self.matcher.matches(&batch);
                let device_hash = device_hash(&batch);
                let batch_end = Position { frame: frame.offset, batch: offset, cell: u32::MAX };
                for (route, _) in self.matcher.matching_routes(&matches, frame, addressed_routes) {
                    let Some((_, progress)) = routes.get(route).map(Arc::as_ref) else { continue };
                    let position = progress.queues.get(queue_of(device_hash, progress.queues.len()));
                    if position.is_some_and(|position| *position <= batch_end) {
                        uses.push((route, len));
                    }
                }
            }
            for (index, cursor) in &cursors_behind {
                if self.caches.get_mut(*index).is_some_and(|cache| cursor.wants(frame, &batch, cache)) {
                    uses.push((routes.len() + index, len));
                }
            }
            if !uses.is_empty() {
                is_needed = true;
                kept.push((offset, batch));
                self.usage.total += len;
                self.charge(&mut uses);
            }
        }
        if !is_needed {
            return Ok(());
        }
        self.usage.total += RECORD_OVERHEAD;
        keep(frame, &kept)
    }

    /// Adds the `uses` to their consumers' usage, and empties the list.
    /// Each use is charged as if it alone kept the frame.
    fn charge(&mut self, uses: &mut Vec<(usize, u64)>) {
        for (consumer, len) in uses.drain(..) {
            if let Some(bytes) = self.usage.by_consumer.get_mut(consumer) {
                *bytes += len + RECORD_OVERHEAD;
            }
        }
    }
}
