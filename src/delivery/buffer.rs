//! A bounded queue of rendered points, filled by the dispatcher and emptied by one sender.
//!
//! A point stays here until it is settled, also while it is being sent. So the queue's first point
//! is where a restart must begin.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use foldhash::HashMap;

use super::memory::{Allocation, SinkMemory};
use super::route::Route;
use super::text::QueueText;
use super::traced::TracedPoints;
use crate::codec::{Format, Template};
use crate::config::QueueSettings;
use crate::lease::Lease;
use crate::model::{Batch, PartitionId, Precision};
use crate::sink::{AnswerWait, Encoder, Message, SeriesRun};
use crate::store::Position;

/// The bytes that a queue allows for each point of `queue_size`, so that the setting bounds bytes as well.
pub const BYTES_PER_POINT: usize = 256;
/// An empty queue keeps this much memory for its next points. There can be many thousands of queues.
const KEPT_BYTES: usize = 256;
/// Memory of this size comes from the kernel, page by page, so it is worth keeping for a moment.
const COSTLY_BYTES: usize = 256 << 10;

/// A row with more columns than this is queued at once, even if that takes the queue past `queue_size`.
const MIN_WIDE_ROW: usize = 1000;

/// The most entries in `last_rows`. With more devices than this in one queue, some rows that are rounded to
/// one timestamp go unnoticed.
const MAX_LAST_ROWS: usize = 4096;

/// Consecutive points from one batch.
#[derive(Debug, Clone)]
struct PointRun {
    /// The lease that the batch came under, if any.
    lease: Option<Arc<Lease>>,
    /// The batch's position, with the cell left at zero.
    batch: Position,
    points: usize,
    /// When the source read the batch.
    received: SystemTime,
    /// When the points entered the queue.
    queued: Instant,
}

impl PointRun {
    /// Whether the run's partition has left this process, so that its points must not be sent.
    fn is_revoked(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| !lease.is_live())
    }
}

/// One point in a queue. Its encoded form is in the buffer's `text`.
#[derive(Debug, Clone, Copy)]
struct QueuedPoint {
    /// The point's cell in its batch.
    cell: u32,
    /// The length of the point's text.
    len: u32,
    /// Whether the point is in the same row as the one before. A message should not end between the two.
    continues_row: bool,
}

/// The first point in a queue.
#[derive(Debug, Clone, Copy)]
pub struct Oldest {
    pub position: Position,
    /// When the source read the point.
    pub received: SystemTime,
    /// When the point entered the queue.
    pub queued: Instant,
    pub lease: Option<PartitionId>,
}

/// The part of a batch that a queue is offered.
pub struct Offer<'a> {
    pub batch: &'a Batch<'a>,
    pub columns: &'a [u32],
    /// The position of the first cell to take.
    pub from: Position,
    /// When the source read the batch.
    pub received: SystemTime,
    pub now: Instant,
    pub lease: Option<&'a Arc<Lease>>,
}

/// The points of one queue, in journal order.
#[derive(Debug)]
pub struct QueueBuffer {
    settings: QueueSettings,
    encoder: Encoder,
    text: QueueText,
    points: VecDeque<QueuedPoint>,
    /// The batches that `points` came from, in the same order.
    runs: VecDeque<PointRun>,
    /// Each run's device and measurements, if the encoder keeps the series.
    shapes: VecDeque<Arc<[u8]>>,
    /// The total length of `shapes`, in bytes.
    shapes_len: usize,
    /// The wait for the receiver, if a send of the first points is under way.
    pub sending: Option<AnswerWait>,
    pub traced: TracedPoints,
    /// Frames before this offset have been dropped from the journal.
    floor: u64,
    /// Whether the dispatcher found the queue full, and has not been told of room since.
    awaited: bool,
    /// Set if the last fill ended because the sink had no memory left.
    /// Holds the time at which the source read the point that was not taken.
    short_of_memory: Option<SystemTime>,
    /// The points that were queued up to this time do not linger.
    flushed_until: Option<Instant>,
    /// Whether any run has had a lease.
    has_leases: bool,
    /// Whether the sender has ended, so that the queue takes no more points.
    is_closed: bool,
    /// The time of each device's last row, by the checksum of the device and its measurements.
    /// The map is filled only where timestamps are rounded.
    last_rows: HashMap<u32, i64>,
    /// The allocation that the sink's memory has on record for this queue.
    recorded: Allocation,
}

