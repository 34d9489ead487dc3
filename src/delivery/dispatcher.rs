//! Reads the journal, matches its batches against the triggers, and fills the routes' queues.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::buffer::Offer;
use super::matcher::Matcher;
use super::memory::SinkMemory;
use super::pace::Pace;
use super::reader_groups::{GroupId, ReaderGroups};
use super::route::{Filled, Queue, Route, device_hash, queue_of};
use crate::codec::Template;
use crate::journal::{Frame, Journal, JournalReader, ReadResult};
use crate::lease::Leases;
use crate::model::Batch;
use crate::store::{Position, RouteName, RouteProgress};

/// How often the dispatcher checks whether the queues that wait for memory can go on.
const MEMORY_POLL: Duration = Duration::from_millis(25);

/// A route with its progress as it was when the routes last changed.
pub struct ResumedRoute {
    pub route: Arc<Route>,
    pub queues: Vec<Arc<Queue>>,
    pub progress: RouteProgress,
}

/// The result of one [`Dispatcher::step`].
pub enum Dispatched {
    /// A reader group has read the journal, and there may be more to do at once.
    Worked,
    /// There is nothing to do until the dispatcher is notified, or until this time if it is set.
    Idle(Option<Instant>),
}

/// Copies points from the journal into the queues of all routes.
///
/// A route's number is its index in `routes`, and a queue's number is its index in `queues`.
pub struct Dispatcher {
    journal: Journal,
    reader: JournalReader,
    routes: Vec<ResumedRoute>,
    /// The queues of all routes, in the order of the routes.
    pub queues: Vec<Arc<Queue>>,
    /// For each route, its queues' numbers.
    queue_ranges: Vec<Range<usize>>,
    /// The memory of each sink's queues, by the sink's name.
    sink_memories: BTreeMap<String, SinkMemory>,
    matcher: Matcher,
    groups: ReaderGroups,
    /// The queues that are empty for lack of memory. They are polled, because a sender with no points to
    /// release never signals room.
    awaiting_memory: Vec<usize>,
    next_memory_poll: Instant,
    /// Receives the numbers of full queues that have room again.
    room_signals: mpsc::Receiver<usize>,
    /// Renders points. Its style is set for each route in turn.
    template: Template,
    pace: Pace,
    pub leases: Leases,
}

#[expect(clippy::indexing_slicing, reason = "spans, routes and queues are numbered by their places here")]
impl Dispatcher {
    pub fn new(journal: Journal, room_signals: mpsc::Receiver<usize>) -> Self {
        Self {
            reader: journal.reader(),
            journal,
            routes: Vec::new(),
            queues: Vec::new(),
            queue_ranges: Vec::new(),
            sink_memories: BTreeMap::new(),
            matcher: Matcher::new([]),
            groups: ReaderGroups::default(),
            awaiting_memory: Vec::new(),
            next_memory_poll: Instant::now(),
            room_signals,
            template: Template::default(),
            pace: Pace::default(),
            leases: Leases::default(),
        }
    }

    /// Replaces the routes, and numbers their queues anew.
    ///
    /// A queue that the dispatcher already has goes on after the points in its buffer.
    /// A new queue starts from its route's progress.
    pub fn set_routes(&mut self, routes: Vec<ResumedRoute>) {
        let queues = routes.iter().flat_map(|route| route.queues.iter().zip(&route.progress.queues));
        let starts = queues.map(|(queue, saved)| {
            let number = queue.number.load(Relaxed);
            let is_known = self.queues.get(number).is_some_and(|known| Arc::ptr_eq(known, queue));
            if is_known { self.groups.position(number) } else { *saved }
        });
        self.groups = ReaderGroups::new(starts);
        self.queues = Vec::new();
        self.queue_ranges = Vec::new();
        self.awaiting_memory = Vec::new();
        for ResumedRoute { queues, .. } in &routes {
            let first = self.queues.len();
            self.queue_ranges.push(first..first + queues.len());
            self.queues.extend_from_slice(queues);
        }
        for (number, queue) in self.queues.iter().enumerate() {
            queue.number.store(number, Relaxed);
        }
        let first_queues = routes.iter().filter_map(|resumed| resumed.queues.first());
        self.sink_memories =
            first_queues.map(|queue| (queue.route.name.sink.clone(), queue.memory.clone())).collect();
        self.matcher = Matcher::new(routes.iter().map(|resumed| (&resumed.route.name, &resumed.progress)));
        self.routes = routes;
    }

