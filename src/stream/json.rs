//! Reads JSON as it is. Numbers keep their digits.

use std::fmt;

use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::{Budget, Datum, deeper};
use crate::model::{Text, Value, without_bom};

/// An object, or an array of them.
pub(super) fn rows(payload: &[u8]) -> Result<Vec<Datum<'_>>, String> {
    let raw = serde_json::from_slice(without_bom(payload)).map_err(|cause| format!("not JSON: {cause}"))?;
    Ok(match read(raw, 0, &mut Budget::new())? {
        Datum::List(rows) => rows,
        row => vec![row],
    })
}

fn read<'a>(raw: &'a RawValue, depth: usize, budget: &mut Budget) -> Result<Datum<'a>, String> {
    budget.spend(1)?;
    let unreadable = |cause: serde_json::Error| format!("not JSON: {cause}");
    Ok(match raw.get().as_bytes().first() {
        Some(b'[' | b'{') => {
            let mut refusal = None;
            let read = raw.deserialize_any(Inside { depth: deeper(depth)?, budget, refusal: &mut refusal });
            read.map_err(|cause| refusal.unwrap_or_else(|| unreadable(cause)))?
        }
        Some(b'"') => Datum::Scalar(Value::Text(Text::deserialize(raw).map_err(unreadable)?.0)),
        Some(first @ (b't' | b'f')) => Datum::Scalar(Value::Boolean(*first == b't')),
        Some(b'n') => Datum::Null,
        _ => Datum::Number(raw.get()),
    })
}

struct Inside<'b> {
    depth: usize,
    budget: &'b mut Budget,
    /// Kept apart, since the library would add a line and column that count from the part.
    refusal: &'b mut Option<String>,
}

impl Inside<'_> {
    fn read<'a, E: Error>(&mut self, raw: &'a RawValue) -> Result<Datum<'a>, E> {
        read(raw, self.depth, self.budget).map_err(|problem| E::custom(self.refusal.insert(problem)))
    }
}

impl<'a> Visitor<'a> for Inside<'_> {
    type Value = Datum<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list or an object")
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut items: A) -> Result<Datum<'a>, A::Error> {
        let mut list = Vec::new();
        while let Some(raw) = items.next_element()? {
            list.push(self.read(raw)?);
        }
        Ok(Datum::List(list))
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut entries: A) -> Result<Datum<'a>, A::Error> {
        let mut members = Vec::new();
        while let Some((Text(name), raw)) = entries.next_entry()? {
            members.push((name, self.read(raw)?));
        }
        Ok(Datum::Struct(members))
    }
}
