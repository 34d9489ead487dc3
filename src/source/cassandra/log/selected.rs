//! Turns the rows that a SELECT gives into the changes that the log has for the same cells.
//!
//! CQL tells less than the log. It has no write time for a row itself, no ids for a list's elements, and only
//! the rest of a TTL.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::mutation::{Cell, ColumnData, CqlRow, KeyValues, LivenessInfo, WriteTime};
use super::schema::{CqlColumn, LiveTable};
use super::types::Type;
use super::{MutationDecoder, MutationError, invalid};
use crate::model::{Batches, Precision, Reader};

/// The longest TTL that Cassandra takes, in seconds.
const MAX_TTL: u32 = 20 * 365 * 86_400;
/// Stands for a write time that CQL does not tell. It loses to every later write or delete.
const UNKNOWN: LivenessInfo = LivenessInfo { time: 0, expiry: None };
/// The bytes before the count in a logged counter of one shard: an empty header, the shard's id and its clock.
const COUNTER_HEAD: [u8; 26] = [0; 26];

/// A row of a query's result, in the bytes of the native protocol.
pub struct SelectedRow {
    pub token: i64,
    pub partition: Vec<Option<Bytes>>,
    /// The clustering key. It is all null where a partition has only static columns.
    pub clustering: Vec<Option<Bytes>>,
    /// A cell for each of [`LiveTable::columns`].
    pub cells: Vec<SelectedCell>,
    /// The second since 1970 from which the cells' TTLs count.
    pub read_at: i64,
}

/// A column's value with its `WRITETIME` and `TTL`. For a complex column those are lists, or are not selected.
pub struct SelectedCell {
    pub value: Option<Bytes>,
    pub write_time: Option<Bytes>,
    pub ttl: Option<Bytes>,
}

/// Something that CQL does not tell, and that the operator should know was guessed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Guess {
    BareRow,
    CollectionTime,
    ListTtl,
    RowTime,
}

impl Guess {
    pub fn message(self) -> &'static str {
        match self {
            Self::BareRow => {
                "CQL has no write time or TTL for a row with only its key, so it counts as written in 1970"
            }
            Self::CollectionTime => {
                "before Cassandra 5.0, CQL has no write time or TTL for a collection or user type that is not frozen, \
                 so it gets those of its row's oldest value, or counts as written in 1970"
            }
            Self::ListTtl => {
                "the elements of a list expire at different times, and the list gets the last of them"
            }
            Self::RowTime => {
                "a row lacks its time column and gets its write time, or two rows get one timestamp"
            }
        }
    }
}

/// Decodes the rows of queries into batches of changes.
pub struct SelectedDecoder {
    decoder: MutationDecoder,
    /// The guesses since the caller last took them.
    pub guesses: BTreeSet<Guess>,
}

/// A column's whole value, and the elements in it that were written later.
struct Written<'a> {
    column: &'a CqlColumn,
    value: &'a [u8],
    liveness: Option<LivenessInfo>,
    later: Vec<Element<'a>>,
}

/// An element of a complex column, with the path and value that the log gives its cell.
struct Element<'a> {
    path: Vec<u8>,
    value: &'a [u8],
    liveness: LivenessInfo,
}

impl SelectedDecoder {
    pub fn new(precision: Precision) -> Self {
        Self { decoder: MutationDecoder::new(precision), guesses: BTreeSet::new() }
    }

    /// Returns the path at or below which the devices of a row's partition lie.
    pub fn partition_path(&mut self, live: &LiveTable, row: &SelectedRow) -> Result<&str, MutationError> {
        self.decoder.partition_path(&live.table, &key_values(&row.partition))
    }

    /// Adds the static columns of a row's partition to `out`.
    pub fn decode_static(
        &mut self,
        live: &LiveTable,
        row: &SelectedRow,
        out: &mut Batches,
    ) -> Result<(), MutationError> {
        self.decode(live, row, None, out)
    }

    /// Adds a row to `out`, less its static columns.
    pub fn decode_regular(
        &mut self,
        live: &LiveTable,
        row: &SelectedRow,
        out: &mut Batches,
    ) -> Result<(), MutationError> {
        if matches!(row.clustering.first(), Some(None)) {
            return Ok(());
        }
        self.decode(live, row, Some(key_values(&row.clustering)), out)
    }

    /// Adds the row with this clustering key to `out` or, without one, the static row.
    fn decode(
        &mut self,
        live: &LiveTable,
        row: &SelectedRow,
        clustering: Option<KeyValues<'_>>,
        out: &mut Batches,
    ) -> Result<(), MutationError> {
        let is_static = clustering.is_none();
        let mut values = Vec::new();
        for (own, cell) in live.columns.iter().zip(&row.cells).filter(|(own, _)| own.is_static == is_static) {
            values.extend(self.written(&own.column, cell, row.read_at)?);
        }
        if values.is_empty() {
            if is_static {
                return Ok(());
            }
            self.guesses.insert(Guess::BareRow);
        }
        // The row is taken to come from an INSERT, which wrote its oldest value.
        let known = values.iter().filter_map(|written| written.liveness);
        let oldest = known.min_by_key(|liveness| liveness.time).unwrap_or(UNKNOWN);
        let has_counters = values.iter().any(|written| written.column.kind == Type::Counter);
        let counters = Vec::from_iter(values.iter().map(|written| {
            (written.column.kind == Type::Counter).then(|| [&COUNTER_HEAD, written.value].concat())
        }));
        let mut columns = Vec::new();
        for (written, counter) in values.iter().zip(&counters) {
            let value = Some(counter.as_deref().unwrap_or(written.value));
            let whole = Cell { liveness: written.liveness.unwrap_or(oldest), path: &[], value };
            columns.push((written.column, ColumnData::Simple(whole)));
            if !written.later.is_empty() {
                let cells = written.later.iter().map(Element::as_cell).collect();
                columns.push((written.column, ColumnData::Complex { deletion: None, cells }));
            }
        }
        let liveness = (!is_static && !has_counters).then_some(oldest);
        let logged = CqlRow { clustering, liveness, deletion: None, columns };
        self.decoder.decode_row(&live.table, &key_values(&row.partition), &logged, out)?;
        if !std::mem::take(&mut self.decoder.warnings).is_empty() {
            self.guesses.insert(Guess::RowTime);
        }
        Ok(())
    }