    /// Dispatches at most one frame.
    pub fn step(&mut self) -> io::Result<Dispatched> {
        for queue in self.room_signals.try_iter() {
            self.groups.resume(queue);
        }
        let now = runtime_clock();
        let queued_bytes = || self.sink_memories.values().map(SinkMemory::draining).sum();
        if let Some(until) = self.pace.pause(now, queued_bytes) {
            return Ok(Dispatched::Idle(Some(until)));
        }
        let memory_deadline = self.resume_with_memory(now);
        let group_deadline = self.groups.leave_stuck_queues(now);
        let deadline = memory_deadline.into_iter().chain(group_deadline).min();
        let Some((group, at)) = self.groups.take_next(self.journal.head()) else {
            self.pace = Pace::default();
            return Ok(Dispatched::Idle(deadline));
        };
        let found = self.reader.read(at.frame);
        let next = match &found {
            Ok(ReadResult::Frame(frame)) => {
                self.dispatch(group, frame, at.batch, now);
                Position::at_frame(frame.end())
            }
            Ok(ReadResult::SkipTo(frame)) => Position::at_frame(*frame),
            Ok(ReadResult::Nothing) | Err(_) => at,
        };
        self.groups.advance(group, next);
        found.map(|_| Dispatched::Worked)
    }

    /// Resumes the waiting queues whose sinks have memory again.
    /// Returns when to poll the others, if any remain.
    fn resume_with_memory(&mut self, now: Instant) -> Option<Instant> {
        if now >= self.next_memory_poll && !self.awaiting_memory.is_empty() {
            self.next_memory_poll = now + MEMORY_POLL;
            let has_memory = |queue: &mut usize| self.queues[*queue].memory.has_ample_room();
            for queue in self.awaiting_memory.extract_if(.., has_memory) {
                self.groups.resume(queue);
            }
        }
        (!self.awaiting_memory.is_empty()).then_some(self.next_memory_poll)
    }

    /// Offers a frame's batches, from `first_batch` on, to the queues of one reader group.
    /// A queue that becomes full leaves the group, together with the other queues of its route.
    fn dispatch(&mut self, group: GroupId, frame: &Frame, first_batch: u32, now: Instant) {
        let Some(addressed_routes) = self.matcher.addressed_routes(frame) else { return };
        let mut lease = None;
        if frame.partition_id.is_leased() {
            // The points of a lease that has ended are its partition's next owner's to deliver.
            let Some(live) = self.leases.live(frame.partition_id) else { return };
            lease = Some(live);
        }
        for (at, batch) in batches_with_positions(frame, first_batch) {
            let matches = self.matcher.matches(&batch);
            let device_hash = device_hash(&batch);
            for (route, columns) in self.matcher.matching_routes(&matches, frame, &addressed_routes) {
                let queue = self.queue_number(route, device_hash);
                let Some(start) = self.groups.start_in(group, queue, at) else { continue };
                let Some(from) = self.first_unsettled(route, device_hash, start, at) else { continue };
                self.template.style =
                    self.routes[route].route.settings.style_for(&frame.kind, frame.precision);
                let offer = Offer {
                    batch: &batch,
                    columns,
                    from,
                    received: frame.received,
                    now,
                    lease: lease.as_ref(),
                };
                let Filled { bytes, full_at, awaits_memory } =
                    self.queues[queue].fill(&offer, &mut self.template);
                if awaits_memory {
                    self.awaiting_memory.push(queue);
                }
                self.pace.add(bytes);
                let Some(full_at) = full_at else { continue };
                let siblings = self.queue_ranges[route].clone();
                let has_queues_left = self.groups.park(group, queue, full_at, siblings, runtime_clock());
                if !has_queues_left {
                    return;
                }
            }
        }
    }

    /// Returns the number of the queue that takes a device's points on a route.
    fn queue_number(&self, route: usize, device_hash: u32) -> usize {
        let queues = &self.queue_ranges[route];
        queues.start + queue_of(device_hash, queues.len())
    }

