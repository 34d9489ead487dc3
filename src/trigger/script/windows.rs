//! A script's windows, whose points are given to a callback.
//!
//! One point can close thousands of overlapping windows, and a callback may add points itself. So the
//! state moves on at once, and a copy of the window from before is closed step by step for the callbacks.

use rquickjs::{Function, Object, Result};

use super::memory::Readings;
use super::point::PointMaker;
use crate::expression::Reading;
use crate::model::{Point, Value};
use crate::trigger::Arrival;
use crate::trigger::window::{OnClose, Window, Windowing};

/// A point on its way into a window.
pub struct Addition {
    pub windowing: Windowing,
    pub timestamp: i64,
    /// The timestamp in nanoseconds.
    pub nanos: i128,
    pub value: Value<'static>,
    /// Whether the series' time has jumped back, so that the window must be rewound first.
    pub has_jumped_back: bool,
}

impl Addition {
    /// Whether adding the point may close a window.
    pub fn may_close(&self, window: &Window<Readings>) -> bool {
        self.has_jumped_back || window.may_close(&self.windowing, self.nanos)
    }

    /// Adds the point, and passes each window that this closes to `closed`.
    pub fn apply(&self, window: &mut Window<Readings>, closed: &mut impl OnClose<Readings>) {
        if self.has_jumped_back {
            window.rewind(&self.windowing, &(), self.nanos, closed);
        }
        window.add(
            &self.windowing,
            &(),
            (self.timestamp, self.nanos),
            (self.timestamp, self.value.clone()),
            closed,
        );
    }
}

/// An addition that closes windows, with the window as it was before.
pub struct Closing {
    pub addition: Addition,
    pub before: Window<Readings>,
    /// Whether the window's points came in earlier calls. If so, the running call cannot have made endless
    /// work for itself, and its time may be renewed for each callback.
    pub is_from_earlier_calls: bool,
}

/// Returns a window's readings as points of the given series.
pub fn points<'a>(
    (device, measurement): (&'a str, &'a str),
    readings: &'a Readings,
) -> impl Iterator<Item = Point<'a>> {
    readings.all.iter().map(move |Reading { timestamp, value }| Point {
        device,
        measurement,
        timestamp: *timestamp,
        value: value.borrowed(),
    })
}

/// Makes a window's JavaScript points with the prelude's `pointClass`.
pub fn to_js<'js>(
    point_class: &Function<'js>,
    series: (&str, &str),
    readings: &Readings,
    arrival: Arrival,
) -> Result<Vec<Object<'js>>> {
    let mut maker = PointMaker::new(point_class.clone(), arrival.precision);
    points(series, readings).map(|point| maker.make(&point)).collect()
}
