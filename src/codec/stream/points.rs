//! Turns rows into points: `root.<stream>.<key…>.<tags…>.<structs…>.<field>`.

use std::borrow::Cow;
use std::hash::{BuildHasher, Hash};
use std::iter::once;

use foldhash::HashMap;
use foldhash::fast::FixedState;

use super::datum::{StructMembers, borrowed_members};
use super::{Datum, Encoding, Message, Prepared, Row, RowExpression, Stream};
use crate::codec::payload::{Context, Decoded};
use crate::matching::Pattern;
use crate::metrics::{PendingWarnings, Warning};
use crate::model::{Precision, Value, path};

/// The name of a point that `VALUE` makes without `MEASUREMENT`.
const DEFAULT_MEASUREMENT: &str = "value";

/// The most series of one message that are watched for overwritten points.
const MAX_WATCHED_SERIES: usize = 10_000;

/// The last point of each series in one message, by the hash of the series.
type LastPoints = HashMap<u64, (i64, Value<'static>)>;

/// Returns the path below which a stream's series lie.
fn root(stream: &str) -> String {
    format!("root.{}", path::quote(stream))
}

/// Returns the pattern that covers all of a stream's series.
pub fn stream_path(name: &str) -> Pattern {
    root(name).parse().unwrap_or_else(|_| Pattern::everything())
}

impl Stream {
    /// Decodes a message, and adds its points to `out`. After an error, the points that were added to `out`
    /// or taken by `context` are meaningless.
    pub fn points(
        &self,
        message: &Message<'_>,
        prepared: &Prepared,
        out: &mut Decoded,
        context: &mut dyn Context,
    ) -> Result<PendingWarnings, String> {
        let last_points = &mut LastPoints::default();
        self.each_row(message, prepared, |row, warnings| {
            RowWriter { stream: self, message, out, context, warnings, last_points }.write(row)
        })
    }
}

/// Writes one row's points.
struct RowWriter<'a> {
    stream: &'a Stream,
    message: &'a Message<'a>,
    out: &'a mut Decoded,
    context: &'a mut dyn Context,
    warnings: &'a mut PendingWarnings,
    last_points: &'a mut LastPoints,
}

