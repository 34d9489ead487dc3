//! The state that the rules keep for one series or group, or for a device that must keep reporting.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::expression::Reading;
use crate::model::{Micros, Precision, Value};
use crate::trigger::Changed;
use crate::trigger::alert::Firing;
use crate::trigger::buffered::BufferedWindows;
use crate::trigger::summary::Summary;
use crate::trigger::table::{StateEntry, due_after};
use crate::trigger::window::Window;

/// The name of the stored [`Notes`]. The number is the version of their format.
const NOTES_PART: &str = "notes-1";

/// One row of the rules' state table.
#[derive(Default, Serialize, Deserialize)]
pub struct SeriesState {
    pub precision: Precision,
    /// The time of the last point that was in order, in nanoseconds.
    pub latest: Option<i128>,
    pub earlier: Option<Box<EarlierPoints>>,
    pub window: Option<Box<Window<Summary>>>,
    /// The window's idle timeout.
    pub idle: Option<Duration>,
    /// When a point last joined the window or, without windows and alerts, was last in order.
    pub added_at: Micros,
    pub alert: Option<Box<AlertState>>,
    /// Whether the device or series is listed in `expected`.
    pub is_expected: bool,
    // The remaining fields are stored as parts.
    #[serde(skip)]
    pub buffered: Option<Box<BufferedWindows>>,
    #[serde(skip)]
    pub notes: Option<Box<Notes>>,
}

/// What groups and `latest` need beside a row's windows and its alert.
#[derive(Default, Serialize, Deserialize)]
pub struct Notes {
    /// For a group, the series whose names fill in the placeholders.
    pub member: String,
    /// For a group's alert on points, the series for which its condition holds.
    pub holding: BTreeSet<String>,
    /// What the alert was last judged by, so that a change in `latest` can have it judged anew.
    pub judged: Option<Judged>,
}

/// A point, or a window's aggregates.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Judged {
    pub timestamp: i64,
    pub value: Option<Value<'static>>,
    pub earlier: EarlierPoints,
    pub aggregates: Vec<Option<Value<'static>>>,
}

impl Notes {
    fn size(&self) -> usize {
        let values = self.judged.iter().flat_map(|judged| judged.aggregates.iter().chain([&judged.value]));
        let judged = values.map(|value| size_of_val(value) + value.as_ref().map_or(0, Value::heap_len));
        // The series of a group have paths of about the same length.
        size_of::<Self>() + (self.holding.len() + 1) * (self.member.len() + 48) + judged.sum::<usize>()
    }
}

/// The points that `previous` and `kept` stand for in expressions.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct EarlierPoints {
    pub previous: Option<Reading>,
    pub kept: Option<Reading>,
}

/// The progress of a series' alert. `last` is the reading that fills in the alert's texts.
#[derive(Serialize, Deserialize)]
pub enum AlertState {
    /// The alert will fire `wait` after `judged_at`. For a condition, `since` is the point time in
    /// nanoseconds since which it has held.
    Pending {
        since: Option<i128>,
        judged_at: Micros,
        wait: Duration,
        last: Option<Reading>,
    },
    Firing {
        firing: Box<Firing>,
        last: Option<Reading>,
    },
}

impl AlertState {
    /// Returns a pending alert that needs nothing but time to fire.
    pub fn waiting(judged_at: Micros, wait: Duration, last: Option<Reading>) -> Option<Box<Self>> {
        Some(Self::Pending { since: None, judged_at, wait, last }.into())
    }

    pub fn last(&self) -> Option<&Reading> {
        let (Self::Pending { last, .. } | Self::Firing { last, .. }) = self;
        last.as_ref()
    }
}

impl SeriesState {
    /// Returns the key of the series or device that this row is about. For a group, that is one of its series.
    pub fn subject(&self, key: &str) -> String {
        self.notes
            .as_ref()
            .map(|notes| notes.member.as_str())
            .filter(|member| !member.is_empty())
            .unwrap_or(key)
            .into()
    }

    pub fn firing(&self) -> Option<&Firing> {
        if let Some(AlertState::Firing { firing, .. }) = self.alert.as_deref() { Some(firing) } else { None }
    }

    /// Clears the alert, whether pending or firing, and returns it if it was firing.
    pub fn take_firing(&mut self) -> Option<Firing> {
        match *self.alert.take()? {
            AlertState::Firing { firing, .. } => Some(*firing),
            AlertState::Pending { .. } => None,
        }
    }

    /// Returns when the idle timeout closes the open windows.
    pub fn window_due(&self, up_since: Micros) -> Option<Micros> {
        let idle = self.idle?;
        self.has_open_window().then(|| due_after(self.added_at, idle, up_since))
    }

    /// Returns when the pending alert fires. Each point that joins a window postpones that, since the
    /// window's result will decide the alert.
    pub fn alert_due(&self, up_since: Micros) -> Option<Micros> {
        let AlertState::Pending { judged_at, wait, .. } = self.alert.as_deref()? else { return None };
        Some(due_after(self.added_at.max(*judged_at), *wait, up_since))
    }
}

impl StateEntry for SeriesState {
    fn size(&self) -> usize {
        let text = |reading: &Option<Reading>| reading.as_ref().map_or(0, |reading| reading.value.heap_len());
        let earlier = self
            .earlier
            .as_ref()
            .map(|earlier| size_of::<EarlierPoints>() + text(&earlier.previous) + text(&earlier.kept));
        let window = self
            .window
            .as_ref()
            .map(|window| size_of::<Window<Summary>>() + window.slices_size() + window.contents.size());
        let alert = self.alert.as_deref().map(|alert| match alert {
            AlertState::Pending { last, .. } => size_of::<AlertState>() + text(last),
            AlertState::Firing { firing, last } => firing.size() + text(last),
        });
        let buffered = self.buffered.as_deref().map(BufferedWindows::size);
        [earlier, window, alert, buffered, self.notes.as_deref().map(Notes::size)].into_iter().flatten().sum()
    }

    fn due(&self, up_since: Micros) -> Option<Micros> {
        let buffered = self.buffered.as_ref().and_then(|windows| windows.due());
        self.window_due(up_since).into_iter().chain(self.alert_due(up_since)).chain(buffered).min()
    }

    fn is_firing(&self) -> bool {
        self.firing().is_some()
    }

    fn has_open_window(&self) -> bool {
        self.window.as_ref().is_some_and(|window| window.has_news())
            || self.buffered.as_ref().is_some_and(|windows| windows.has_news())
    }

    fn is_pinned(&self) -> bool {
        self.is_expected
    }

    fn take_changed_parts(&mut self, all: bool, changed: Changed<'_>) {
        if let Some(notes) = &self.notes {
            changed(NOTES_PART, postcard::to_stdvec(notes).ok().as_deref());
        }
        if let Some(windows) = &mut self.buffered {
            windows.take_changes(all, changed);
        }
    }

    fn part_names(&mut self) -> Vec<String> {
        let mut names = self.buffered.as_mut().map(|windows| windows.part_names()).unwrap_or_default();
        names.extend(self.notes.as_ref().map(|_| NOTES_PART.into()));
        names
    }

    fn restore_part(&mut self, name: &str, bytes: &[u8]) -> Result<(), String> {
        let restored = if name == NOTES_PART {
            postcard::from_bytes(bytes).map(|notes| self.notes = Some(notes))
        } else if BufferedWindows::has_part(name) {
            self.buffered.get_or_insert_default().restore(name, bytes)
        } else {
            return Err(format!("this release does not know its part {name}; run the release that saved it"));
        };
        restored.map_err(|cause| cause.to_string())
    }
}
