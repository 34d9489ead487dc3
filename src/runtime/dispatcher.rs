//! Reads the journal, matches its batches against the triggers, and fills the lanes' queues.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use super::cohorts::{CohortId, Cohorts};
use super::pace::Pace;
use super::queue::Offer;
use super::route::{Lane, Route, device_hash, queue_of};
use crate::journal::{Found, Frame, Journal, JournalReader};
use crate::model::{Audience, Batch, Match, PatternTrie, ShapeCache, Template, batches};
use crate::store::{Position, Progress, Span};

/// A route with its progress as it was when the routes last changed.
pub struct Resumed {
    pub route: Arc<Route>,
    pub lanes: Vec<Arc<Lane>>,
    pub progress: Progress,
}

/// What follows from a batch's device and names.
struct Matches {
    of_spans: Vec<Match>,
    all_columns: Box<[u32]>,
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
    pub lanes: Vec<Arc<Lane>>,
    /// For each route, its lanes' numbers.
    ranges: Vec<Range<usize>>,
    /// In the trie's order, each with its route's number.
    spans: Vec<(usize, Span)>,
    trie: PatternTrie,
    /// The routes' numbers, by trigger and sink.
    named: BTreeMap<String, BTreeMap<String, usize>>,
    cache: ShapeCache<Matches>,
    cohorts: Cohorts,
    have_room: mpsc::Receiver<usize>,
    template: Template,
    pace: Pace,
}

#[expect(clippy::indexing_slicing, reason = "spans, routes and lanes are numbered by their places here")]
impl Dispatcher {
    pub fn new(journal: Journal, have_room: mpsc::Receiver<usize>) -> Self {
        let (routes, lanes, ranges, spans, named, cache, cohorts, template, pace) = Default::default();
        let (reader, trie) = (journal.reader(), PatternTrie::new([]));
        Self {
            journal,
            reader,
            routes,
            lanes,
            ranges,
            spans,
            trie,
            named,
            cache,
            cohorts,
            have_room,
            template,
            pace,
        }
    }

    /// A lane that it has already goes on after what is in its queue, and a new one from its route's progress.
    pub fn set_routes(&mut self, routes: Vec<Resumed>) {
        let lanes = routes.iter().flat_map(|route| route.lanes.iter().zip(&route.progress.queues));
        let starts = lanes.map(|(lane, saved)| {
            let number = lane.number.load(Relaxed);
            let is_known = self.lanes.get(number).is_some_and(|known| Arc::ptr_eq(known, lane));
            if is_known { self.cohorts.position(number) } else { *saved }
        });
        self.cohorts = Cohorts::new(starts);
        (self.lanes, self.ranges, self.spans, self.named, self.cache) = Default::default();
        for (number, Resumed { route, lanes, progress }) in routes.iter().enumerate() {
            self.ranges.push(self.lanes.len()..self.lanes.len() + lanes.len());
            self.lanes.extend_from_slice(lanes);
            self.spans.extend(progress.spans.iter().map(|span| (number, span.clone())));
            self.named.entry(route.name.trigger.clone()).or_default().insert(route.name.sink.clone(), number);
        }
        self.lanes.iter().enumerate().for_each(|(number, lane)| lane.number.store(number, Relaxed));
        self.trie = PatternTrie::of_kinds(self.spans.iter().map(|(_, span)| span.selector.wanted()));
        self.routes = routes;
    }

