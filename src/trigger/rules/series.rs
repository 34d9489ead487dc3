//! What the rules remember of one series, or of a device that must keep reporting.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::Precision;
use crate::trigger::alert::Firing;
use crate::trigger::expression::Reading;
use crate::trigger::summary::Summary;
use crate::trigger::table::Entry;
use crate::trigger::window::Window;

#[derive(Default, Serialize, Deserialize)]
pub struct Series {
    pub precision: Precision,
    /// The time of the last point that was in order, in nanoseconds.
    pub latest: Option<i128>,
    pub earlier: Option<Box<Earlier>>,
    pub window: Option<Box<Window<Summary>>>,
    pub idle: Option<Duration>,
    pub alert: Option<Box<AlertState>>,
    /// Listed in `expected`.
    pub is_expected: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Earlier {
    pub previous: Option<Reading>,
    pub kept: Option<Reading>,
}

#[derive(Serialize, Deserialize)]
pub enum AlertState {
    /// It fires once no point has come for `wait`. A condition has held since the time in nanoseconds.
    Pending {
        since: Option<i128>,
        wait: Duration,
        last: Option<Reading>,
    },
    Firing(Box<Firing>),
}

impl Series {
    pub fn is_firing(&self) -> bool {
        matches!(self.alert.as_deref(), Some(AlertState::Firing(_)))
    }

    pub fn take_firing(&mut self) -> Option<Firing> {
        match *self.alert.take()? {
            AlertState::Firing(firing) => Some(*firing),
            AlertState::Pending { .. } => None,
        }
    }

    pub fn window_wait(&self) -> Option<Duration> {
        self.idle.filter(|_| self.window.as_ref().is_some_and(|window| window.has_news()))
    }

    pub fn alert_wait(&self) -> Option<Duration> {
        if let Some(AlertState::Pending { wait, .. }) = self.alert.as_deref() { Some(*wait) } else { None }
    }
}

impl Entry for Series {
    fn size(&self) -> usize {
        let text = |reading: &Option<Reading>| reading.as_ref().map_or(0, |reading| reading.value.heap_len());
        let earlier = self
            .earlier
            .as_ref()
            .map(|earlier| size_of::<Earlier>() + text(&earlier.previous) + text(&earlier.kept));
        let window = self
            .window
            .as_ref()
            .map(|window| size_of::<Window<Summary>>() + window.slices_size() + window.contents.size());
        let alert = self.alert.as_deref().map(|alert| match alert {
            AlertState::Pending { last, .. } => size_of::<AlertState>() + text(last),
            AlertState::Firing(firing) => firing.size(),
        });
        [earlier, window, alert].into_iter().flatten().sum()
    }

    fn wait(&self) -> Option<Duration> {
        self.window_wait().into_iter().chain(self.alert_wait()).min()
    }

    fn is_pinned(&self) -> bool {
        self.is_expected
    }
}
