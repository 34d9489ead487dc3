//! Turns rows into points: `root.<stream>.<key>.<structs…>.<field>`.

use std::iter::once;

use super::datum::{Members, position};
use super::{Datum, Stream, in_row};
use crate::model::{Batches, Micros, Pattern, Value, path};
use crate::sql::FieldType;

/// Each batch repeats its device, so a small message could otherwise grow without bound.
const MAX_BATCHES_LEN: usize = 256 << 20;

fn root(stream: &str) -> String {
    format!("root.{}", path::quote(stream))
}

/// Covers all of a stream's series.
pub fn stream_path(name: &str) -> Pattern {
    root(name).parse().unwrap_or_else(|_| Pattern::everything())
}

impl Stream {
    /// After an error, what was added to `out` is meaningless.
    pub fn points(&self, rows: Vec<Datum<'_>>, arrival: Micros, out: &mut Batches) -> Result<(), String> {
        let (count, root) = (rows.len(), root(&self.name));
        for (number, row) in rows.into_iter().enumerate() {
            let Datum::Struct(members) = row else { continue };
            self.row_points(&root, members, arrival, out)
                .map_err(|problem| in_row(number, count, problem))?;
        }
        Ok(())
    }

    fn row_points(
        &self,
        root: &str,
        mut members: Members<'_>,
        arrival: Micros,
        out: &mut Batches,
    ) -> Result<(), String> {
        let [key, time] = [&self.key, &self.timestamp].map(|name| {
            let (_, member) = position(&members, name.as_ref()?).and_then(|place| members.get_mut(place))?;
            Some(std::mem::replace(member, Datum::Null))
        });
        let timestamp = match (&self.timestamp, time.and_then(|time| self.scalar(time, &FieldType::Datetime)))
        {
            (None, _) => self.precision.of_clock(arrival),
            (_, Some(Value::Timestamp(timestamp))) => timestamp,
            (Some(name), _) => return Err(format!("field {name}: the row's time is missing or unreadable")),
        };
        let device = match key {
            Some(Datum::Scalar(key)) => {
                format!("{root}.{}", path::quote(&key.text()))
            }
            Some(Datum::List(_) | Datum::Struct(_)) => return Err("the KEY is a list or an object".into()),
            _ => root.into(),
        };
        add_members(&device, &members, timestamp, out)
    }
}

fn add_members(device: &str, members: &Members<'_>, timestamp: i64, out: &mut Batches) -> Result<(), String> {
    if let Some((name, _)) =
        members.iter().find(|(name, _)| name.is_empty() || device.len() + name.len() > path::MAX_LEN)
    {
        return Err(format!(
            "field {name:.40}: a field needs a name, and a path has at most {} bytes",
            path::MAX_LEN
        ));
    } else if out.as_bytes().len() > MAX_BATCHES_LEN {
        return Err(format!("a message's points take at most {} MiB", MAX_BATCHES_LEN >> 20));
    }
    let points = members.iter().filter_map(|(name, member)| match member {
        Datum::Scalar(value) => Some((path::quote(name), value.borrowed())),
        Datum::List(_) => Some((path::quote(name), Value::Text(member.json(false).into()))),
        _ => None,
    });
    let (names, values): (Vec<_>, Vec<_>) = points.unzip();
    if !names.is_empty() {
        let mut batch = out.begin(device, &names, once(timestamp));
        values.iter().for_each(|value| batch.values(once(Some(value))));
    }
    members.iter().try_for_each(|(name, member)| match member {
        Datum::Struct(inner) => {
            add_members(&format!("{device}.{}", path::quote(name)), inner, timestamp, out)
        }
        _ => Ok(()),
    })
}
