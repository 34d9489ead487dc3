//! Fits a payload's values to the declared fields.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use foldhash::fast::RandomState;

use super::bare_value::truth;
use super::datum::StructMembers;
use super::row_expression::is_same_field;
use super::{BYTES_PER_VALUE, Budget, Datum, RowExpression, Stream};
use crate::metrics::{PendingWarnings, Warning};
use crate::model::{DataType, Micros, Precision, Value};
use crate::sql::{FieldType, Fields};

/// Whole numbers up to this are exact as floats.
const MAX_EXACT: f64 = (1u64 << 53) as f64;

/// Up to this many members, comparing each name with each finds a repeated one sooner than a hash table does.
const FEW_MEMBERS: usize = 24;

/// Fits one row to a stream's fields.
pub(super) struct Conformer<'a, 'm> {
    stream: &'a Stream,
    /// The path of names and indexes to the current value, for messages.
    place: Vec<Cow<'a, str>>,
    // The arrival, the budget and the warnings belong to the whole message.
    arrival: Micros,
    budget: &'m mut Budget,
    warnings: &'m mut PendingWarnings,
}

impl<'a, 'm> Conformer<'a, 'm> {
    pub fn new(
        stream: &'a Stream,
        arrival: Micros,
        budget: &'m mut Budget,
        warnings: &'m mut PendingWarnings,
    ) -> Self {
        Self { stream, place: Vec::new(), arrival, budget, warnings }
    }

    /// Fits a row, which must be an object.
    pub fn row(&mut self, row: Datum<'a>) -> Result<Datum<'a>, String> {
        match row {
            Datum::Struct(_) if self.stream.fields.all().is_empty() => self.untyped(row),
            Datum::Struct(members) => self.members(members, &self.stream.fields),
            other => Err(format!("expected an object, not {}", describe(&other))),
        }
    }

    /// Prefixes a problem with the path of the current field.
    fn at(&self, problem: &str) -> String {
        at(&self.place, problem)
    }

    /// Runs `work` with `step` added to the path of the current field.
    fn within<T>(&mut self, step: Cow<'a, str>, work: impl FnOnce(&mut Self) -> T) -> T {
        self.place.push(step);
        let result = work(self);
        self.place.pop();
        result
    }

    /// Gives the values of a schemaless stream the types that they suggest themselves.
    fn untyped(&mut self, datum: Datum<'a>) -> Result<Datum<'a>, String> {
        Ok(match datum {
            // A float cannot hold nanoseconds since the epoch.
            Datum::Number(digits) if self.stream.precision == Precision::Ns && self.is_at_the_timestamp() => {
                Datum::Scalar(Value::Json(digits.into()))
            }
            Datum::Number(digits) => Datum::Scalar(
                Value::from_json(digits.into())
                    .ok_or_else(|| self.at("the number is too large for a FLOAT"))?,
            ),
            Datum::Cell(text) => Datum::Scalar(Value::Text(text.into())),
            time @ (Datum::Instant(_) | Datum::LocalTime(_)) => {
                self.scalar(time, &FieldType::Datetime).map_or(Datum::Null, Datum::Scalar)
            }
            Datum::List(items) => {
                Datum::List(items.into_iter().map(|item| self.untyped(item)).collect::<Result<_, _>>()?)
            }
            Datum::Struct(mut members) => {
                keep_last_of_each_name(&mut members);
                for (name, member) in &mut members {
                    let sent = std::mem::replace(member, Datum::Null);
                    *member = self.within(name.clone(), |this| this.untyped(sent))?;
                }
                Datum::Struct(members)
            }
            other => other,
        })
    }

    /// Whether the current field of a schemaless stream is the one that `TIMESTAMP` names.
    fn is_at_the_timestamp(&self) -> bool {
        let Some(steps) = self.stream.timestamp.as_ref().and_then(RowExpression::steps) else { return false };
        let in_element = self.place.get(self.stream.unnest.len()..).unwrap_or_default();
        is_same_field(&self.place, steps) || is_same_field(in_element, steps)
    }

    /// Fits an object's members to the declared fields, in the fields' order. Undeclared members are dropped,
    /// and missing ones get their defaults.
    fn members(&mut self, sent: StructMembers<'a>, fields: &'a Fields) -> Result<Datum<'a>, String> {
        self.budget.spend(fields.all().len())?;
        // For each field: whether its name was sent in the exact letter case, and the value.
        let mut slots = vec![(false, None); fields.all().len()];
        for (name, member) in sent {
            let Some((number, field)) = fields.find(&name) else { continue };
            let is_exact = field.name == name;
            let is_blank = matches!(&member, Datum::Cell(text) if text.trim().is_empty() && field.kind != FieldType::String);
            if let Some((was_exact, value)) = slots.get_mut(number)
                && !is_blank
                && (is_exact || !*was_exact)
            {
                *was_exact = is_exact;
                *value = Some(member);
            }
        }
        let members = fields.all().iter().zip(slots).map(|(field, (_, sent))| {
            let fitted = self.within(field.name.as_str().into(), |this| {
                // A field that the message did not bring costs as much as if it had.
                if sent.is_none() {
                    let added = field.name.len() + field.default.as_ref().map_or(0, Value::heap_len);
                    this.budget.spend(added / BYTES_PER_VALUE)?;
                }
                match sent.or_else(|| Some(Datum::Scalar(field.default.as_ref()?.borrowed()))) {
                    Some(sent) => this.fit(sent, &field.kind),
                    None if this.stream.is_strict => Err(this.at("is missing")),
                    None => Ok(Datum::Missing(&field.kind)),
                }
            });
            Ok((field.name.as_str().into(), fitted?))
        });
        members.collect::<Result<_, String>>().map(Datum::Struct)
    }

    /// Fits a value to a declared type. A value that lenient validation leaves out becomes null rather than
    /// missing, because a query would show a filler for a missing one.
    fn fit(&mut self, datum: Datum<'a>, kind: &'a FieldType) -> Result<Datum<'a>, String> {
        let sent = describe(&datum);
        let fitted = match (datum, kind) {
            (Datum::Null, FieldType::Array(_) | FieldType::Struct(_)) => Some(Datum::Null),
            (Datum::Null, _) => (!self.stream.is_strict).then_some(Datum::Null),
            (Datum::Struct(members), FieldType::Struct(fields)) => Some(self.members(members, fields)?),
            (Datum::List(items), FieldType::Array(kind)) => {
                let items = items.into_iter().enumerate().map(|(number, item)| {
                    self.within(number.to_string().into(), |this| this.fit(item, kind))
                });
                Some(Datum::List(items.collect::<Result<_, String>>()?))
            }
            (datum, _) => self.scalar(datum, kind).map(Datum::Scalar),
        };
        if fitted.is_none() {
            let problem = || at(&self.place, &format!("{sent} that does not fit the type {}", kind.name()));
            // Without its key, a row would pass for another device's.
            if self.stream.is_strict || self.stream.is_read_by_key(&self.place) {
                return Err(problem());
            }
            self.warnings.add(Warning::Misfit, 1, problem);
        }
        Ok(fitted.unwrap_or(Datum::Null))
    }

