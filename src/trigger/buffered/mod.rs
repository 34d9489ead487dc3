//! Windows by time that keep their points, so that those may come in any order, be written again, or belong to
//! several series.
//!
//! The windows that end at or before the watermark are closed. Their points are kept for `correct_for`, and a change
//! among those sends the result again. `grid` numbers the windows, `members` and `points` hold the points, and
//! `totals` works out a result.

mod grid;
mod members;
mod points;
mod settings;
mod totals;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use grid::Grid;
pub use points::Insertion;
pub use settings::{Buffering, Duplicates};
pub use totals::Totals;

use super::Changed;
use super::summary::{Arguments, is_number};
use super::window::Stamp;
use crate::expression::Statistic;
use crate::model::{Micros, Watermark, micros};
use grid::Windows;
use members::{Members, is_left_behind, waits_until};
use points::{Chunk, ChunkTracker, SeriesPoints};

/// The name of the stored [`Progress`], and the start of each chunk's. The number is the version of their format.
const PART: &str = "windows-1";
/// A watermark before every point.
const NEVER: i128 = 4 * i64::MIN as i128;
/// How long a new group waits for further members before its only one may close a window.
const TIME_TO_GATHER: Duration = Duration::from_secs(2);
/// The most windows without a point through which a value is held.
const MAX_EMPTY_WINDOWS: i128 = 10_000;
/// The corrections of a larger group, or of more bytes of points, wait for a tick, so that many late points cost one
/// result.
const MAX_PROMPT_MEMBERS: usize = 64;
const MAX_PROMPT_SIZE: usize = 256 << 10;

/// A window's result, on its way to the rules.
pub struct Closed {
    pub number: i128,
    /// The time that the result gets, in nanoseconds.
    pub nanos: i128,
    pub totals: Totals,
    /// Whether no later window has been sent, so that an alert should go by this one.
    pub is_newest: bool,
    /// Whether the following windows are left out, though a value holds through them.
    pub begins_long_gap: bool,
}

/// A callback for each result.
pub type OnResult<'a> = &'a mut dyn FnMut(Closed);

/// What has become of a point.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    Taken(Insertion),
    /// The point is kept, but came too late for some of its overlapping windows.
    PartlyLate,
    /// The point came too late for all of its windows, and is not kept.
    Late,
}

/// How far the windows have come. It is stored as postcard, and its times are in nanoseconds.
#[derive(Default, Serialize, Deserialize)]
struct Progress {
    /// The time of the first point, and when that arrived.
    first_point: i128,
    began_at: Micros,
    /// The time of the newest point.
    newest: i128,
    watermark: i128,
    /// The first window whose points are all still there, as of the last change of the settings.
    first_whole: Option<i128>,
    /// The first open window that may have a result.
    next: Option<NextWindow>,
    /// The earliest and the latest time among the points of open windows that no result has covered.
    unsent: Option<(i128, i128)>,
    /// The closed windows whose points have changed, and since when there are any.
    corrections: BTreeSet<i128>,
    corrections_since: Micros,
    /// The times that results were given, where those go by the first point and may be sent again.
    stamps: BTreeMap<i128, i128>,
    last_sent: Option<i128>,
    /// The member that a group last waited for, and when to look again.
    awaited: String,
    check_at: Option<Micros>,
}

/// A window's number, with the boundaries that each point is compared to.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct NextWindow {
    number: i128,
    end: i128,
    /// The end of the previous window.
    end_before: i128,
}

impl NextWindow {
    fn new(number: i128, windows: Windows<'_>) -> Self {
        Self { number, end: windows.end(number), end_before: windows.end(number - 1) }
    }
}

/// The windows of one series or one group.
#[derive(Default)]
pub struct BufferedWindows {
    progress: Progress,
    members: Members,
    tracker: ChunkTracker,
}

impl BufferedWindows {
    /// Makes the windows for a first point.
    pub fn new(nanos: i128, clock: Micros) -> Self {
        let progress = Progress {
            first_point: nanos,
            began_at: clock,
            newest: nanos,
            watermark: NEVER,
            ..Progress::default()
        };
        Self { progress, ..Self::default() }
    }

