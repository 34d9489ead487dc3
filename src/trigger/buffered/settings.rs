//! Checks the settings of windows that keep their points.

use std::time::Duration;

use super::Grid;
use crate::codec::stream::parse_zone;
use crate::expression::{Needs, Statistic};
use crate::setting::{Invalid, Period};
use crate::trigger::Definition;
use crate::trigger::window::{Stamp, WindowSettings, Windowing};

/// The most windows of one series that can be open or correctable at once. One late point can change them all.
const MAX_KEPT_WINDOWS: i128 = 100_000;

/// What becomes of a point with the series and the time of an earlier one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Duplicates {
    /// The point replaces the earlier one. With `is_reported`, a replacement by another value gives a
    /// warning.
    Replace {
        is_reported: bool,
    },
    Keep,
}

/// The checked settings of a trigger's buffered windows. Times are in nanoseconds.
#[derive(Debug, Clone, PartialEq)]
pub struct Buffering {
    pub grid: Grid,
    pub grace: i128,
    pub correct_for: i128,
    pub duplicates: Duplicates,
    pub stamp: Stamp,
    /// Whether a window can be sent more than once.
    pub sends_again: bool,
    pub statistics: Vec<Statistic>,
    /// The values that are kept of each point: one for all aggregates, or one for each.
    pub width: usize,
    /// Whether one more value follows those, which is the reading itself. It shows that a point is a repeat, though
    /// `latest` or `previous` now gives the aggregates other values.
    pub keeps_readings: bool,
    /// Whether some aggregate depends on the last point before a window.
    pub looks_back: bool,
    /// Whether several series share the windows.
    pub is_group: bool,
    /// How far the clock of a group's member can be ahead.
    pub max_ahead: i128,
    /// How long a silent series stays a member of its group.
    pub expire_after: Duration,
    /// See [`Definition::windows_from`].
    pub windows_from: Option<i128>,
}

fn nanos(period: Option<Period>) -> i128 {
    period.map_or(0, |period| period.0.as_nanos() as i128)
}

impl Buffering {
    /// Checks the settings of a window. Returns `None` if the windows need only their running totals.
    pub fn check(
        settings: &WindowSettings,
        windowing: &Windowing,
        needs: &Needs,
        definition: &Definition,
    ) -> Result<Option<Self>, Invalid> {
        let statistics = Vec::from_iter(needs.aggregates.iter().map(|aggregate| aggregate.statistic));
        let looks_back = statistics.iter().any(|statistic| statistic.looks_back());
        let is_group = !definition.group_by.is_empty();
        if settings.buffering_key().is_none() && !looks_back && !is_group {
            return Ok(None);
        }
        if windowing.by_count {
            return Err(match settings.buffering_key() {
                Some(key) => Invalid::new(key, "is for windows by `time`"),
                None => {
                    Invalid::new("size", "group_by, time_avg, increase and duration need a window by `time`")
                }
            });
        }
        let Windowing { length, step, aligned, .. } = *windowing;
        let zone = settings.timezone.as_deref().map(parse_zone).transpose();
        let zone = zone.map_err(|problem| Invalid::new("timezone", problem))?;
        if !aligned && (zone.is_some() || settings.offset.is_some() || is_group) {
            return Err(Invalid::new("align", "must be true with `timezone`, `offset` or `group_by`"));
        }
        if nanos(settings.offset) >= step {
            return Err(Invalid::new("offset", "must be shorter than the time from one window to the next"));
        }
        let grace = nanos(settings.grace);
        let correct_for = nanos(settings.correct_for);
        if length + grace + correct_for > step * MAX_KEPT_WINDOWS {
            let problem = format!(
                "its `time`, `grace` and `correct_for` span more than {MAX_KEPT_WINDOWS} steps; shorten them, or lengthen `step`"
            );
            return Err(Invalid::new("", problem));
        }
        let expire_after = definition.state.expire_after;
        if grace + correct_for >= nanos(Some(expire_after)) {
            let problem = format!(
                "together with `grace` it must be shorter than state.expire_after, {}; shorten them, or raise that",
                String::from(expire_after)
            );
            return Err(Invalid::new("correct_for", problem));
        }
        let duplicates = match settings.duplicates.as_deref().map(str::to_lowercase).as_deref() {
            None => Duplicates::Replace { is_reported: true },
            Some("replace") => Duplicates::Replace { is_reported: false },
            Some("keep") => Duplicates::Keep,
            Some(_) => return Err(Invalid::new("duplicates", "expected one of: replace, keep")),
        };
        let grid = if aligned {
            Grid::aligned(length, step, nanos(settings.offset), zone)
        } else {
            Grid::from_first_point(length, step)
        };
        let keeps_readings = needs.computed_arguments && (needs.earlier_points || !needs.followed.is_empty());
        Ok(Some(Self {
            keeps_readings,
            grid,
            grace,
            correct_for,
            duplicates,
            stamp: settings.timestamp,
            sends_again: correct_for > 0 || windowing.idle.is_some(),
            width: if needs.computed_arguments { statistics.len() + usize::from(keeps_readings) } else { 1 },
            statistics,
            looks_back,
            // History comes one series after another, and their windows are added up afterwards.
            is_group: is_group && !definition.mutes_alerts,
            max_ahead: definition.max_ahead.as_nanos() as i128,
            expire_after: expire_after.0,
            windows_from: definition.windows_from,
        }))
    }
}