/// Whether a queue with so many points and bytes is full.
/// Large points fill a queue early, but not before it has one batch to send and the next.
fn is_full(settings: &QueueSettings, points: usize, bytes: usize) -> bool {
    points >= settings.size
        || (bytes >= settings.size * BYTES_PER_POINT
            && (points >= 2 * settings.max_batch_size || bytes >= 2 * settings.batch_bytes))
}

impl QueueBuffer {
    pub fn new(settings: QueueSettings, encoder: Encoder) -> Self {
        Self {
            settings,
            encoder,
            text: QueueText::default(),
            points: VecDeque::new(),
            runs: VecDeque::new(),
            shapes: VecDeque::new(),
            shapes_len: 0,
            sending: None,
            traced: TracedPoints::default(),
            floor: 0,
            awaited: false,
            short_of_memory: None,
            flushed_until: None,
            has_leases: false,
            is_closed: false,
            last_rows: HashMap::default(),
            recorded: Allocation::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.points.len()
    }

    /// Returns the length of the queued points' text.
    pub fn bytes(&self) -> usize {
        self.text.len()
    }

    /// Returns the bytes that count against the sink's memory: the points' text and their bookkeeping.
    pub fn size(&self) -> usize {
        self.bytes()
            + self.shapes_len
            + self.points.len() * size_of::<QueuedPoint>()
            + self.runs.len() * size_of::<PointRun>()
    }

    /// Returns the memory that the queue holds beyond its points, and beyond what any empty queue keeps.
    fn spare(&self) -> usize {
        let allocated = self.text.capacity()
            + self.shapes_len
            + self.points.capacity() * size_of::<QueuedPoint>()
            + self.runs.capacity() * size_of::<PointRun>();
        allocated.saturating_sub(self.size() + 3 * KEPT_BYTES)
    }

    /// Brings the sink's record of this queue's memory up to date. Call it after each change.
    pub fn record_memory(&mut self, memory: &SinkMemory) {
        if memory.has_too_much_spare() {
            self.give_back_spare_memory();
        }
        let current = Allocation { used: self.size(), spare: self.spare() };
        memory.resize(self.recorded, current);
        self.recorded = current;
    }

    /// Takes this queue out of the sink's record.
    pub fn forget_memory(&mut self, memory: &SinkMemory) {
        memory.resize(std::mem::take(&mut self.recorded), Allocation::default());
    }

    /// Closes the queue to new points, and frees the text, which nothing will send.
    /// The points' positions stay.
    pub fn close(&mut self) {
        self.text = QueueText::default();
        self.is_closed = true;
        for point in &mut self.points {
            point.len = 0;
        }
    }

    /// Whether the queue was refused points for lack of memory, and has none whose release could signal room.
    pub fn awaits_memory(&self) -> bool {
        self.short_of_memory.is_some() && self.points.is_empty()
    }

    /// Returns when the source read the oldest point that the queue has, or has had no memory for.
    pub fn waiting_since(&self) -> Option<SystemTime> {
        self.oldest().map(|oldest| oldest.received).or(self.short_of_memory)
    }

    /// Counts the rows of a new batch that get the timestamp of the row before, once they are rounded to
    /// `unit`.
    pub fn count_merged_rows(&mut self, batch: &Batch<'_>, precision: Precision, unit: Precision) -> u64 {
        let shape = crc32fast::hash(batch.shape());
        let rounded = |time| unit.of_nanos(precision.nanos(time));
        if self.last_rows.len() >= MAX_LAST_ROWS {
            self.last_rows.clear();
        }
        let mut last = self.last_rows.get(&shape).copied();
        let mut merged = 0;
        for time in batch.times() {
            if last.is_some_and(|last| last != time && rounded(last) == rounded(time)) {
                merged += 1;
            }
            last = Some(time);
        }
        if let Some(time) = last {
            self.last_rows.insert(shape, time);
        }
        merged
    }

    pub fn has_full_batch(&self) -> bool {
        self.len() >= self.settings.batch_size || self.bytes() >= self.settings.batch_bytes
    }

    /// Ends the linger of the points that are queued now. Returns whether there are any.
    pub fn flush(&mut self) -> bool {
        self.flushed_until = self.runs.back().map(|run| run.queued);
        self.flushed_until.is_some()
    }

    /// Whether the first point is to be sent without waiting for more.
    pub fn is_due(&self) -> bool {
        self.has_full_batch() || self.runs.front().is_some_and(|run| Some(run.queued) <= self.flushed_until)
    }

    pub fn starts_with_revoked(&self) -> bool {
        self.runs.front().is_some_and(PointRun::is_revoked)
    }

    /// Drops the first points if their partition has left this process, and returns how many.
    pub fn drop_revoked(&mut self) -> usize {
        let count = self.runs.iter().take_while(|run| run.is_revoked()).map(|run| run.points).sum();
        self.pop(count);
        count
    }

    /// Lowers a number of points, so that none after the first run is of a partition that has left.
    fn before_revoked(&self, max_points: usize) -> usize {
        if !self.has_leases {
            return max_points;
        }
        let mut points = 0;
        for run in &self.runs {
            if points >= max_points {
                break;
            }
            if points > 0 && run.is_revoked() {
                return points;
            }
            points += run.points;
        }
        max_points
    }

    /// Takes the offered points until the queue is full or has grown by `room` bytes.
    /// If it stops early, it returns the position after the last point that it took.
    ///
    /// In the `changes` format the queue takes whole rows, so that a receiver sees a row at once.
    pub fn fill(&mut self, offer: &Offer<'_>, room: usize, template: &mut Template) -> Option<Position> {
        let len_before = self.len();
        let max_bytes = self.bytes().saturating_add(room);
        let can_take = !is_full(&self.settings, len_before, self.bytes()) && room > 0 && !self.is_closed;
        let stopped_at =
            if can_take { self.encode_points(offer, max_bytes, template) } else { Some(offer.from) };
        if self.len() > len_before {
            self.push_run(offer, self.len() - len_before);
        }
        self.short_of_memory = None;
        if stopped_at.is_some() {
            self.awaited = true;
            if self.bytes() >= max_bytes && !self.is_closed {
                self.short_of_memory = Some(offer.received);
                self.give_back_spare_memory();
            }
        }
        stopped_at
    }

    /// Appends the offered points until the queue is full or holds `max_bytes`.
    /// If it stops early, it returns the position after the last point that it took.
    fn encode_points(
        &mut self,
        offer: &Offer<'_>,
        max_bytes: usize,
        template: &mut Template,
    ) -> Option<Position> {
        let keeps_rows = template.style.format == Format::Changes;
        let width = if keeps_rows { offer.batch.width().max(1) as u32 } else { 1 };
        let mut settings = self.settings;
        // Each call walks all of the batch's columns, so taking a wide row bit by bit would be quadratic.
        if offer.columns.len() > settings.size.max(MIN_WIDE_ROW) {
            settings.size = self.len() + offer.columns.len();
        }
        let mut bytes = self.bytes();
        let mut next = offer.from;
        let mut row_end = 0;
        let take_point = |cell: u32, len: usize| {
            let continues_row = cell < row_end;
            if !continues_row {
                if is_full(&settings, self.points.len(), bytes) || bytes >= max_bytes {
                    return ControlFlow::Break(());
                }
                if keeps_rows {
                    row_end = (cell - cell % width).saturating_add(width);
                }
            }
            self.points.push_back(QueuedPoint { cell, len: len as u32, continues_row });
            bytes += len;
            next.cell = cell + 1;
            ControlFlow::Continue(())
        };
        let flow = self.encoder.encode(
            template,
            offer.batch,
            offer.columns,
            offer.from.cell,
            self.text.end(),
            take_point,
        );
        // Cut off the text of the point that found no room.
        self.text.truncate(bytes);
        flow.is_break().then_some(next)
    }

    /// Records the traced ones among the points from the place `first` on, which have just come from a batch.
    #[inline]
    pub fn trace_from(&mut self, first: usize, route: &Route, batch: &Batch<'_>, precision: Precision) {
        let cells = (first..).zip(self.points.range(first..).map(|point| point.cell));
        self.traced.add(route, (batch, precision), cells);
    }

    /// Records that the queue's last `points` points came from the offered batch.
    fn push_run(&mut self, offer: &Offer<'_>, points: usize) {
        let batch = Position { cell: 0, ..offer.from };
        self.has_leases |= offer.lease.is_some();
        self.runs.push_back(PointRun {
            lease: offer.lease.cloned(),
            batch,
            points,
            received: offer.received,
            queued: offer.now,
        });
        if self.encoder.keeps_series() {
            self.shapes.push_back(offer.batch.shape().into());
            self.shapes_len += offer.batch.shape().len();
        }
    }

    /// Returns whether to tell the dispatcher of room.
    /// That is so once, when a queue that was found full is half empty.
    pub fn take_room_signal(&mut self) -> bool {
        let doubled_points = (2 * self.len()).saturating_sub(1);
        let doubled_bytes = (2 * self.bytes()).saturating_sub(1);
        if is_full(&self.settings, doubled_points, doubled_bytes) {
            return false;
        }
        std::mem::take(&mut self.awaited)
    }

    pub fn oldest(&self) -> Option<Oldest> {
        let run = self.runs.front()?;
        let point = self.points.front()?;
        Some(Oldest {
            position: Position { cell: point.cell, ..run.batch },
            received: run.received,
            queued: run.queued,
            lease: run.lease.as_ref().map(|lease| lease.id),
        })
    }

    /// Returns the position from which the journal must keep this queue's points, or `None` if the queue is
    /// empty.
    pub fn needed_from(&self) -> Option<Position> {
        Some(self.oldest()?.position.max(Position::at_frame(self.floor)))
    }

    /// Makes a message of the first points: at least one, and then as many as the limits allow.
    /// Unless `may_cut_row`, a first row that is wider than `max_points` goes whole.
    pub fn begin_send(&mut self, max_points: usize, max_len: usize, may_cut_row: bool) -> Option<Message> {
        let max_points = self.before_revoked(max_points);
        let (lens, bytes) =
            self.measure_message(max_points, max_len.min(self.settings.batch_bytes), may_cut_row);
        if bytes == 0 {
            return None;
        }
        let array = self.text.lend(bytes)?;
        let series = self.series_of_first(lens.len());
        let mut message = Message::new(self.encoder, array, lens, series);
        let wait = &message.notes.get_mut().wait;
        wait.begin();
        self.sending = Some(wait.clone());
        message.max_len = self.settings.batch_bytes;
        if self.has_leases && self.encoder.json_format() == Some(Format::Alerts) {
            let leases = self.runs.iter().flat_map(|run| std::iter::repeat_n(run.lease.clone(), run.points));
            message.leases = leases.take(message.points()).collect();
        }
        Some(message)
    }

    /// Chooses the points of the next message. Returns the length of each, and their total length.
    fn measure_message(&self, max_points: usize, max_len: usize, may_cut_row: bool) -> (Vec<u32>, usize) {
        let mut lens = Vec::with_capacity(max_points.min(self.len()));
        let mut bytes = 0;
        // The size of the message without its last row.
        let mut points_before_row = 0;
        let mut bytes_before_row = 0;
        for point in &self.points {
            // Only the search for a refused point cuts a row that would fit by its bytes.
            let finishes_first_row = point.continues_row && points_before_row == 0 && !may_cut_row;
            let has_too_many = lens.len() >= max_points && !finishes_first_row;
            // The opening bracket is one byte more.
            let is_too_long = bytes + point.len as usize >= max_len;
            if bytes > 0 && (is_too_long || has_too_many) {
                // A row that would be cut is left for the next message, unless it is the first.
                if point.continues_row && points_before_row > 0 {
                    lens.truncate(points_before_row);
                    bytes = bytes_before_row;
                }
                break;
            }
            if !point.continues_row {
                points_before_row = lens.len();
                bytes_before_row = bytes;
            }
            lens.push(point.len);
            bytes += point.len as usize;
        }
        (lens, bytes)
    }

    /// Returns the series of the first `count` points. The list is empty unless the encoder keeps them.
    fn series_of_first(&self, count: usize) -> Vec<SeriesRun> {
        let mut cells = self.points.iter().take(count).map(|point| point.cell);
        let mut series = Vec::new();
        for (run, shape) in self.runs.iter().zip(&self.shapes) {
            if cells.len() == 0 {
                break;
            }
            series.push(SeriesRun { shape: shape.clone(), cells: cells.by_ref().take(run.points).collect() });
        }
        series
    }

    /// Ends a send, which settled this many points. Returns how many others were dropped meanwhile.
    pub fn end_send(&mut self, settled: usize) -> usize {
        self.sending = None;
        self.pop(settled);
        self.drop_before(self.floor)
    }

    /// Drops the points of earlier frames, and returns how many. During a send nothing is dropped
    /// until [`Self::end_send`].
    pub fn drop_before(&mut self, floor: u64) -> usize {
        if floor > self.floor {
            self.floor = floor;
            self.short_of_memory = None;
        }
        let count = if self.sending.is_some() {
            0
        } else {
            self.runs.iter().take_while(|run| run.batch.frame < self.floor).map(|run| run.points).sum()
        };
        self.pop(count);
        count
    }

    /// Removes the first `count` points, and frees memory where that is worth while.
    fn pop(&mut self, count: usize) {
        let mut left = count.min(self.len());
        self.traced.popped += left as u64;
        self.text.pop(self.points.drain(..left).map(|point| point.len as usize).sum());
        while let Some(run) = self.runs.pop_front_if(|run| run.points <= left) {
            left -= run.points;
            if let Some(shape) = self.shapes.pop_front() {
                self.shapes_len -= shape.len();
            }
        }
        if let Some(run) = self.runs.front_mut() {
            run.points -= left;
        }
        if self.short_of_memory.is_some() {
            self.give_back_spare_memory();
        } else if !self.has_costly_memory() {
            self.shrink_if_idle();
        }
    }

    /// Shrinks a queue that is less than half full. A fuller one would soon grow again, and a send holds on to the
    /// memory that it has.
    fn give_back_spare_memory(&mut self) {
        if self.text.capacity() > 2 * self.bytes() + KEPT_BYTES && self.sending.is_none() {
            self.reallocate();
        }
    }

    /// Moves the points to memory of their own size.
    fn reallocate(&mut self) {
        self.text.shrink();
        self.points = self.points.iter().copied().collect();
        self.runs = self.runs.drain(..).collect();
        self.shapes = self.shapes.drain(..).collect();
    }

    /// Whether the queue has so much memory that it keeps it when it empties, until [`Self::shrink_if_idle`].
    pub fn has_costly_memory(&self) -> bool {
        self.text.capacity() >= COSTLY_BYTES
    }

    /// Frees the memory of an empty queue, unless the dispatcher is waiting to fill it.
    pub fn shrink_if_idle(&mut self) {
        if self.points.is_empty() && !self.awaited && self.text.capacity() > KEPT_BYTES {
            self.reallocate();
        }
    }
}