    fn windows<'a>(&self, settings: &'a Buffering) -> Windows<'a> {
        settings.grid.windows(self.progress.first_point)
    }

    /// Whether the point would bring a number and a word together in a `min` or a `max`.
    #[inline]
    pub fn would_mix_kinds(&mut self, member: &str, arguments: Arguments<'_>, settings: &Buffering) -> bool {
        let Some(points) = self.members.get(member) else { return false };
        settings.statistics.iter().enumerate().any(|(place, statistic)| {
            matches!(statistic, Statistic::Min | Statistic::Max)
                && arguments
                    .get(place)
                    .zip(points.newest_value(place, settings.width))
                    .is_some_and(|(value, last)| is_number(value) != is_number(last))
        })
    }

    /// Adds a point of a member, and sends the windows that this closes.
    #[inline]
    pub fn add(
        &mut self,
        member: &str,
        (nanos, clock): (i128, Micros),
        arguments: Arguments<'_>,
        settings: &Buffering,
        send: OnResult<'_>,
    ) -> Admission {
        let Ok(time) = i64::try_from(nanos) else { return Admission::Late };
        let mut is_partly_late = false;
        if nanos < self.progress.watermark {
            let windows = self.windows(settings);
            let first_kept = self.first_correctable(settings);
            if nanos < windows.start(first_kept) {
                return Admission::Late;
            }
            is_partly_late = windows.first_ending_after(nanos) < first_kept;
        }
        let Some(points) = self.members.join(member) else { return Admission::Late };
        let insertion = points.insert((time, clock), arguments, settings, &mut self.tracker);
        if insertion != Insertion::Repeated {
            self.note_change(member, nanos, clock, settings);
        }
        self.progress.newest = self.progress.newest.max(nanos);
        self.close_passed(Watermark { since: 0, until: clock }, false, settings, send);
        if is_partly_late && insertion != Insertion::Repeated {
            return Admission::PartlyLate;
        }
        Admission::Taken(insertion)
    }

    /// Removes a member's point at a time, because a point that `where` drops has replaced it.
    pub fn remove(&mut self, member: &str, (nanos, clock): (i128, Micros), settings: &Buffering) {
        let Some((points, time)) = self.members.get(member).zip(i64::try_from(nanos).ok()) else { return };
        if settings.duplicates == Duplicates::Keep
            || points.newest().is_none_or(|(newest, _)| newest < nanos)
            || !points.remove(time, settings.width, &mut self.tracker)
        {
            return;
        }
        if points.newest().is_none() {
            self.members.remove_empty();
        }
        self.note_change(member, nanos, clock, settings);
    }

    /// Returns the number of the first window that is open or can be corrected.
    fn first_correctable(&self, settings: &Buffering) -> i128 {
        let first = self.windows(settings).first_ending_after(self.progress.watermark - settings.correct_for);
        first.max(self.progress.first_whole.unwrap_or(first))
    }

    /// Records the first window that can still be corrected, ahead of a change of the settings. A longer
    /// `correct_for` must not correct windows whose points are gone.
    pub fn freeze_expired(&mut self, settings: &Buffering) {
        self.progress.first_whole = Some(self.first_correctable(settings));
    }

    /// Records which windows must be sent after a change of a member's points at a time.
    #[inline]
    fn note_change(&mut self, member: &str, nanos: i128, clock: Micros, settings: &Buffering) {
        let windows = self.windows(settings);
        let watermark = self.progress.watermark;
        // The last time that the change bears on.
        let mut reach = nanos;
        if nanos < watermark {
            if settings.looks_back {
                let next = self.members.get(member).and_then(|points| points.first_from(nanos + 1));
                reach = next.unwrap_or(watermark);
            }
            let first = windows.first_ending_after(nanos).max(self.first_correctable(settings));
            let first_open = windows.first_ending_after(watermark);
            if self.progress.corrections.is_empty() {
                self.progress.corrections_since = clock;
            }
            self.progress.corrections.extend(first..first_open.min(windows.last_begun(reach) + 1));
            if reach < windows.start(first_open) {
                return;
            }
        }
        let progress = &mut self.progress;
        let (earliest, latest) = progress.unsent.unwrap_or((nanos, reach));
        progress.unsent = Some((earliest.min(nanos), latest.max(reach)));
        if progress.next.is_none_or(|next| nanos < next.end_before && watermark < next.end_before) {
            progress.next = Some(NextWindow::new(windows.first_ending_after(nanos.max(watermark)), windows));
        }
    }

    /// Closes the windows that the points have passed by `grace`. A tick shows that all has been read which came
    /// by its time, and so ends a group's wait for a silent member.
    #[inline]
    fn close_passed(&mut self, clock: Watermark, is_tick: bool, settings: &Buffering, send: OnResult<'_>) {
        let passed = self.progress.newest - settings.grace;
        self.progress.check_at = None;
        while let Some(next) = self.progress.next.filter(|next| next.end <= passed) {
            if settings.is_group {
                self.progress.check_at =
                    self.waits_until(next.end + settings.grace, clock, is_tick, settings);
                if self.progress.check_at.is_some() {
                    return;
                }
            }
            self.close(next, clock.until, settings, send);
        }
        if !settings.is_group {
            self.progress.watermark = self.progress.watermark.max(passed);
        }
    }

    /// Returns until when a group waits for its members to reach a time, or `None` if it need not wait.
    ///
    /// One member's clock may be fast. So unless several have all reached the time, our own clock must have.
    fn waits_until(
        &mut self,
        nanos: i128,
        clock: Watermark,
        is_tick: bool,
        settings: &Buffering,
    ) -> Option<Micros> {
        let progress = &mut self.progress;
        let by_our_clock = Micros::try_from((nanos + 999) / 1000).unwrap_or(Micros::MAX);
        let earliest = by_our_clock.max(progress.began_at.saturating_add(micros(TIME_TO_GATHER)));
        let until = |member: &SeriesPoints| waits_until(member, nanos, clock.since);
        if is_tick {
            let waits =
                self.members.sorted().iter().filter_map(|(name, member)| Some((until(member)?, name)));
            let Some((longest, name)) = waits.max() else {
                return Some(earliest).filter(|earliest| *earliest > clock.until && self.members.len() < 2);
            };
            progress.awaited.clone_from(name);
            return Some(longest.max(earliest)).filter(|until| *until > clock.until);
        }
        let far_behind = progress.newest - settings.max_ahead;
        let is_awaited = |member: &SeriesPoints| {
            until(member).is_some()
                && (clock.until < earliest || !is_left_behind(member, far_behind, clock.until))
        };
        let Some(name) = self.members.find(&progress.awaited, is_awaited) else {
            return Some(earliest).filter(|earliest| *earliest > clock.until && self.members.len() < 2);
        };
        if progress.awaited != name {
            progress.awaited = name.into();
        }
        let member = self.members.get(&progress.awaited)?;
        Some(until(member)?.max(earliest))
    }

    /// Closes a window, and forgets the points that no window needs any more.
    fn close(&mut self, window: NextWindow, clock: Micros, settings: &Buffering, send: OnResult<'_>) {
        self.send_corrections(settings, send);
        let windows = self.windows(settings);
        let (next, begins_long_gap) = self.after(window.number, settings);
        if settings.looks_back || self.has_unsent(window.number, settings) {
            self.send(window.number, window.end, settings, &mut |closed| {
                send(Closed { begins_long_gap, ..closed });
            });
        }
        let progress = &mut self.progress;
        progress.watermark = progress.watermark.max(window.end);
        progress.next = next.map(|number| NextWindow::new(number, windows));
        progress.unsent = progress.unsent.filter(|(_, latest)| *latest >= windows.start(window.number + 1));

        let first_kept = self.first_correctable(settings);
        self.progress.stamps = self.progress.stamps.split_off(&first_kept);
        let horizon = windows.start(first_kept);
        let expired_before = clock.saturating_sub(micros(settings.expire_after));
        for (_, points) in self.members.sorted() {
            if points
                .newest()
                .is_some_and(|(newest, arrived_at)| newest < horizon && arrived_at < expired_before)
            {
                points.forget_all(&mut self.tracker);
            }
            points.forget_before(horizon, settings.width, &mut self.tracker);
        }
        self.members.remove_empty();
    }

    /// Returns the next window after this one that may have a result, and whether a held value is cut short
    /// before it.
    fn after(&mut self, number: i128, settings: &Buffering) -> (Option<i128>, bool) {
        let windows = self.windows(settings);
        let start = windows.start(number + 1);
        let next_point =
            self.members.sorted().iter().filter_map(|(_, points)| points.first_from(start)).min();
        let with_points = next_point.map(|nanos| windows.first_ending_after(nanos).max(number + 1));
        match with_points {
            Some(next) if settings.looks_back && next - number <= MAX_EMPTY_WINDOWS => {
                (Some(number + 1), false)
            }
            _ => (with_points, settings.looks_back && with_points.is_some()),
        }
    }

    /// Whether a window may have a point that no result has covered.
    fn has_unsent(&self, number: i128, settings: &Buffering) -> bool {
        let windows = self.windows(settings);
        self.progress.unsent.is_some_and(|(earliest, latest)| {
            earliest < windows.end(number) && latest >= windows.start(number)
        })
    }

    /// Sends a window's result, if it has or has had one. A value holds at most until `held_until`.
    fn send(&mut self, number: i128, held_until: i128, settings: &Buffering, send: OnResult<'_>) {
        let windows = self.windows(settings);
        let span = windows.start(number)..windows.end(number);
        let of_series = |points: &SeriesPoints| Totals::of(points, &span, held_until, settings);
        let mut totals = of_series(&SeriesPoints::default());
        for (_, points) in self.members.sorted() {
            totals.merge(of_series(points), settings);
        }
        let progress = &mut self.progress;
        // A window that a rewrite has emptied is sent too, so that its count becomes zero.
        let was_passed = progress.last_sent.is_some_and(|last| number <= last);
        if (totals.first.is_none() && !settings.looks_back && !was_passed)
            || settings.windows_from.is_some_and(|from| span.start < from)
        {
            return;
        }
        let first = totals.first.unwrap_or(span.start);
        let nanos = match settings.stamp {
            Stamp::Start => span.start,
            Stamp::End => span.end,
            Stamp::First if settings.sends_again => *progress.stamps.entry(number).or_insert(first),
            Stamp::First => first,
        };
        progress.last_sent = progress.last_sent.max(Some(number));
        let is_newest = progress.last_sent == Some(number);
        send(Closed { number, nanos, totals, is_newest, begins_long_gap: false });
    }

    fn send_corrections(&mut self, settings: &Buffering, send: OnResult<'_>) {
        for number in std::mem::take(&mut self.progress.corrections) {
            self.send(number, i128::MAX, settings, send);
        }
    }

    /// Sends the corrections that a batch has caused, unless they are worth gathering.
    pub fn end_batch(&mut self, settings: &Buffering, send: OnResult<'_>) {
        if self.members.len() <= MAX_PROMPT_MEMBERS && self.tracker.size <= MAX_PROMPT_SIZE {
            self.send_corrections(settings, send);
        }
    }

    /// Sends the corrections, and closes the windows whose wait for a member is over.
    pub fn tick(&mut self, watermark: Watermark, settings: &Buffering, send: OnResult<'_>) {
        self.send_corrections(settings, send);
        self.close_passed(watermark, true, settings, send);
    }

    /// Sends what the open windows have so far. They stay open, and a later point sends them again.
    pub fn send_open(&mut self, clock: Micros, settings: &Buffering, send: OnResult<'_>) {
        let held_until = self.progress.newest.max(i128::from(clock) * 1000);
        let mut next = self.progress.next.map(|next| next.number);
        while let Some(number) = next {
            // A change also bears on the later windows through which its value holds.
            if settings.looks_back || self.has_unsent(number, settings) {
                self.send(number, held_until, settings, send);
            }
            next = self.after(number, settings).0;
        }
        self.progress.unsent = None;
    }

    /// Closes the windows that end at or before `nanos`, as no further point will come. With `holds_on`, the last
    /// value is held through the windows that follow it.
    pub fn close_until(&mut self, nanos: i128, holds_on: bool, settings: &Buffering, send: OnResult<'_>) {
        self.send_corrections(settings, send);
        while let Some(next) = self.progress.next.filter(|next| next.end <= nanos) {
            self.close(next, 0, settings, send);
        }
        if holds_on && settings.looks_back && self.progress.next.is_none() {
            let windows = self.windows(settings);
            let first = windows.first_ending_after(self.progress.watermark);
            for number in first..windows.first_ending_after(nanos).min(first + MAX_EMPTY_WINDOWS) {
                self.send(number, i128::MAX, settings, send);
            }
        }
    }

    /// Whether the watermark lies beyond a time.
    #[inline]
    pub fn has_passed(&self, nanos: i128) -> bool {
        nanos < self.progress.watermark
    }

    /// Whether a time lies in a window that began before the first point came, and so may lack earlier points.
    pub fn is_in_a_partial_window(&self, nanos: i128, settings: &Buffering) -> bool {
        let windows = self.windows(settings);
        windows.start(windows.first_ending_after(nanos)) < self.progress.first_point
    }

    /// Whether some point has not been covered by a result.
    pub fn has_news(&self) -> bool {
        self.progress.unsent.is_some()
    }

    /// Returns when [`Self::tick`] next has work.
    pub fn due(&self) -> Option<Micros> {
        let Progress { corrections, corrections_since, check_at, .. } = &self.progress;
        let corrections_due = if corrections.is_empty() { None } else { Some(*corrections_since) };
        corrections_due.into_iter().chain(*check_at).min()
    }

    /// Estimates the bytes of the windows and their points.
    pub fn size(&self) -> usize {
        let Progress { corrections, stamps, .. } = &self.progress;
        size_of::<Self>() + self.tracker.size + self.members.size + 48 * (corrections.len() + stamps.len())
    }

    /// Passes `changed` the progress, and the chunks that have changed or, with `all`, every one.
    pub fn take_changes(&mut self, all: bool, changed: Changed<'_>) {
        let stored = postcard::to_stdvec(&(&self.progress, self.tracker.next_serial));
        changed(PART, stored.ok().as_deref());
        for serial in std::mem::take(&mut self.tracker.removed) {
            changed(&format!("{PART}/{serial}"), None);
        }
        for (name, points) in self.members.sorted() {
            for chunk in points.chunks.iter_mut().filter(|chunk| all || chunk.is_unsaved) {
                chunk.is_unsaved = false;
                let stored = postcard::to_stdvec(&(&*name, &*chunk));
                changed(&format!("{PART}/{}", chunk.serial), stored.ok().as_deref());
            }
        }
    }

    /// Returns the names of all parts that may be stored.
    pub fn part_names(&mut self) -> Vec<String> {
        let chunks = self.members.sorted().iter().flat_map(|(_, points)| &points.chunks);
        let serials = chunks.map(|chunk| chunk.serial).chain(self.tracker.removed.iter().copied());
        serials.map(|serial| format!("{PART}/{serial}")).chain([PART.into()]).collect()
    }

    /// Whether a stored part is one of those of [`Self::take_changes`].
    pub fn has_part(name: &str) -> bool {
        name.split('/').next() == Some(PART)
    }

    /// Loads a part that [`Self::take_changes`] has passed on: the progress, or a chunk.
    pub fn restore(&mut self, name: &str, bytes: &[u8]) -> postcard::Result<()> {
        if name == PART {
            (self.progress, self.tracker.next_serial) = postcard::from_bytes(bytes)?;
            return Ok(());
        }
        let (member, chunk): (&str, Chunk) = postcard::from_bytes(bytes)?;
        if let Some(points) = self.members.join(member) {
            points.restore(chunk, &mut self.tracker);
        }
        Ok(())
    }
}
