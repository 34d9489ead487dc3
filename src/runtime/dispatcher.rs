//! Reads the journal, matches its batches against the triggers, and fills the lanes' queues.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use super::cohorts::{CohortId, Cohorts};
use super::queue::Offer;
use super::route::{Lane, Route, device_hash, queue_of};
use crate::journal::{Found, Frame, Journal, JournalReader};
use crate::model::{Batch, Match, PatternTrie, ShapeCache, Template, batches};
use crate::store::{Position, Progress, Span};

/// A route with its progress as it was at the start.
pub struct Resumed {
    pub route: Arc<Route>,
    pub progress: Progress,
}

/// What follows from a batch's device and names.
struct Matches {
    device_hash: u32,
    of_spans: Vec<Match>,
}

pub enum Step {
    Worked,
    /// Nothing to do until the bell rings, or this time comes.
    Idle(Option<Instant>),
}

pub struct Dispatcher {
    journal: Journal,
    reader: JournalReader,
    routes: Vec<Resumed>,
    lanes: Vec<Arc<Lane>>,
    /// In the trie's order, each with its route's number.
    spans: Vec<(usize, Span)>,
    trie: PatternTrie,
    cache: ShapeCache<Matches>,
    cohorts: Cohorts,
    have_room: mpsc::Receiver<usize>,
    template: Template,
}

#[expect(clippy::indexing_slicing, reason = "spans, routes and lanes are numbered by their places here")]
impl Dispatcher {
    pub fn new(
        journal: Journal,
        routes: Vec<Resumed>,
        lanes: Vec<Arc<Lane>>,
        have_room: mpsc::Receiver<usize>,
    ) -> Self {
        let spans = routes
            .iter()
            .enumerate()
            .flat_map(|(number, route)| route.progress.spans.iter().map(move |span| (number, span.clone())));
        let spans: Vec<_> = spans.collect();
        Self {
            reader: journal.reader(),
            journal,
            trie: PatternTrie::new(spans.iter().map(|(_, span)| &span.selector.path)),
            cohorts: Cohorts::new(routes.iter().flat_map(|route| route.progress.queues.iter().copied())),
            routes,
            lanes,
            spans,
            cache: ShapeCache::default(),
            have_room,
            template: Template::default(),
        }
    }

    /// Dispatches at most one frame.
    pub fn step(&mut self) -> io::Result<Step> {
        self.have_room.try_iter().for_each(|lane| self.cohorts.resume(lane));
        let now = Instant::now();
        let deadline = self.cohorts.leave_stuck_lanes(now);
        let Some((cohort, at)) = self.cohorts.take_next(self.journal.head()) else {
            return Ok(Step::Idle(deadline));
        };
        let found = self.reader.read(at.frame);
        let next = match &found {
            Ok(Found::Frame(frame)) => {
                self.dispatch(cohort, frame, at.batch, now);
                Position::at_frame(frame.end())
            }
            Ok(Found::SkipTo(frame)) => Position::at_frame(*frame),
            Ok(Found::Nothing) | Err(_) => at,
        };
        self.cohorts.advance(cohort, next);
        found.map(|_| Step::Worked)
    }

    fn dispatch(&mut self, cohort: CohortId, frame: &Frame, first_batch: u32, now: Instant) {
        for (at, batch) in placed_batches(frame, first_batch) {
            let matches = self.matches(&batch);
            for found in &matches.of_spans {
                let Some(lane) = self.lane_for(found, frame, matches.device_hash) else { continue };
                let start = self.cohorts.start_in(cohort, lane, at);
                let Some(from) =
                    start.and_then(|start| self.unsettled(found, matches.device_hash, start, at))
                else {
                    continue;
                };
                let offer =
                    Offer { batch: &batch, columns: &found.columns, from, received: frame.received, now };
                let Some(full_at) = fill(&self.lanes[lane], &offer, &mut self.template) else { continue };
                if !self.cohorts.park(
                    cohort,
                    lane,
                    full_at,
                    self.lanes[lane].route.lanes.clone(),
                    Instant::now(),
                ) {
                    return;
                }
            }
        }
    }

    fn matches(&mut self, batch: &Batch<'_>) -> Arc<Matches> {
        self.cache.get(batch, || {
            Arc::new(Matches { device_hash: device_hash(batch.device()), of_spans: self.trie.matches(batch) })
        })
    }

