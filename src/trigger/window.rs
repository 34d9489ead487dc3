//! The boundaries of one series' windows, which are IoTDB's.
//!
//! A point has a position: its number in a count window, or its time in nanoseconds. Window `k`
//! covers the positions from `origin + k × step`, for `length`. The points are kept in slices, each
//! within one step, so that the open windows share them.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::setting::{self, Count, Invalid, Period};

/// The most points in a window by count.
const MAX_SIZE: usize = 1_000_000_000;
/// The most windows that one point can be in.
const MAX_OVERLAP: i128 = 1_000_000;
/// The most slices that a window reserves room for at once.
const MAX_FIRST_ROOM: usize = 12;

/// A trigger's `window` table, as a user writes it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct WindowSettings {
    /// The window's length in points. Give this or `time`.
    #[schemars(extend("type" = ["string", "integer"]))]
    size: Option<String>,
    /// The window's length in the points' own time, such as "1m". Give this or `size`.
    time: Option<String>,
    /// The distance from one window's start to the next, in points with `size` or as a duration with `time`.
    /// The default is the window's length.
    #[schemars(extend("type" = ["string", "integer"]))]
    step: Option<String>,
    /// Whether windows by `time` start at multiples of `step` since the epoch. The default is false, which
    /// starts them at the series' first point.
    align: bool,
    /// Closes what is open once the series has been quiet for so long, such as "5m". By default only a point
    /// closes a window.
    idle: Option<String>,
    /// The time of the result: that of the window's `first` point, which is the default, or the window's
    /// `start` or `end`.
    #[serde(deserialize_with = "setting::any_case", skip_serializing_if = "Stamp::is_first")]
    pub(super) timestamp: Stamp,
    /// Keeps a window by `time` open for points that are out of order, until one comes that is this far past
    /// its end. The default is "0s".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) grace: Option<Period>,
    /// For this long after `grace`, in the points' own time, a late point has its window's result sent again
    /// with the same timestamp. The default is "0s".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) correct_for: Option<Period>,
    /// What a second point with the same series and time does in a window that keeps its points: it can
    /// `replace` the first, which is the default, and with `keep` both count.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("enum" = ["replace", "keep"]))]
    pub(super) duplicates: Option<String>,
    /// The zone whose midnight begins the windows, such as "Europe/Berlin". It needs `align`. The default is
    /// UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) timezone: Option<String>,
    /// Moves the windows' starts, as "6h" does for shifts from 6:00 with `time = "8h"`. It needs `align`. The
    /// default is "0s".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) offset: Option<Period>,
}

/// The time that a window's result gets.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Stamp {
    /// That of the window's first point.
    #[default]
    First,
    Start,
    End,
}

impl Stamp {
    fn is_first(&self) -> bool {
        *self == Self::First
    }
}

/// Validated window settings. `length` and `step` are in points if `by_count`, and otherwise in nanoseconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Windowing {
    pub(super) by_count: bool,
    pub(super) length: i128,
    pub(super) step: i128,
    /// Whether the windows' grid starts at the epoch, and not at the first point.
    pub(super) aligned: bool,
    /// How long a series may be without points before its open windows are closed.
    pub idle: Option<Duration>,
}

impl WindowSettings {
    /// Returns the first of the keys that is set for which a window must keep its points.
    pub(super) fn buffering_key(&self) -> Option<&'static str> {
        let keys = [
            ("grace", self.grace.is_some()),
            ("correct_for", self.correct_for.is_some()),
            ("duplicates", self.duplicates.is_some()),
            ("timezone", self.timezone.is_some()),
            ("offset", self.offset.is_some()),
            // The points after an idle timeout would otherwise give a result that overwrites the one before.
            ("timestamp", self.timestamp != Stamp::First && (self.idle.is_some() || self.size.is_some())),
        ];
        keys.into_iter().find(|(_, is_set)| *is_set).map(|(key, _)| key)
    }

    pub fn check(&self) -> Result<Windowing, Invalid> {
        let duration = |key, text: &String| {
            Period::try_from(text.clone()).map_err(|problem| Invalid::new(key, problem))?.positive(key)
        };
        let amount = |key, text: &String| match self.size {
            Some(_) => Count::<MAX_SIZE>::try_from(text.clone())
                .map(|count| count.0 as i128)
                .map_err(|problem| Invalid::new(key, problem)),
            None => duration(key, text).map(|duration| duration.as_nanos() as i128),
        };
        let length = match (&self.size, &self.time) {
            (Some(_), None) if self.align => return Err(Invalid::new("align", "is for windows by `time`")),
            (Some(size), None) => amount("size", size)?,
            (None, Some(time)) => amount("time", time)?,
            _ => return Err(Invalid::new("", "needs either `size`, in points, or `time`")),
        };
        let step = self.step.as_ref().map_or(Ok(length), |step| amount("step", step))?;
        if length > step * MAX_OVERLAP {
            return Err(Invalid::new("step", format!("a window has at most {MAX_OVERLAP} steps")));
        }
        let idle = self.idle.as_ref().map(|idle| duration("idle", idle)).transpose()?;
        Ok(Windowing { by_count: self.size.is_some(), length, step, aligned: self.align, idle })
    }
}

