//! The points of one series, in the order of their times.
//!
//! They lie in chunks, so that a point out of order moves few others, a checkpoint rewrites only the chunks that have
//! changed, and a long window adds up its chunks' totals instead of its points.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Buffering, Duplicates};
use crate::model::{Micros, Value};
use crate::trigger::summary::{Accumulator, Arguments};

/// The number of points with which a chunk is full. Points out of order can fill a chunk further, and at
/// twice this number it is split.
const CHUNK_LEN: usize = 128;

/// Consecutive points of a series. It is never empty, and is stored as postcard.
#[derive(Default, Serialize, Deserialize)]
pub struct Chunk {
    /// The number that tells this chunk from the others of its series or group.
    pub serial: u64,
    /// When the chunk's last point arrived.
    arrived_at: Micros,
    /// The points' times in nanoseconds, ascending.
    times: Vec<i64>,
    /// For each point, [`Buffering::width`] values. `None` is NULL or NaN.
    values: Vec<Option<Value<'static>>>,
    /// Whether the chunk has changed since it was saved.
    #[serde(skip)]
    pub is_unsaved: bool,
    /// The total of each aggregate over all of its points.
    #[serde(skip)]
    totals: OnceCell<Vec<Accumulator>>,
}

/// Gives chunks their serial numbers, and follows what their owner must save and count.
#[derive(Default)]
pub struct ChunkTracker {
    pub next_serial: u64,
    /// The chunks that were removed since the last save.
    pub removed: Vec<u64>,
    /// The estimated bytes of all chunks.
    pub size: usize,
}

/// What a point has done to its series.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Insertion {
    Added,
    /// The point took the place of a point with the same time and another value.
    Replaced,
    /// The point repeats an earlier one, and changes nothing.
    Repeated,
}

