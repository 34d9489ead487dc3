//! Works out the aggregates of one window from the points of one series or several.

use std::ops::Range;

use super::Buffering;
use super::points::SeriesPoints;
use crate::expression::{Number, Statistic};
use crate::model::Value;
use crate::sql::Arithmetic;
use crate::trigger::summary::{Accumulator, percentile};

/// The total of one aggregate.
#[derive(Clone)]
enum Total {
    Plain(Accumulator),
    /// The first or the last value, with its time.
    Edge(Option<(i128, Value<'static>)>),
    Samples(Vec<f64>),
    /// The sum of each value times the nanoseconds for which it held, and the sum of those. True counts as 1.
    Held {
        area: f64,
        nanos: i128,
    },
    Rise(Option<Number>),
}

/// Whether an aggregate follows from an [`Accumulator`], whatever the order and the times of its points.
pub fn is_plain(statistic: Statistic) -> bool {
    use Statistic::{Count, Deviation, Max, Mean, Min, Sum};
    matches!(statistic, Count | Sum | Mean | Min | Max | Deviation)
}

fn real(value: &Value<'_>) -> f64 {
    match value {
        Value::Boolean(truth) => f64::from(u8::from(*truth)),
        number => Number::of(number).map_or(f64::NAN, Number::real),
    }
}

fn plus(sum: Option<Number>, more: Option<Number>) -> Option<Number> {
    match (sum, more) {
        (Some(sum), Some(more)) => sum.apply(Arithmetic::Add, more),
        (sum, more) => sum.or(more),
    }
}

impl Total {
    /// Works out the aggregate at `place` for a series, unless it is plain. A value holds at most until `held_until`.
    fn of(
        series: &SeriesPoints,
        span: &Range<i128>,
        held_until: i128,
        place: usize,
        settings: &Buffering,
    ) -> Self {
        let points = || series.points(span, place, settings.width);
        let values = || points().filter_map(|(time, value)| Some((time, value?)));
        let earlier = || series.points(&(i128::MIN..span.start), place, settings.width).rev();
        let owned = |(time, value): (i128, &Value<'static>)| (time, value.clone());
        match settings.statistics.get(place) {
            Some(Statistic::First) => Self::Edge(values().next().map(owned)),
            Some(Statistic::Last) => Self::Edge(values().next_back().map(owned)),
            Some(Statistic::Percentile(_)) => Self::Samples(values().map(|(_, value)| real(value)).collect()),
            Some(Statistic::TimeMean | Statistic::Duration) => {
                let mut area = 0.0;
                let mut nanos = 0;
                let mut last = (span.start, earlier().next().and_then(|(_, value)| value));
                for (time, next_value) in points().chain([(held_until.min(span.end), None)]) {
                    if let (since, Some(value)) = last
                        && time > since
                    {
                        area += real(value) * (time - since) as f64;
                        nanos += time - since;
                    }
                    last = (time, next_value);
                }
                Self::Held { area, nanos }
            }
            Some(Statistic::Increase) => {
                let mut last = earlier().find_map(|(_, value)| Number::of(value?).ok());
                let mut rise = last.map(|_| Number::Whole(0));
                for number in values().filter_map(|(_, value)| Number::of(value).ok()) {
                    let step = number.apply(Arithmetic::Subtract, last.unwrap_or(number));
                    // A counter that falls has been reset, and has counted up from zero since.
                    rise = plus(rise, step.filter(|step| step.real() >= 0.0).or(Some(number)));
                    last = Some(number);
                }
                Self::Rise(rise)
            }
            _ => Self::Plain(Accumulator::Empty),
        }
    }

    /// Adds the total of another series.
    fn merge(&mut self, statistic: Statistic, other: Self) {
        match (self, other) {
            (Self::Plain(total), Self::Plain(other)) => total.merge(statistic, &other),
            (Self::Edge(edge), Self::Edge(Some(other))) => {
                let wants_first = statistic == Statistic::First;
                if edge.as_ref().is_none_or(|(time, _)| (other.0 < *time) == wants_first) {
                    *edge = Some(other);
                }
            }
            (Self::Samples(samples), Self::Samples(other)) => samples.extend(other),
            (Self::Held { area, nanos }, Self::Held { area: more, nanos: longer }) => {
                *area += more;
                *nanos += longer;
            }
            (Self::Rise(rise), Self::Rise(other)) => *rise = plus(*rise, other),
            _ => {}
        }
    }

    fn result(self, statistic: Statistic) -> Option<Value<'static>> {
        match (self, statistic) {
            (Self::Plain(total), _) => total.result(statistic),
            (Self::Edge(edge), _) => edge.map(|(_, value)| value),
            (Self::Samples(samples), Statistic::Percentile(rank)) => {
                percentile(&samples, rank).map(Value::Double)
            }
            (Self::Samples(_) | Self::Held { nanos: 0, .. }, _) => None,
            (Self::Held { area, .. }, Statistic::Duration) => Some(Value::Double(area / 1e9)),
            (Self::Held { area, nanos }, _) => Some(Value::Double(area / nanos as f64)),
            (Self::Rise(rise), _) => rise.map(|rise| Value::Double(rise.real())),
        }
    }
}

/// The totals of one window.
#[derive(Clone)]
pub struct Totals {
    /// The time of the window's first point, if it has any.
    pub first: Option<i128>,
    totals: Vec<Total>,
}

impl Totals {
    /// Adds up the points of a series within a span. A value holds at most until `held_until`.
    pub fn of(series: &SeriesPoints, span: &Range<i128>, held_until: i128, settings: &Buffering) -> Self {
        let places = 0..settings.statistics.len();
        let mut totals =
            Vec::from_iter(places.map(|place| Total::of(series, span, held_until, place, settings)));
        series.each_total(span, settings, |of_chunk| {
            for ((total, of_chunk), statistic) in totals.iter_mut().zip(of_chunk).zip(&settings.statistics) {
                if let Total::Plain(total) = total {
                    total.merge(*statistic, of_chunk);
                }
            }
        });
        Self { first: series.first_from(span.start).filter(|first| *first < span.end), totals }
    }

    /// Adds the totals of another series in the same window.
    pub fn merge(&mut self, other: Self, settings: &Buffering) {
        self.first = self.first.into_iter().chain(other.first).min();
        for ((total, other), statistic) in self.totals.iter_mut().zip(other.totals).zip(&settings.statistics)
        {
            total.merge(*statistic, other);
        }
    }

    /// Returns each aggregate's value. `None` is NULL.
    pub fn results(self, settings: &Buffering) -> Vec<Option<Value<'static>>> {
        self.totals
            .into_iter()
            .zip(&settings.statistics)
            .map(|(total, statistic)| total.result(*statistic))
            .collect()
    }

    /// Estimates the totals' bytes.
    pub fn size(&self) -> usize {
        let samples = |total: &Total| if let Total::Samples(samples) = total { samples.len() } else { 0 };
        size_of::<Self>()
            + size_of_val(self.totals.as_slice())
            + 8 * self.totals.iter().map(samples).sum::<usize>()
    }
}
