//! Turns a stream's times into instants: numbers by their unit, and texts by their pattern and zone.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use schemars::JsonSchema;
use serde::Deserialize;

use super::TimeFormat;
use super::time_format::WrittenTime;
use crate::metrics::{PendingWarnings, Warning};
use crate::model::{Micros, Precision};

/// A local time that occurs twice is not in doubt if one reading lies this close to its arrival, in seconds.
const CLOSE_TO_ARRIVAL: i64 = 10 * 60;

/// The unit of a time that comes as a number.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TimeUnit {
    S,
    #[default]
    Ms,
    Us,
    Ns,
}

impl TimeUnit {
    pub const ALL: [Self; 4] = [Self::S, Self::Ms, Self::Us, Self::Ns];

    pub fn name(self) -> &'static str {
        match self {
            Self::S => "s",
            Self::Ms => "ms",
            Self::Us => "us",
            Self::Ns => "ns",
        }
    }

    /// The length of the unit in nanoseconds.
    pub fn nanos(self) -> i128 {
        match self {
            Self::S => 1_000_000_000,
            Self::Ms => 1_000_000,
            Self::Us => 1000,
            Self::Ns => 1,
        }
    }

    /// Reads a number of units as nanoseconds. A fraction is read from its digits, as a float would round it.
    fn read(self, number: &str) -> Option<i128> {
        if number.contains(['e', 'E']) {
            return self.read(&number.parse::<f64>().ok()?.to_string());
        }
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let mut of_fraction = 0;
        let mut place_value = self.nanos();
        for digit in fraction.chars() {
            place_value /= 10;
            of_fraction += i128::from(digit.to_digit(10)?) * place_value;
        }
        let of_whole = i128::from(whole.parse::<i64>().ok()?) * self.nanos();
        Some(if whole.starts_with('-') { of_whole - of_fraction } else { of_whole + of_fraction })
    }
}

impl From<Precision> for TimeUnit {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::Ms => Self::Ms,
            Precision::Us => Self::Us,
            Precision::Ns => Self::Ns,
        }
    }
}

/// How a stream's times are written.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct TimeReader {
    pub format: TimeFormat,
    pub unit: TimeUnit,
    /// The zone of times without an offset. `None` is UTC.
    pub zone: Option<TimeZone>,
}

/// Reads a zone's name from the IANA database, which is part of the program, or an offset such as `+05:30`.
pub fn parse_zone(text: &str) -> Result<TimeZone, String> {
    let zone = jiff::fmt::temporal::DateTimeParser::new().parse_time_zone(text.trim());
    zone.map_err(|_| {
        let names = Vec::from_iter(jiff::tz::db().available().map(|name| name.to_string()));
        let ending = format!("/{}", text.trim().to_lowercase().replace(' ', "_"));
        let near = |name: &&String| {
            let name = name.to_lowercase();
            name.ends_with(&ending)
                || strsim::damerau_levenshtein(&name, &format!("{text:.50}").to_lowercase()) <= 2
        };
        let example = names.iter().find(near).map_or("Europe/Berlin", String::as_str);
        format!("expected the name of a zone, such as {example}, or an offset, such as +01:00")
    })
}

impl TimeReader {
    /// Reads a time, and returns it in nanoseconds since the epoch.
    ///
    /// `is_number` says that the text came as a number, and `may_be_number` that it may be taken for one.
    pub(super) fn read(
        &self,
        text: &str,
        (is_number, may_be_number): (bool, bool),
        arrival: Micros,
        warnings: &mut PendingWarnings,
    ) -> Option<i128> {
        let text = text.trim();
        let written = if is_number { self.format.read_number(text) } else { self.format.read(text) };
        match written {
            Some(WrittenTime::Exact(time)) => Some(time.as_nanosecond()),
            Some(WrittenTime::Local(time)) => self.in_zone(time, arrival, warnings),
            // With a format, a text must be a written time. Anything else may count units since the epoch.
            None if is_number || (may_be_number && !self.format.is_set()) => self.unit.read(text),
            None => None,
        }
    }

    /// Places a local time that is given as nanoseconds since the local midnight of 1970.
    pub(super) fn local_nanos(
        &self,
        nanos: i128,
        arrival: Micros,
        warnings: &mut PendingWarnings,
    ) -> Option<i128> {
        if self.zone.is_none() {
            return Some(nanos);
        }
        self.in_zone(Offset::UTC.to_datetime(Timestamp::from_nanosecond(nanos).ok()?), arrival, warnings)
    }

    /// Places a local time in the zone. Around a change of daylight saving it can have two readings, and the one
    /// nearer to the arrival is taken.
    fn in_zone(&self, time: DateTime, arrival: Micros, warnings: &mut PendingWarnings) -> Option<i128> {
        if time.year() == 1970 {
            warnings.add(Warning::UnsetClock, 1, || time.to_string());
        }
        let offsets = self.zone.as_ref().map(|zone| zone.to_ambiguous_timestamp(time).offset());
        let (before, after) = match offsets {
            None => return Some(Offset::UTC.to_timestamp(time).ok()?.as_nanosecond()),
            Some(AmbiguousOffset::Unambiguous { offset }) => {
                return Some(offset.to_timestamp(time).ok()?.as_nanosecond());
            }
            Some(AmbiguousOffset::Gap { before, after } | AmbiguousOffset::Fold { before, after }) => {
                (before, after)
            }
        };
        let distance = |reading: &Timestamp| (reading.as_second() - arrival / 1_000_000).abs();
        let readings = [before.to_timestamp(time).ok()?, after.to_timestamp(time).ok()?];
        let nearest = readings.into_iter().min_by_key(distance)?;
        if distance(&nearest) > CLOSE_TO_ARRIVAL {
            warnings.add(Warning::AmbiguousTime, 1, || format!("{time}, which is taken as {nearest}"));
        }
        Some(nearest.as_nanosecond())
    }
}