    /// Converts a scalar to a declared type, or returns `None` if it does not fit.
    fn scalar(&mut self, datum: Datum<'a>, kind: &FieldType) -> Option<Value<'a>> {
        let is_time = matches!(datum, Datum::Instant(_) | Datum::LocalTime(_));
        if !is_time && *kind != FieldType::Datetime {
            return self.stream.scalar(datum, kind);
        }
        let nanos = self.stream.time_of(&datum, self.arrival, self.warnings)?;
        let time = Value::Timestamp(self.stream.precision.of_nanos(nanos));
        if *kind == FieldType::Datetime { Some(time) } else { self.stream.scalar(Datum::Scalar(time), kind) }
    }
}

/// Removes each member whose name comes again later.
fn keep_last_of_each_name(members: &mut StructMembers<'_>) {
    let is_repeated = |(number, (name, _)): (usize, &(Cow<'_, str>, _))| {
        members.iter().take(number).any(|(earlier, _)| earlier == name)
    };
    if members.len() <= FEW_MEMBERS && !members.iter().enumerate().any(is_repeated) {
        return;
    }
    let mut seen = foldhash::HashSet::with_capacity_and_hasher(members.len(), RandomState::default());
    members.reverse();
    members.retain(|(name, _)| seen.insert(name.clone()));
    members.reverse();
}

/// Prefixes a problem with the path of a field.
fn at(place: &[Cow<'_, str>], problem: &str) -> String {
    format!("field {:.200}: {problem}", place.join("."))
}

impl Stream {
    /// Reads a value as a time, in nanoseconds since the epoch.
    pub(super) fn time_of(
        &self,
        datum: &Datum<'_>,
        arrival: Micros,
        warnings: &mut PendingWarnings,
    ) -> Option<i128> {
        // `number_flags` says whether the text came as a number, and whether it may be taken for one.
        let (text, number_flags): (Cow<'_, str>, _) = match datum {
            Datum::Instant(nanos) => return Some(*nanos),
            Datum::LocalTime(nanos) => return self.times.local_nanos(*nanos, arrival, warnings),
            Datum::Scalar(Value::Timestamp(timestamp)) => return Some(self.precision.nanos(*timestamp)),
            Datum::Scalar(Value::Whole(count) | Value::Int64(count)) if !self.times.format.is_set() => {
                return Some(i128::from(*count) * self.times.unit.nanos());
            }
            Datum::Scalar(Value::Boolean(_) | Value::Blob(_)) => return None,
            Datum::Scalar(Value::Text(text)) => ((&**text).into(), (false, !self.is_strict)),
            Datum::Scalar(number) => (number.text(), (true, true)),
            Datum::Number(digits) => ((*digits).into(), (true, true)),
            Datum::Cell(text) => (text.into(), (false, true)),
            Datum::Null | Datum::List(_) | Datum::Struct(_) | Datum::Missing(_) => return None,
        };
        self.times.read(&text, number_flags, arrival, warnings)
    }

    /// Converts a scalar to a declared type other than DATETIME. Strict validation takes a value of the type's own
    /// kind. Lenient validation also takes a value that converts without loss.
    fn scalar<'a>(&self, datum: Datum<'a>, kind: &FieldType) -> Option<Value<'a>> {
        let (text, is_number, may_convert): (Cow<'a, str>, _, _) = match (datum, kind) {
            (Datum::Scalar(value @ Value::Blob(_)), FieldType::Bytea)
            | (Datum::Scalar(value @ Value::Double(_)), FieldType::Float)
            | (Datum::Scalar(value @ Value::Boolean(_)), FieldType::Boolean) => return Some(value),
            (Datum::Scalar(Value::Boolean(truth)), _) => {
                return match kind {
                    _ if self.is_strict => None,
                    FieldType::Bigint => Some(Value::Int64(truth.into())),
                    FieldType::Float => Some(Value::Double(truth.into())),
                    FieldType::String => Some(Value::Text(truth.to_string().into())),
                    _ => None,
                };
            }
            (Datum::Scalar(Value::Blob(_)), _) => return None,
            (Datum::Scalar(Value::Text(text)), _) => (text, false, !self.is_strict),
            (Datum::Scalar(number), _) => (number.text().into_owned().into(), true, !self.is_strict),
            (Datum::Number(digits), _) => (digits.into(), true, !self.is_strict),
            (Datum::Cell(text), _) => (text.into(), false, true),
            _ => return None,
        };
        let may_be_number = is_number || may_convert;
        let integer = || if may_be_number { text.trim().parse::<i64>().ok() } else { None };
        let real = || if may_be_number { text.trim().parse::<f64>().ok() } else { None };
        match kind {
            FieldType::String => Some(Value::Text(text)),
            FieldType::Bigint => {
                if let Some(exact) = integer() {
                    return Some(Value::Int64(exact));
                }
                if self.is_strict {
                    return None;
                }
                let whole = real().filter(|real| real.fract() == 0.0 && real.abs() < MAX_EXACT)?;
                Some(Value::Int64(whole as i64))
            }
            FieldType::Float if may_be_number => {
                Value::parse(text.trim().into(), DataType::Double).map(|value| value.owned())
            }
            FieldType::Boolean if is_number => real().map(|number| Value::Boolean(number != 0.0)),
            FieldType::Boolean => match text.trim().to_ascii_lowercase().as_str() {
                "1" | "t" | "true" => Some(Value::Boolean(true)),
                "0" | "f" | "false" => Some(Value::Boolean(false)),
                word => truth(word).filter(|_| may_convert).map(Value::Boolean),
            },
            FieldType::Bytea if !is_number => {
                Some(Value::Blob(STANDARD.decode(&*text).unwrap_or_else(|_| text.as_bytes().into()).into()))
            }
            _ => None,
        }
    }
}

/// Names the kind of a value, for messages.
fn describe(datum: &Datum<'_>) -> &'static str {
    match datum {
        Datum::Null | Datum::Missing(_) => "a null",
        Datum::List(_) => "a list",
        Datum::Struct(_) => "an object",
        Datum::Cell(_) | Datum::Scalar(Value::Text(_)) => "a text",
        Datum::Scalar(Value::Boolean(_)) => "a truth value",
        Datum::Scalar(Value::Blob(_)) => "a string of bytes",
        Datum::Instant(_) | Datum::LocalTime(_) => "a time",
        Datum::Number(_) | Datum::Scalar(_) => "a number",
    }
}