    /// Works out when a cell was written. Returns `None` for a null.
    fn written<'a>(
        &mut self,
        column: &'a CqlColumn,
        cell: &'a SelectedCell,
        read_at: i64,
    ) -> Result<Option<Written<'a>>, MutationError> {
        let Some(value) = cell.value.as_deref() else { return Ok(None) };
        let mut written = Written { column, value, liveness: None, later: Vec::new() };
        if !column.is_complex {
            written.liveness = Some(liveness(cell.write_time.as_deref(), cell.ttl.as_deref(), read_at)?);
            return Ok(Some(written));
        }
        let (Some(write_times), Some(ttls)) = (&cell.write_time, &cell.ttl) else {
            self.guesses.insert(Guess::CollectionTime);
            return Ok(Some(written));
        };
        let mut elements = elements(&column.kind, value, [write_times, ttls], read_at)?;
        let each = elements.iter().map(|element| element.liveness);
        if let Type::List(_) = column.kind {
            // Without their ids, a list's elements cannot come by themselves.
            let end = |liveness: &LivenessInfo| liveness.expiry.map_or(u32::MAX, |(_, end)| end);
            let last = each.clone().max_by_key(|liveness| (end(liveness), liveness.time));
            if each.clone().any(|liveness| Some(end(&liveness)) != last.as_ref().map(end)) {
                self.guesses.insert(Guess::ListTtl);
            }
            let time = each.map(|liveness| liveness.time).max();
            written.liveness = last.zip(time).map(|(last, time)| LivenessInfo { time, ..last });
        } else {
            written.liveness = each.min_by_key(|liveness| liveness.time);
            elements.retain(|element| Some(element.liveness) != written.liveness);
            written.later = elements;
        }
        Ok(Some(written))
    }
}

impl Element<'_> {
    fn as_cell(&self) -> Cell<'_> {
        Cell { liveness: self.liveness, path: &self.path, value: Some(self.value) }
    }
}

fn key_values(key: &[Option<Bytes>]) -> KeyValues<'_> {
    key.iter().map(Option::as_deref).collect()
}

/// Reads a `WRITETIME` and a `TTL`. The TTL as it was written is the time from the write to its end, unless
/// the client's write time makes that impossible.
fn liveness(
    write_time: Option<&[u8]>,
    ttl: Option<&[u8]>,
    read_at: i64,
) -> Result<LivenessInfo, MutationError> {
    let time: WriteTime =
        Reader::new(write_time.ok_or_else(|| invalid("a value has no write time"))?).i64()?;
    let Some(ttl) = ttl else { return Ok(LivenessInfo { time, expiry: None }) };
    let left = Reader::new(ttl).u32()?;
    let end = read_at.saturating_add(left.into());
    let whole = u32::try_from(end.saturating_sub(time.div_euclid(1_000_000))).ok();
    let ttl = whole.filter(|whole| (left..=MAX_TTL).contains(whole)).unwrap_or(left);
    Ok(LivenessInfo { time, expiry: Some((ttl, end.try_into().unwrap_or(u32::MAX))) })
}

/// Splits the value of a complex column into its elements. `times` are the lists of `WRITETIME` and `TTL`,
/// with an item for each element, or for each field of a user type.
fn elements<'a>(
    kind: &Type,
    value: &'a [u8],
    times: [&[u8]; 2],
    read_at: i64,
) -> Result<Vec<Element<'a>>, MutationError> {
    let mut value = Reader::new(value);
    let [mut write_times, mut ttls] = times.map(Reader::new);
    let count = write_times.u32()?;
    let is_collection = !matches!(kind, Type::User(_));
    if ttls.u32()? != count || (is_collection && value.u32()? != count) {
        return Err(invalid("a collection and its write times differ in length"));
    }
    let mut elements = Vec::new();
    for number in 0..count {
        let write_time = item(&mut write_times)?;
        let ttl = item(&mut ttls)?;
        let (path, value) = match kind {
            Type::Set(_) => (value.prefixed()?.into(), Some(&[][..])),
            Type::Map(..) => (value.prefixed()?.into(), item(&mut value)?),
            _ => ((number as u16).to_be_bytes().into(), item(&mut value)?),
        };
        if let Some(value) = value {
            elements.push(Element { path, value, liveness: liveness(write_time, ttl, read_at)? });
        }
    }
    Ok(elements)
}

/// Reads an item that has a four-byte length. It is null if that is negative, or if no bytes are left.
fn item<'a>(reader: &mut Reader<'a>) -> Result<Option<&'a [u8]>, MutationError> {
    if reader.rest().is_empty() {
        return Ok(None);
    }
    match usize::try_from(reader.i32()?) {
        Ok(len) => Ok(Some(reader.take(len)?)),
        Err(_) => Ok(None),
    }
}