fn size_of_values(values: &[Option<Value<'_>>]) -> usize {
    size_of_val(values) + values.iter().flatten().map(Value::heap_len).sum::<usize>()
}

impl Chunk {
    /// The bytes that are counted for a chunk besides its points. They include a few totals.
    const OVERHEAD: usize = size_of::<Self>() + 4 * size_of::<Accumulator>();

    fn new(tracker: &mut ChunkTracker) -> Self {
        tracker.next_serial += 1;
        tracker.size += Self::OVERHEAD;
        Self { serial: tracker.next_serial, ..Self::default() }
    }

    fn size(&self) -> usize {
        Self::OVERHEAD + size_of_val(self.times.as_slice()) + size_of_values(&self.values)
    }

    fn first(&self) -> i128 {
        self.times.first().copied().unwrap_or_default().into()
    }

    fn last(&self) -> i128 {
        self.times.last().copied().unwrap_or_default().into()
    }

    /// Returns the number of its points before a time.
    fn count_before(&self, nanos: i128) -> usize {
        self.times.partition_point(|time| i128::from(*time) < nanos)
    }

    #[inline]
    fn note_change(&mut self) {
        self.is_unsaved = true;
        self.totals.take();
    }

    /// Returns the time of each of some points, with its value for the aggregate at `place`.
    fn points(
        &self,
        rows: Range<usize>,
        place: usize,
        width: usize,
    ) -> impl DoubleEndedIterator<Item = (i128, Option<&Value<'static>>)> {
        let column = if width == 1 { 0 } else { place };
        rows.filter_map(move |row| {
            Some(((*self.times.get(row)?).into(), self.values.get(row * width + column)?.as_ref()))
        })
    }

    /// Adds up some of its points for each aggregate.
    fn add_up(&self, rows: &Range<usize>, settings: &Buffering) -> Vec<Accumulator> {
        Vec::from_iter(settings.statistics.iter().enumerate().map(|(place, statistic)| {
            let mut total = Accumulator::Empty;
            if super::totals::is_plain(*statistic) {
                for value in self.points(rows.clone(), place, settings.width).filter_map(|(_, value)| value) {
                    total.add(*statistic, value);
                }
            }
            total
        }))
    }

    fn remove(&mut self, rows: Range<usize>, width: usize, tracker: &mut ChunkTracker) {
        tracker.size -= self.size();
        self.values.drain(rows.start * width..rows.end * width);
        self.times.drain(rows);
        self.note_change();
        if self.times.is_empty() {
            tracker.removed.push(self.serial);
        } else {
            tracker.size += self.size();
        }
    }
}

/// The points of one series.
#[derive(Default)]
pub struct SeriesPoints {
    pub chunks: VecDeque<Chunk>,
}

impl SeriesPoints {
    /// Returns the time of the newest point, and when that arrived.
    pub fn newest(&self) -> Option<(i128, Micros)> {
        self.chunks.back().map(|chunk| (chunk.last(), chunk.arrived_at))
    }

    /// Returns the value that the newest point has for the aggregate at `place`.
    pub fn newest_value(&self, place: usize, width: usize) -> Option<&Value<'static>> {
        let chunk = self.chunks.back()?;
        chunk.points(0..chunk.times.len(), place, width).next_back()?.1
    }

    /// Returns the index of the last chunk that begins at or before a time, or else of the first.
    fn chunk_for(&self, nanos: i64) -> usize {
        self.chunks.partition_point(|chunk| chunk.first() <= nanos.into()).saturating_sub(1)
    }

    /// Adds a point in the order of its time. `clock` is when the point arrived.
    #[inline]
    pub fn insert(
        &mut self,
        (nanos, clock): (i64, Micros),
        arguments: Arguments<'_>,
        settings: &Buffering,
        tracker: &mut ChunkTracker,
    ) -> Insertion {
        let values = (0..settings.width).map(|place| arguments.get(place).map(Value::owned));
        if self.chunks.back().is_some_and(|chunk| chunk.last() >= nanos.into()) {
            return self.insert_out_of_order(nanos, values.collect(), settings, tracker);
        }
        if self.chunks.back().is_none_or(|chunk| chunk.times.len() >= CHUNK_LEN) {
            self.chunks.reserve_exact(usize::from(self.chunks.is_empty()));
            self.chunks.push_back(Chunk::new(tracker));
        }
        if let Some(chunk) = self.chunks.back_mut() {
            chunk.times.push(nanos);
            tracker.size += size_of::<i64>();
            for value in values {
                tracker.size += size_of_values(std::slice::from_ref(&value));
                chunk.values.push(value);
            }
            chunk.arrived_at = clock;
            chunk.note_change();
        }
        Insertion::Added
    }

    fn insert_out_of_order(
        &mut self,
        nanos: i64,
        values: Vec<Option<Value<'static>>>,
        settings: &Buffering,
        tracker: &mut ChunkTracker,
    ) -> Insertion {
        let width = settings.width;
        let index = self.chunk_for(nanos);
        let Some(chunk) = self.chunks.get_mut(index) else { return Insertion::Repeated };
        let row = chunk.times.partition_point(|time| *time <= nanos);
        let has_same_time = row.checked_sub(1).and_then(|before| chunk.times.get(before)) == Some(&nanos);
        if has_same_time
            && settings.duplicates != Duplicates::Keep
            && let Some(former) = chunk.values.get_mut((row - 1) * width..row * width)
        {
            if *former == values || (settings.keeps_readings && former.last() == values.last()) {
                return Insertion::Repeated;
            }
            tracker.size = tracker.size + size_of_values(&values) - size_of_values(former);
            former.clone_from_slice(&values);
            chunk.note_change();
            return Insertion::Replaced;
        }
        tracker.size += size_of::<i64>() + size_of_values(&values);
        chunk.times.insert(row, nanos);
        chunk.values.splice(row * width..row * width, values);
        chunk.note_change();
        if chunk.times.len() >= 2 * CHUNK_LEN {
            let later = Chunk {
                arrived_at: chunk.arrived_at,
                times: chunk.times.split_off(CHUNK_LEN),
                values: chunk.values.split_off(CHUNK_LEN * width),
                is_unsaved: true,
                ..Chunk::new(tracker)
            };
            self.chunks.insert(index + 1, later);
        }
        Insertion::Added
    }

    /// Removes the point at a time, and returns whether there was one.
    pub fn remove(&mut self, nanos: i64, width: usize, tracker: &mut ChunkTracker) -> bool {
        let index = self.chunk_for(nanos);
        let Some(chunk) = self.chunks.get_mut(index) else { return false };
        let Ok(row) = chunk.times.binary_search(&nanos) else { return false };
        chunk.remove(row..row + 1, width, tracker);
        if chunk.times.is_empty() {
            self.chunks.remove(index);
        }
        true
    }

    /// Forgets the points before a time, except for the last one that has no NULL and those after it. Those hold
    /// into the next window, and show how far the series has come.
    pub fn forget_before(&mut self, nanos: i128, width: usize, tracker: &mut ChunkTracker) {
        while self.chunks.get(1).is_some_and(|second| second.first() < nanos)
            && let Some(chunk) = self.chunks.pop_front()
        {
            tracker.size -= chunk.size();
            tracker.removed.push(chunk.serial);
        }
        let Some(chunk) = self.chunks.front_mut() else { return };
        let mut older = chunk.values.chunks(width).take(chunk.count_before(nanos));
        let kept_from = older.rposition(|values| values.iter().all(Option::is_some)).unwrap_or(0);
        if kept_from > 0 {
            chunk.remove(0..kept_from, width, tracker);
        }
    }

    pub fn forget_all(&mut self, tracker: &mut ChunkTracker) {
        for chunk in self.chunks.drain(..) {
            tracker.size -= chunk.size();
            tracker.removed.push(chunk.serial);
        }
    }

    /// Puts a saved chunk in its place. The chunks may come in any order.
    pub fn restore(&mut self, chunk: Chunk, tracker: &mut ChunkTracker) {
        tracker.size += chunk.size();
        tracker.next_serial = tracker.next_serial.max(chunk.serial);
        let order = |chunk: &Chunk| (chunk.first(), chunk.last(), chunk.serial);
        let index = self.chunks.partition_point(|known| order(known) < order(&chunk));
        self.chunks.insert(index, chunk);
    }

    /// Returns each chunk that has points in a span, with their rows.
    fn parts(&self, span: &Range<i128>) -> impl DoubleEndedIterator<Item = (&Chunk, Range<usize>)> + use<'_> {
        let Range { start, end } = *span;
        let first = self.chunks.partition_point(|chunk| chunk.last() < start);
        let beyond = self.chunks.partition_point(|chunk| chunk.first() < end).max(first);
        self.chunks
            .range(first..beyond)
            .map(move |chunk| (chunk, chunk.count_before(start)..chunk.count_before(end)))
    }

    /// Returns the time of each point in a span, with its value for the aggregate at `place`.
    pub fn points(
        &self,
        span: &Range<i128>,
        place: usize,
        width: usize,
    ) -> impl DoubleEndedIterator<Item = (i128, Option<&Value<'static>>)> + use<'_> {
        self.parts(span).flat_map(move |(chunk, rows)| chunk.points(rows, place, width))
    }

    /// Returns the time of the first point at or after `nanos`.
    pub fn first_from(&self, nanos: i128) -> Option<i128> {
        let chunk = self.chunks.get(self.chunks.partition_point(|chunk| chunk.last() < nanos))?;
        chunk.times.get(chunk.count_before(nanos)).map(|time| (*time).into())
    }

    /// Passes `take` the totals of the points in a span, chunk by chunk.
    pub fn each_total(&self, span: &Range<i128>, settings: &Buffering, mut take: impl FnMut(&[Accumulator])) {
        for (chunk, rows) in self.parts(span) {
            if rows.len() == chunk.times.len() {
                take(chunk.totals.get_or_init(|| chunk.add_up(&rows, settings)));
            } else {
                take(&chunk.add_up(&rows, settings));
            }
        }
    }
}