    /// Moves `start` past the device's points that were settled while the route had another number of queues.
    /// Returns `None` if that leaves nothing of the batch at `batch`.
    fn first_unsettled(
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

    /// Drops the chosen routes' points before `floor`, queued or unread, and counts them in each route's
    /// metrics.
    pub fn drop_before(&mut self, floor: u64, is_chosen: impl Fn(&RouteName) -> bool) -> io::Result<()> {
        let chosen =
            Vec::from_iter((0..self.queues.len()).filter(|queue| is_chosen(&self.queues[*queue].route.name)));
        // The points of a lease that has ended are its partition's next owner's to deliver, so they are not lost.
        let leases = self.leases.clone();
        let is_ours =
            |frame: &Frame| !frame.partition_id.is_leased() || leases.live(frame.partition_id).is_some();
        let unread = self.unread_of(&chosen, floor, is_ours)?;
        for number in chosen {
            let queue = &self.queues[number];
            self.groups.raise_queue_to(number, floor);
            queue.route.count_matched(unread[number]);
            queue.release(|buffer| unread[number] + buffer.drop_before(floor));
        }
        // A queue that waited for a frame which is now dropped must move on, or it would hold the journal.
        for queue in self.awaiting_memory.drain(..) {
            self.groups.resume(queue);
        }
        Ok(())
    }

    /// Moves all reader groups up to `floor`, where the journal will begin.
    /// No queue may need an earlier frame.
    pub fn forget_before(&mut self, floor: u64) {
        self.groups.raise_to(floor);
    }

    /// Counts, for each queue, the points before `end` that the queue has yet to be given.
    pub fn unread_before(&mut self, end: u64) -> io::Result<Vec<usize>> {
        self.unread_of(&Vec::from_iter(0..self.queues.len()), end, |_| true)
    }

    /// Counts as [`Self::unread_before`] does, but only in the frames that `counts` accepts, and gives zero for the
    /// queues that are not `chosen`.
    fn unread_of(
        &mut self,
        chosen: &[usize],
        end: u64,
        counts: impl Fn(&Frame) -> bool,
    ) -> io::Result<Vec<usize>> {
        let mut positions = vec![Position::at_frame(end); self.queues.len()];
        for &queue in chosen {
            positions[queue] = self.groups.position(queue);
        }
        let mut unread = vec![0; self.queues.len()];
        let start = positions.iter().map(|position| position.frame).min().unwrap_or(end);
        for frame in self.journal.reader().frames(start..end) {
            let frame = frame?;
            if counts(&frame) {
                self.count_unread(&frame, &positions, &mut unread);
            }
        }
        Ok(unread)
    }

    /// Adds to each queue's count in `unread` the frame's points for that queue, from its entry in
    /// `positions` on.
    fn count_unread(&mut self, frame: &Frame, positions: &[Position], unread: &mut [usize]) {
        let Some(addressed_routes) = self.matcher.addressed_routes(frame) else { return };
        for (at, batch) in batches_with_positions(frame, 0) {
            let matches = self.matcher.matches(&batch);
            let device_hash = device_hash(&batch);
            for (route, columns) in self.matcher.matching_routes(&matches, frame, &addressed_routes) {
                let queue = self.queue_number(route, device_hash);
                if let Some(from) = self.first_unsettled(route, device_hash, positions[queue].max(at), at) {
                    unread[queue] += batch.points_from(columns, from.cell);
                }
            }
        }
    }

    /// Returns the position from which a queue would restart. All of its earlier points are settled, or are
    /// dropped unless a send that is under way succeeds.
    pub fn restart_position(&self, queue: usize) -> Position {
        self.queues[queue].buffer.lock().needed_from().unwrap_or_else(|| self.groups.position(queue))
    }

    /// Returns the queues that have not settled all of their points before this offset.
    pub fn queues_behind(&self, offset: u64) -> Vec<Arc<Queue>> {
        let numbered = self.queues.iter().enumerate();
        numbered
            .filter(|(number, _)| self.restart_position(*number).frame < offset)
            .map(|(_, queue)| queue.clone())
            .collect()
    }

    pub fn routes(&self) -> &[ResumedRoute] {
        &self.routes
    }

    /// Returns each route with its current progress.
    pub fn progress(&self) -> impl Iterator<Item = (&ResumedRoute, RouteProgress)> {
        self.routes.iter().enumerate().map(|(number, resumed)| (resumed, self.progress_of(number)))
    }

    /// Returns the progress of the route with this number, brought up to its queues' checkpoints.
    /// Leaves out the spans and the earlier positions that all of those queues have passed.
    pub fn progress_of(&self, route: usize) -> RouteProgress {
        let resumed = &self.routes[route].progress;
        let queues: Vec<_> =
            self.queue_ranges[route].clone().map(|queue| self.restart_position(queue)).collect();
        let slowest = queues.iter().copied().min().unwrap_or_default();
        let spans = resumed.spans.iter().filter(|span| span.until.is_none_or(|until| until > slowest.frame));
        let earlier =
            resumed.earlier_queues.iter().filter(|queues| queues.iter().any(|position| *position > slowest));
        RouteProgress {
            spans: spans.cloned().collect(),
            earlier_queues: earlier.cloned().collect(),
            queues,
            takes_outputs: resumed.takes_outputs,
            outputs_until: resumed.outputs_until,
            is_orphan: false,
        }
    }
}

/// Returns a frame's batches from the one at offset `first` on, each with its position in the journal.
fn batches_with_positions(frame: &Frame, first: u32) -> impl Iterator<Item = (Position, Batch<'_>)> {
    frame
        .batches_from(first)
        .map(|(offset, batch)| (Position { frame: frame.offset, batch: offset, cell: 0 }, batch))
}

/// Reads the clock by which the senders time `linger`, and which tests can pause.
fn runtime_clock() -> Instant {
    tokio::time::Instant::now().into_std()
}