impl Windowing {
    /// Returns how many windows one point is in, and so how many results one point can close.
    pub fn overlap(&self) -> i128 {
        self.length / self.step
    }

    /// Widens a span to whole steps, and then to the end of the last window that begins within it.
    /// Returns `None` unless the windows go by time and are aligned to the clock.
    pub fn whole_windows(&self, nanos: &Range<i128>) -> Option<Range<i128>> {
        let start = nanos.start - nanos.start.rem_euclid(self.step);
        let end = nanos.end + (-nanos.end).rem_euclid(self.step);
        (self.aligned && !self.by_count).then_some(start..end + (self.length - self.step).max(0))
    }

    /// Returns the settings without `idle`, for comparison. Open windows fit any windowing with the same
    /// boundaries.
    pub fn boundaries(self) -> Self {
        Self { idle: None, ..self }
    }

    /// Returns how many slices to reserve at first. A capacity that doubles would waste much of a small
    /// state.
    fn first_room(&self) -> usize {
        (1..MAX_FIRST_ROOM).take_while(|slices| *slices as i128 * self.step < self.length).count() + 1
    }

    /// Returns the start of the first window that ends after `position`, on the grid through `start`.
    fn first_open(&self, start: i128, position: i128) -> i128 {
        start + ((position - self.length - start).div_euclid(self.step) + 1) * self.step
    }
}

/// The data that is kept for the points in the open windows.
pub trait Contents {
    /// The settings that the contents need, such as the list of aggregates.
    type Settings: ?Sized;
    type Point<'a>;

    /// Begins a slice. Called only where windows overlap. For the first slice, `room` is the number of slices
    /// to reserve.
    fn begin_slice(&mut self, settings: &Self::Settings, room: usize);
    /// Adds a point to the newest slice.
    fn add(&mut self, settings: &Self::Settings, point: Self::Point<'_>);
    /// Forgets the points of the oldest slice. Called only while another slice remains.
    fn drop_oldest_slice(&mut self, settings: &Self::Settings);
    fn clear(&mut self);
}

/// A run of points within one step, described by its first point.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[repr(Rust, packed(8))]
struct Slice {
    /// The position of the first point.
    position: i128,
    timestamp: i64,
}

/// The open windows of one series.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Window<C> {
    /// The start of the oldest open window. `None` before the first point.
    start: Option<i128>,
    /// The number of points so far, which is the next position in a window by count.
    points: u64,
    /// The position from which a point begins a new slice.
    slice_end: i128,
    /// The slices, oldest first. All lie within the oldest open window.
    slices: VecDeque<Slice>,
    /// Whether a point has come since a window last closed.
    has_news: bool,
    pub contents: C,
}

/// Where a window that has closed begins.
#[derive(Clone, Copy)]
pub struct Beginning {
    /// The window's first position.
    pub start: i128,
    /// The timestamp of its first point.
    pub first: i64,
}

/// A callback for each window that closes.
pub trait OnClose<C>: FnMut(&C, Beginning) {}
impl<C, F: FnMut(&C, Beginning)> OnClose<C> for F {}

impl<C: Default> Window<C> {
    /// Returns a series' windows before its first point. With `start`, none begins earlier than that.
    pub fn starting_at(start: Option<i128>) -> Self {
        Self { start, ..Self::default() }
    }
}

impl<C: Contents> Window<C> {
    /// Returns the bytes that the list of slices takes.
    pub fn slices_size(&self) -> usize {
        self.slices.len() * size_of::<Slice>()
    }

    /// Whether an idle timeout has anything to close.
    pub fn has_news(&self) -> bool {
        self.has_news
    }

