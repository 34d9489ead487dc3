//! The tree of values into which a stream's row is decoded.

use std::borrow::Cow;

use super::BYTES_PER_VALUE;
use crate::model::{Value, put_text, put_value};
use crate::sql::FieldType;

/// A struct's members with their names, in order.
pub(super) type StructMembers<'a> = Vec<(Cow<'a, str>, Datum<'a>)>;

/// A row, or a part of one.
#[derive(Debug, Clone, PartialEq)]
pub enum Datum<'a> {
    Null,
    Scalar(Value<'a>),
    List(Vec<Datum<'a>>),
    Struct(StructMembers<'a>),
    /// A JSON number's own digits, until it has a type.
    Number(&'a str),
    /// A delimited payload's text, until it has a type.
    Cell(String),
    /// Nanoseconds since the epoch, until they are in the stream's unit.
    Instant(i128),
    /// A time without an offset, in nanoseconds, until it is placed in the stream's zone.
    LocalTime(i128),
    /// A declared field that was not sent.
    Missing(&'a FieldType),
}

impl<'a> Datum<'a> {
    /// Makes a list at `depth`, where the row is 1. A row can hold very many nested lists, so they keep no
    /// spare capacity.
    pub(super) fn list(mut items: Vec<Self>, depth: usize) -> Self {
        if depth > 2 {
            items.shrink_to_fit();
        }
        Self::List(items)
    }

    /// Makes a struct at `depth`, and drops spare capacity as [`Self::list`] does.
    pub(super) fn object(mut members: StructMembers<'a>, depth: usize) -> Self {
        if depth > 2 {
            members.shrink_to_fit();
        }
        Self::Struct(members)
    }

    /// Returns a struct's member, in another letter case if need be, or a list's item, counted from the end
    /// if `step` is negative.
    pub fn get(&self, step: &str) -> Option<&Self> {
        match self {
            Self::Struct(members) => members.get(position(members, step)?).map(|(_, member)| member),
            Self::List(items) => items.get(index(step, items.len())?),
            _ => None,
        }
    }

    /// Follows the steps as [`Self::get`] does.
    pub fn find(&self, steps: &[String]) -> Option<&Self> {
        steps.iter().try_fold(self, |datum, step| datum.get(step))
    }

    /// Takes out the part to which the steps lead, and leaves null in its place.
    pub(super) fn take(&mut self, steps: &[String]) -> Option<Self> {
        let Some((step, rest)) = steps.split_first() else {
            return Some(std::mem::replace(self, Self::Null));
        };
        match self {
            Self::Struct(members) => {
                let place = position(members, step)?;
                members.get_mut(place)?.1.take(rest)
            }
            Self::List(items) => {
                let place = index(step, items.len())?;
                items.get_mut(place)?.take(rest)
            }
            _ => None,
        }
    }

    /// Copies the tree, but none of its texts.
    pub(super) fn borrowed(&self) -> Datum<'_> {
        match self {
            Self::Scalar(value) => Datum::Scalar(value.borrowed()),
            Self::List(items) => Datum::List(items.iter().map(Self::borrowed).collect()),
            Self::Struct(members) => Datum::Struct(borrowed_members(members)),
            other => other.clone(),
        }
    }

    /// Copies a row that has been fitted to its fields, with its texts. A field that was not sent becomes null.
    pub fn owned(&self) -> Datum<'static> {
        match self {
            Self::Scalar(value) => Datum::Scalar(value.owned()),
            Self::List(items) => Datum::List(items.iter().map(Self::owned).collect()),
            Self::Struct(members) => Datum::Struct(
                members.iter().map(|(name, member)| (name.to_string().into(), member.owned())).collect(),
            ),
            _ => Datum::Null,
        }
    }

    /// Returns how much of a message's [`super::Budget`] a copy of the tree takes.
    pub(super) fn cost(&self) -> usize {
        1 + match self {
            Self::Scalar(value) => value.heap_len() / BYTES_PER_VALUE,
            Self::List(items) => items.iter().map(Self::cost).sum(),
            Self::Struct(members) => {
                members.iter().map(|(name, member)| name.len() / BYTES_PER_VALUE + member.cost()).sum()
            }
            _ => 0,
        }
    }

    /// Returns the value as a query sees it: a missing field is filled in, and a list or struct is its JSON.
    pub fn shown(&self) -> Option<Value<'_>> {
        Some(match self {
            Self::Scalar(value) => value.borrowed(),
            Self::Missing(FieldType::Bigint) => Value::Int64(0),
            Self::Missing(FieldType::Float) => Value::Double(0.0),
            Self::Missing(FieldType::String) => Value::Text("".into()),
            Self::Missing(FieldType::Boolean) => Value::Boolean(false),
            Self::Missing(FieldType::Array(_)) => Value::Text("[]".into()),
            Self::List(_) | Self::Struct(_) => Value::Text(self.json(true).into()),
            _ => return None,
        })
    }

    /// Renders the value as JSON. Missing members are filled in if `fills` is set, and left out otherwise.
    pub fn json(&self, fills: bool) -> String {
        let mut out = Vec::new();
        self.put(fills, &mut out);
        String::from_utf8_lossy(&out).into()
    }

    fn put(&self, fills: bool, out: &mut Vec<u8>) {
        let close = |out: &mut Vec<u8>, bracket| {
            out.pop_if(|last| *last == b',');
            out.push(bracket);
        };
        match self {
            Self::List(items) => {
                out.push(b'[');
                for item in items {
                    item.put(fills, out);
                    out.push(b',');
                }
                close(out, b']');
            }
            Self::Struct(members) => {
                out.push(b'{');
                for (name, member) in
                    members.iter().filter(|(_, one)| fills || !matches!(one, Self::Missing(_)))
                {
                    put_text(out, name);
                    out.push(b':');
                    member.put(fills, out);
                    out.push(b',');
                }
                close(out, b'}');
            }
            Self::Missing(FieldType::Array(_)) => out.extend_from_slice(b"[]"),
            other => match other.shown() {
                Some(value) => put_value(out, &value),
                None => out.extend_from_slice(b"null"),
            },
        }
    }
}

/// Copies a struct's members as [`Datum::borrowed`] does.
pub(super) fn borrowed_members<'a>(members: &'a StructMembers<'_>) -> StructMembers<'a> {
    members.iter().map(|(name, member)| (Cow::from(&**name), member.borrowed())).collect()
}

/// Reads a step as an index into a list of `len` items. A negative one counts from the end.
fn index(step: &str, len: usize) -> Option<usize> {
    let number: isize = step.parse().ok()?;
    if number < 0 { len.checked_add_signed(number) } else { Some(number.unsigned_abs()) }
}

/// Returns the index of the member with this name. An exact match comes before one in another letter case.
pub(super) fn position(members: &StructMembers<'_>, name: &str) -> Option<usize> {
    let exact = members.iter().position(|(known, _)| known == name);
    exact.or_else(|| members.iter().position(|(known, _)| known.eq_ignore_ascii_case(name)))
}