fn hash(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

impl RowWriter<'_> {
    fn write(&mut self, mut row: Row<'_>) -> Result<(), String> {
        let Self { stream, message, .. } = *self;
        let key = match &stream.whole_key {
            Some(whole) if whole.evaluate(stream, &row, message)?.is_some() => std::slice::from_ref(whole),
            _ => stream.key.as_slice(),
        };
        let device = self.device(key, &row)?;
        let name = stream.measurement.as_ref().map(|name| self.measurement(name, &row)).transpose()?;
        self.check_merge(&device, name.as_deref(), &row);
        let timestamp = self.timestamp(&device, name.as_deref(), &row)?;

        let is_object = |value: &RowExpression| {
            value.steps().is_some_and(|steps| matches!(row.find(steps), Some(Datum::Struct(_))))
        };
        // The fields that name the device, the measurement and the time make no points of their own.
        if stream.value.as_ref().is_none_or(is_object) {
            for expression in key.iter().chain(&stream.measurement).chain(&stream.timestamp) {
                expression.clear_in(&mut row);
            }
        }
        let Some(value) = &stream.value else {
            let Datum::Struct(members) = &row.fields else { return Ok(()) };
            return self.add(&device, timestamp, members);
        };
        match (value.evaluate(stream, &row, message)?, name) {
            (None, name) => {
                let name = name.map(|name| format!(".{}", path::quote(&name))).unwrap_or_default();
                self.warnings.add(Warning::MissingValue, 1, || format!("{device}{name}"));
                Ok(())
            }
            (Some(Datum::Struct(members)), None) => self.add(&device, timestamp, &members),
            (Some(value), name) => {
                let name = name.map_or(Cow::from(DEFAULT_MEASUREMENT), Cow::from);
                self.add(&device, timestamp, &vec![(name, value)])
            }
        }
    }

    /// Returns a row's device. As with a table's tags, a missing member of the key is the node `null`, unless
    /// no node follows it.
    fn device(&mut self, key: &[RowExpression], row: &Row<'_>) -> Result<String, String> {
        let mut device = String::with_capacity(64);
        device.push_str("root");
        push_node(&mut device, &self.stream.name);
        let mut end = device.len();
        let mut missing = None;
        for member in key {
            match member.evaluate(self.stream, row, self.message)? {
                Some(Datum::Scalar(node)) => {
                    push_node(&mut device, &node.text());
                    end = device.len();
                }
                Some(Datum::List(_) | Datum::Struct(_)) => {
                    return Err(
                        "the KEY is a list or an object; have KEY name a single value within it".into()
                    );
                }
                _ => {
                    push_node(&mut device, "null");
                    missing = missing.or(Some(member.text()));
                }
            }
            if device.len() > path::MAX_LEN {
                return Err(format!("the KEY is too long: a path has at most {} bytes", path::MAX_LEN));
            }
        }
        for node in row.tags.iter().filter_map(|(_, tag)| tag.shown()) {
            push_node(&mut device, &node.text());
            end = device.len();
        }
        device.truncate(end);
        if let Some(member) = missing {
            self.warnings.add(Warning::MissingKey, 1, || format!("{device}, whose KEY is {member}"));
        }
        Ok(device)
    }

    fn measurement(&self, expression: &RowExpression, row: &Row<'_>) -> Result<String, String> {
        match expression.evaluate(self.stream, row, self.message)? {
            Some(Datum::Scalar(name)) if !name.text().is_empty() => Ok(name.text().into()),
            _ => Err(format!(
                "the MEASUREMENT, {:.100}, is missing, empty, a list or an object",
                expression.text()
            )),
        }
    }

    /// Reports a row that falls into the series of an earlier row from another origin. The origin of a bare
    /// value is its topic, and that of any other row is the keys of its tags.
    fn check_merge(&mut self, device: &str, name: Option<&str>, row: &Row<'_>) {
        let origin = match self.stream.encoding {
            Encoding::Value => hash(self.message.topic),
            Encoding::Line | Encoding::Sparkplug => row.tags.iter().fold(0, |sum, (key, _)| hash((sum, key))),
            _ => return,
        };
        if self.context.swap_note(hash(("origin", device, name)), origin).is_some_and(|last| last != origin) {
            self.warnings.add(Warning::MergedSeries, 1, || series(device, name));
        }
    }

    /// Reports a point that has the series and the time of another element of the same list, and another value.
    fn check_overwrite(&mut self, device: &str, name: &str, timestamp: i64, value: &Value<'_>) {
        if self.last_points.len() >= MAX_WATCHED_SERIES {
            self.last_points.clear();
        }
        let last = self.last_points.insert(hash((device, name)), (timestamp, value.owned()));
        if last.is_some_and(|(time, last)| time == timestamp && last != *value) {
            self.warnings.add(Warning::MergedSeries, 1, || series(device, Some(name)));
        }
    }

    /// Returns a row's timestamp: that of `TIMESTAMP`, or else the format's own, or else that of its arrival.
    fn timestamp(&mut self, device: &str, name: Option<&str>, row: &Row<'_>) -> Result<i64, String> {
        let Self { stream, message, .. } = *self;
        let mut sent = None;
        if let Some(expression) = &stream.timestamp {
            let time = expression.evaluate(stream, row, message)?;
            if !(stream.null_time_is_arrival && time == Some(Datum::Null)) {
                sent = Some((expression, time));
            }
        }
        let nanos = match (sent, row.time) {
            (Some((expression, time)), _) => {
                let nanos = time.and_then(|time| stream.time_of(&time, message.arrival, self.warnings));
                let text = expression.text();
                nanos.ok_or_else(|| format!("field {text}: the row's time is missing or unreadable"))?
            }
            (None, Some(nanos)) => nanos,
            (None, None) => {
                // Rows of one point each must not push each other's times ahead.
                let time = match name {
                    Some(_) => self.context.arrival_time(&series(device, name)),
                    None => self.context.arrival_time(device),
                };
                return time.ok_or_else(|| "the row has no time".into());
            }
        };
        let precision = stream.precision;
        let timestamp = precision.of_nanos(nanos);
        if nanos.abs() > precision.nanos(i64::MAX) {
            return Err("the row's time is too large for a timestamp; check TIMESTAMP_UNIT".into());
        }
        self.context.note_own_time(device, timestamp);
        let is_unit_finer = stream.times.unit.nanos() < precision.nanos(1);
        // All sources check their timestamps for a wrong unit. A count of seconds that is read in a finer
        // unit rounds to so small a timestamp that it passes that check, so it is checked before rounding.
        if is_unit_finer
            && !precision.seems_wrong_for(timestamp)
            && Precision::Ns.seems_wrong_for(Precision::Ns.of_nanos(nanos))
        {
            self.warnings.add(Warning::TimeUnit, 1, || format!("{device} at {timestamp} {precision}"));
        }
        // Reports two different times of one series that round to the same timestamp.
        if is_unit_finer || nanos != precision.nanos(timestamp) {
            let note = Precision::Ns.of_nanos(nanos);
            let last = self.context.swap_note(hash(("time", device, name)), note.cast_unsigned());
            let last = last.map(u64::cast_signed).filter(|last| *last != note);
            if last.is_some_and(|last| precision.of_nanos(last.into()) == timestamp) {
                self.warnings.add(Warning::RoundedTime, 1, || series(device, name));
            }
        }
        Ok(timestamp)
    }

    /// Writes a struct's values as one batch of `device`, and each nested struct as a device below it. A
    /// value without a name is left out, and the members of a struct without a name belong to `device` unless their
    /// names are taken.
    fn add(&mut self, device: &str, timestamp: i64, members: &StructMembers<'_>) -> Result<(), String> {
        let mut names = Vec::with_capacity(members.len());
        let mut values = Vec::with_capacity(members.len());
        for (name, member) in members {
            if (name.is_empty() && self.stream.is_strict) || device.len() + name.len() > path::MAX_LEN {
                return Err(format!(
                    "field {name:.40}: a field needs a name, and a path has at most {} bytes",
                    path::MAX_LEN
                ));
            }
            let value = match member {
                Datum::Scalar(value) => value.borrowed(),
                Datum::List(_) => Value::Text(member.json(false).into()),
                _ => continue,
            };
            if name.is_empty() {
                self.warnings.add(Warning::Misfit, 1, || format!("a field of {device} that has no name"));
                continue;
            }
            if !self.stream.unnest.is_empty() {
                self.check_overwrite(device, name, timestamp, &value);
            }
            names.push(path::quote(name));
            values.push(value);
        }
        if !names.is_empty() {
            let mut batch = self.out.batches().begin(device, &names, once(timestamp));
            for value in &values {
                batch.values(once(Some(value)));
            }
        }
        self.out.offer_part(self.context)?;
        for (name, member) in members {
            let Datum::Struct(inner) = member else { continue };
            if name.is_empty() {
                let taken = foldhash::HashSet::from_iter(members.iter().map(|(name, _)| &**name));
                let mut free = borrowed_members(inner);
                free.retain(|(name, _)| !taken.contains(&**name));
                let left_out = inner.len() - free.len();
                self.warnings.add(Warning::Misfit, left_out as u64, || {
                    format!("a field of {device} that has no name")
                });
                self.add(device, timestamp, &free)?;
            } else {
                self.add(&format!("{device}.{}", path::quote(name)), timestamp, inner)?;
            }
        }
        Ok(())
    }
}

fn push_node(device: &mut String, node: &str) {
    device.push('.');
    device.push_str(&path::quote(node));
}

/// Returns the series of a row that makes one point, and otherwise its device.
fn series(device: &str, name: Option<&str>) -> String {
    let mut series = String::from(device);
    if let Some(name) = name {
        push_node(&mut series, name);
    }
    series
}