    /// Whether a point at `nanos` could close a window.
    pub fn may_close(&self, windowing: &Windowing, nanos: i128) -> bool {
        let position = if windowing.by_count { i128::from(self.points) + 1 } else { nanos };
        self.start.map_or(windowing.by_count, |start| start + windowing.length <= position)
    }

    /// Prepares for a point whose time has jumped back. Windows that cannot take it are closed.
    pub fn rewind(
        &mut self,
        windowing: &Windowing,
        settings: &C::Settings,
        nanos: i128,
        closed: &mut impl OnClose<C>,
    ) {
        if windowing.by_count {
            return;
        }
        let Some(start) = self.start else { return };
        let newest = self.slices.back().map_or(start, |slice| slice.position);
        let newest_step = newest - (newest - start).rem_euclid(windowing.step);
        if nanos < newest_step {
            self.close_idle(windowing, settings, closed);
            self.start = Some(windowing.first_open(start, nanos));
        }
    }

    /// Adds a point, and calls `closed` for each window that this closes.
    ///
    /// `nanos` is the point's time. It must be later than that of any earlier point, unless [`Self::rewind`]
    /// was called.
    #[inline]
    pub fn add(
        &mut self,
        windowing: &Windowing,
        settings: &C::Settings,
        (timestamp, nanos): (i64, i128),
        point: C::Point<'_>,
        closed: &mut impl OnClose<C>,
    ) {
        let position = if windowing.by_count { self.points.into() } else { nanos };
        self.points += 1;
        if self.start.is_none() {
            self.start = Some(if windowing.aligned { windowing.first_open(0, position) } else { position });
        }
        let start = self.close_before(position, windowing, settings, closed);
        if position < start {
            return;
        }
        if self.slices.is_empty() || position >= self.slice_end {
            let room = if self.slices.is_empty() { windowing.first_room() } else { 1 };
            if self.slices.is_empty() {
                self.slices.reserve_exact(room);
            }
            self.slices.push_back(Slice { position, timestamp });
            self.slice_end = position + windowing.step - (position - start) % windowing.step;
            if windowing.step < windowing.length {
                self.contents.begin_slice(settings, room);
            }
        }
        self.contents.add(settings, point);
        self.has_news = true;
        if windowing.by_count {
            self.close_before(position + 1, windowing, settings, closed);
        }
    }

    /// Closes the windows that an idle series left open. Windows by time keep their grid, and those by count
    /// start anew.
    pub fn close_idle(
        &mut self,
        windowing: &Windowing,
        settings: &C::Settings,
        closed: &mut impl OnClose<C>,
    ) {
        let (Some(first), Some(last)) = (self.slices.front(), self.slices.back()) else { return };
        if windowing.by_count {
            closed(&self.contents, Beginning { start: first.position, first: first.timestamp });
            self.start = None;
            self.points = 0;
            self.clear();
        } else {
            let start = self.start;
            self.close_before(last.position + windowing.length, windowing, settings, closed);
            self.start = start;
        }
    }

    /// Closes the windows by time that end at or before `nanos`.
    pub fn close_until(
        &mut self,
        nanos: i128,
        windowing: &Windowing,
        settings: &C::Settings,
        closed: &mut impl OnClose<C>,
    ) {
        if !windowing.by_count {
            self.close_before(nanos, windowing, settings, closed);
        }
    }

    /// Closes the windows that end at or before `position`, and returns the start of the oldest open one.
    /// Empty windows are skipped in one step.
    #[inline]
    fn close_before(
        &mut self,
        position: i128,
        windowing: &Windowing,
        settings: &C::Settings,
        closed: &mut impl OnClose<C>,
    ) -> i128 {
        let mut start = self.start.unwrap_or(position);
        while start + windowing.length <= position {
            let Some(first) = self.slices.front() else {
                start = windowing.first_open(start, position);
                break;
            };
            closed(&self.contents, Beginning { start, first: first.timestamp });
            start += windowing.step;
            // The newest slice may be folded now, and can then take no more.
            self.slice_end = i128::MIN;
            self.has_news = false;
            if self.slices.back().is_some_and(|last| last.position < start) {
                self.clear();
            }
            while self.slices.pop_front_if(|slice| slice.position < start).is_some() {
                self.contents.drop_oldest_slice(settings);
            }
        }
        self.start = Some(start);
        start
    }

    fn clear(&mut self) {
        self.slices.clear();
        self.slices.shrink_to(1);
        self.contents.clear();
        self.has_news = false;
    }
}