    /// Dispatches at most one frame.
    pub fn step(&mut self) -> io::Result<Step> {
        self.have_room.try_iter().for_each(|lane| self.cohorts.resume(lane));
        let now = Instant::now();
        let moving = self.lanes.iter().filter(|lane| !lane.is_failing.load(Relaxed));
        if let Some(until) = self.pace.pause(now, || moving.map(|lane| lane.queue.lock().bytes()).sum()) {
            return Ok(Step::Idle(Some(until)));
        }
        let deadline = self.cohorts.leave_stuck_lanes(now);
        let Some((cohort, at)) = self.cohorts.take_next(self.journal.head()) else {
            self.pace = Pace::default();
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
        let Some(addressees) = self.addressees(frame) else { return };
        for (at, batch) in placed_batches(frame, first_batch) {
            let (matches, device_hash) = (self.matches(&batch), device_hash(batch.device()));
            for (route, columns) in takers(&self.spans, &matches, frame, &addressees) {
                let lane = self.lane_of(route, device_hash);
                let start = self.cohorts.start_in(cohort, lane, at);
                let Some(from) = start.and_then(|start| self.unsettled(route, device_hash, start, at)) else {
                    continue;
                };
                self.template.style =
                    self.routes[route].route.settings.style_for(&frame.audience, frame.precision);
                let offer = Offer { batch: &batch, columns, from, received: frame.received, now };
                let (bytes, full_at) = self.lanes[lane].fill(&offer, &mut self.template);
                self.pace.add(bytes);
                let Some(full_at) = full_at else { continue };
                if !self.cohorts.park(cohort, lane, full_at, self.ranges[route].clone(), Instant::now()) {
                    return;
                }
            }
        }
    }

    /// The routes that an output is addressed to. `None` if no route can take the frame.
    fn addressees(&self, frame: &Frame) -> Option<Vec<usize>> {
        match &frame.audience {
            Audience::Triggers if !self.spans.is_empty() => Some(Vec::new()),
            Audience::Sinks { trigger, sinks, .. } => {
                let routes = self.named.get(trigger)?;
                Some(sinks.iter().filter_map(|sink| routes.get(sink).copied()).collect())
            }
            _ => None,
        }
    }

    fn matches(&mut self, batch: &Batch<'_>) -> Arc<Matches> {
        self.cache.get(&self.trie, batch, || {
            let all_columns = batch.all_columns().into();
            Arc::new(Matches { of_spans: self.trie.matches(batch), all_columns })
        })
    }

    fn lane_of(&self, route: usize, device_hash: u32) -> usize {
        let lanes = &self.ranges[route];
        lanes.start + queue_of(device_hash, lanes.len())
    }

    /// Passes over what was settled under another number of queues. `None` if that leaves nothing of the batch.
    fn unsettled(
        &self,
        route: usize,
        device_hash: u32,
        start: Position,
        batch: Position,
    ) -> Option<Position> {
        let earlier = self.routes[route].progress.earlier_queues.iter();
        let settled = earlier.filter_map(|queues| queues.get(queue_of(device_hash, queues.len())));
        let from = settled.fold(start, |from, settled| from.max(*settled));
        (Position { cell: 0, ..from } == batch).then_some(from)
    }

    /// Gives up all that the lanes still need before `floor`, and counts it against each route.
    pub fn drop_before(&mut self, floor: u64) -> io::Result<()> {
        let unread = self.unread_before(floor)?;
        self.cohorts.raise_to(floor);
        for (lane, unread) in self.lanes.iter().zip(unread) {
            lane.route.count_matched(unread);
            lane.release(|queue| unread + queue.drop_before(floor));
        }
        Ok(())
    }

    /// For each lane, the points before `end` that it has yet to be given.
    pub fn unread_before(&mut self, end: u64) -> io::Result<Vec<usize>> {
        let positions: Vec<_> = (0..self.lanes.len()).map(|lane| self.cohorts.position(lane)).collect();
        let mut unread = vec![0; self.lanes.len()];
        let start = positions.iter().map(|position| position.frame).min().unwrap_or(end);
        for frame in self.journal.reader().frames(start..end) {
            self.count_unread(&*frame?, &positions, &mut unread);
        }
        Ok(unread)
    }

    fn count_unread(&mut self, frame: &Frame, positions: &[Position], unread: &mut [usize]) {
        let Some(addressees) = self.addressees(frame) else { return };
        for (at, batch) in placed_batches(frame, 0) {
            let (matches, device_hash) = (self.matches(&batch), device_hash(batch.device()));
            for (route, columns) in takers(&self.spans, &matches, frame, &addressees) {
                let lane = self.lane_of(route, device_hash);
                if let Some(from) = self.unsettled(route, device_hash, positions[lane].max(at), at) {
                    unread[lane] += batch.points_from(columns, from.cell);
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
    pub fn progress(&self) -> impl Iterator<Item = (&Resumed, Progress)> {
        self.routes.iter().zip(&self.ranges).map(|(resumed @ Resumed { progress, .. }, lanes)| {
            let queues: Vec<_> = lanes.clone().map(|lane| self.checkpoint(lane)).collect();
            let slowest = queues.iter().copied().min().unwrap_or_default();
            let spans =
                progress.spans.iter().filter(|span| span.until.is_none_or(|until| until > slowest.frame));
            let earlier = progress
                .earlier_queues
                .iter()
                .filter(|queues| queues.iter().any(|position| *position > slowest));
            (
                resumed,
                Progress {
                    spans: spans.cloned().collect(),
                    earlier_queues: earlier.cloned().collect(),
                    queues,
                    takes_outputs: progress.takes_outputs,
                    outputs_until: progress.outputs_until,
                },
            )
        })
    }
}

/// Each route that takes part of a batch, with its columns: those whose selector held for the frame, or its addressees.
fn takers<'a>(
    spans: &'a [(usize, Span)],
    matches: &'a Matches,
    frame: &'a Frame,
    addressees: &'a [usize],
) -> impl Iterator<Item = (usize, &'a [u32])> {
    let selected =
        matches.of_spans.iter().filter(|_| frame.audience == Audience::Triggers).filter_map(|found| {
            let (route, span) = spans.get(found.pattern)?;
            let holds = (span.from..span.until.unwrap_or(u64::MAX)).contains(&frame.offset)
                && span.selector.sees(&frame.source);
            holds.then_some((*route, &*found.columns))
        });
    selected.chain(addressees.iter().map(|route| (*route, &*matches.all_columns)))
}

fn placed_batches(frame: &Frame, first: u32) -> impl Iterator<Item = (Position, Batch<'_>)> {
    let mut next = first;
    batches(frame.batch_bytes().get(first as usize..).unwrap_or_default()).map(move |batch| {
        let at = Position { frame: frame.offset, batch: next, cell: 0 };
        next += batch.encoded_len() as u32;
        (at, batch)
    })
}