    /// The lane that takes a match, if its selector held for this frame.
    fn lane_for(&self, found: &Match, frame: &Frame, device_hash: u32) -> Option<usize> {
        let (route, span) = &self.spans[found.pattern];
        let holds = (span.from..span.until.unwrap_or(u64::MAX)).contains(&frame.offset)
            && span.selector.sees(&frame.source);
        let lanes = &self.routes[*route].route.lanes;
        holds.then(|| lanes.start + queue_of(device_hash, lanes.len()))
    }

    /// Passes over what was settled under another number of queues. `None` if that leaves nothing of the batch.
    fn unsettled(
        &self,
        found: &Match,
        device_hash: u32,
        start: Position,
        batch: Position,
    ) -> Option<Position> {
        let earlier = self.routes[self.spans[found.pattern].0].progress.earlier_queues.iter();
        let settled = earlier.filter_map(|queues| queues.get(queue_of(device_hash, queues.len())));
        let from = settled.fold(start, |from, settled| from.max(*settled));
        (Position { cell: 0, ..from } == batch).then_some(from)
    }

    /// Gives up all that the lanes still need before `floor`, and counts it against each route.
    pub fn drop_before(&mut self, floor: u64) -> io::Result<()> {
        let positions: Vec<_> = (0..self.lanes.len()).map(|lane| self.cohorts.position(lane)).collect();
        let mut unread = vec![0; self.lanes.len()];
        let mut offset = positions.iter().map(|position| position.frame).min().unwrap_or(floor);
        while offset < floor {
            offset = match self.reader.read(offset)? {
                Found::Frame(frame) => {
                    self.count_unread(&frame, &positions, &mut unread);
                    frame.end()
                }
                Found::SkipTo(next) => next,
                Found::Nothing => floor,
            };
        }
        self.cohorts.raise_to(floor);
        for (lane, unread) in self.lanes.iter().zip(unread) {
            lane.route.metrics.matched.inc_by(unread as u64);
            lane.release(|queue| unread + queue.drop_before(floor));
        }
        Ok(())
    }

    fn count_unread(&mut self, frame: &Frame, positions: &[Position], unread: &mut [usize]) {
        for (at, batch) in placed_batches(frame, 0) {
            let matches = self.matches(&batch);
            for found in &matches.of_spans {
                if let Some(lane) = self.lane_for(found, frame, matches.device_hash)
                    && let Some(from) =
                        self.unsettled(found, matches.device_hash, positions[lane].max(at), at)
                {
                    unread[lane] += batch.points_from(&found.columns, from.cell);
                }
            }
        }
    }

    /// All of the lane's points before this are settled.
    pub fn checkpoint(&self, lane: usize) -> Position {
        let oldest = self.lanes[lane].queue.lock().oldest();
        oldest.map_or_else(|| self.cohorts.position(lane), |oldest| oldest.position)
    }

    /// Each route's progress as of now, less what no longer matters.
    pub fn progress(&self) -> impl Iterator<Item = (&Route, Progress)> {
        self.routes.iter().map(|Resumed { route, progress }| {
            let queues: Vec<_> = route.lanes.clone().map(|lane| self.checkpoint(lane)).collect();
            let slowest = queues.iter().copied().min().unwrap_or_default();
            let spans =
                progress.spans.iter().filter(|span| span.until.is_none_or(|until| until > slowest.frame));
            let earlier = progress
                .earlier_queues
                .iter()
                .filter(|queues| queues.iter().any(|position| *position > slowest));
            (
                &**route,
                Progress {
                    spans: spans.cloned().collect(),
                    earlier_queues: earlier.cloned().collect(),
                    queues,
                },
            )
        })
    }
}

fn placed_batches(frame: &Frame, first: u32) -> impl Iterator<Item = (Position, Batch<'_>)> {
    let mut next = first;
    batches(frame.batch_bytes().get(first as usize..).unwrap_or_default()).map(move |batch| {
        let at = Position { frame: frame.offset, batch: next, cell: 0 };
        next += batch.encoded_len() as u32;
        (at, batch)
    })
}

/// Returns where the lane became full, if it did.
fn fill(lane: &Lane, offer: &Offer<'_>, template: &mut Template) -> Option<Position> {
    let mut queue = lane.queue.lock();
    let (had, had_full_batch) = (queue.len(), queue.has_full_batch());
    let full_at = queue.fill(offer, template);
    lane.route.metrics.matched.inc_by((queue.len() - had) as u64);
    let wakes_sender = queue.len() > had && (had == 0 || queue.has_full_batch() != had_full_batch);
    drop(queue);
    if wakes_sender {
        lane.filled.notify_one();
    }
    full_at
}
