//! Queries ranges of devices in slices of a bounded size.
//!
//! A query costs IoTDB some milliseconds however little it finds. So devices with few points are asked for
//! together, and a device with many in several slices.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Client, Device, DeviceId, rows};
use crate::model::{Batches, clock_at};
use crate::net::iotdb::{IotdbError, Model, QueryResult, sql_name, sql_path, sql_tag_is};
use crate::source::HistoryError;

/// The bytes that a point is taken to have, to size the slices for a rate.
const POINT_LEN: usize = 8;
/// The bytes that a row is taken to have, until a result shows them.
const FIRST_ROW_LEN: usize = 1024;
const MAX_ROW_LIMIT: usize = 1 << 18;
/// The factor by which the row limit changes at most, from one slice to the next.
const MAX_LIMIT_STEP: usize = 8;
/// The most ranges in one query.
const MAX_GROUP_LEN: usize = 128;

/// The points of a device from `from` to `to`, with both ends included.
#[derive(Debug, Clone)]
pub struct DeviceRange {
    pub device: Arc<Device>,
    pub from: i64,
    pub to: i64,
}

/// The first point that is yet to be read. It is stored as JSON.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cursor {
    format: u32,
    pub device: DeviceId,
    time: i64,
}

impl Cursor {
    const FORMAT: u32 = 1;

    pub fn read(text: &str) -> Result<Self, HistoryError> {
        let cursor = serde_json::from_str(text).ok().filter(|cursor: &Self| cursor.format == Self::FORMAT);
        cursor
            .ok_or_else(|| HistoryError::lasting("another type of source, or a newer afterwrite, began this backfill; end it with --cancel, and start it again"))
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}

/// Reads ranges in the order of their devices and times.
pub struct RangeReader {
    pending: VecDeque<DeviceRange>,
    /// The number of all ranges, with those that are done.
    total: usize,
    /// The time of the first range's first point, and the share of that range that is done.
    begun: Option<(i64, f64)>,
    /// The bytes that a slice aims at. No further page is fetched once a result has twice as many.
    slice_len: usize,
    row_limit: usize,
    /// How many ranges the next query asks for.
    group_len: usize,
}

impl RangeReader {
    /// The ranges of one device must not overlap. `max_rate` makes a slice last about a second at that rate.
    pub fn new(
        mut ranges: Vec<DeviceRange>,
        cursor: Option<&Cursor>,
        max_slice_len: usize,
        max_rate: Option<u64>,
    ) -> Self {
        ranges.sort_by(|one, other| (&one.device.id, one.from).cmp(&(&other.device.id, other.from)));
        let total = ranges.len();
        if let Some(cursor) = cursor {
            ranges.retain(|range| range.device.id >= cursor.device);
            for range in ranges.iter_mut().take_while(|range| range.device.id == cursor.device) {
                range.from = range.from.max(cursor.time);
            }
        }
        ranges.retain(|range| range.from <= range.to);
        let slice_len =
            max_slice_len.min(max_rate.map_or(usize::MAX, |rate| (rate as usize).saturating_mul(POINT_LEN)));
        let row_limit = slice_len.div_ceil(FIRST_ROW_LEN);
        Self { pending: ranges.into(), total, begun: None, slice_len, row_limit, group_len: 1 }
    }

    /// Returns where to go on, or `None` if all is read.
    pub fn cursor(&self) -> Option<Cursor> {
        let next = self.pending.front()?;
        Some(Cursor { format: Cursor::FORMAT, device: next.device.id.clone(), time: next.from })
    }

    /// Returns the share of the ranges that is read, from 0 to 1.
    pub fn progress(&self) -> f64 {
        if self.pending.is_empty() {
            return 1.0;
        }
        let of_first = self.begun.map_or(0.0, |(_, share)| share);
        ((self.total - self.pending.len()) as f64 + of_first) / self.total as f64
    }

    /// Opens the session that the next slice needs.
    pub fn connect(&self, client: &mut Client) -> Result<(), HistoryError> {
        self.pending.front().map_or(Ok(()), |next| client.connect(next.device.model()))
    }

    /// Queries the next slice into `out`, which must be empty. Returns whether its devices are read to their end.
    pub fn read(&mut self, client: &mut Client, out: &mut Batches) -> Result<bool, HistoryError> {
        loop {
            let group = self.next_group();
            let Some(first) = group.first() else { return Ok(true) };
            let result = match query(client, &group, self.row_limit, 2 * self.slice_len) {
                Ok(result) => result,
                Err(IotdbError::ReplyTooLong) if self.row_limit > 1 => {
                    self.row_limit = self.row_limit.div_ceil(MAX_LIMIT_STEP);
                    continue;
                }
                // One query cannot have devices whose measurements share a name and differ in type.
                Err(IotdbError::Failed(_)) if group.len() > 1 => {
                    self.group_len = 1;
                    continue;
                }
                Err(error) => return Err(client.explain(&error)),
            };
            let read = rows::to_batches(&result, &group, out).map_err(|error| client.explain(&error))?;
            let is_cut = result.has_more || read.rows >= self.row_limit;
            self.adapt(&result, read.rows, is_cut, group.len());
            if is_cut && group.len() > 1 {
                out.clear();
                continue;
            }
            match read.times {
                Some((first_time, last_time)) if is_cut && last_time < first.to => {
                    self.advance_first(first_time, last_time, client);
                    return Ok(false);
                }
                _ => {
                    self.pending.drain(..group.len());
                    self.begun = None;
                    let last = group.last().unwrap_or(first);
                    return Ok(self.pending.front().is_none_or(|next| next.device.id != last.device.id));
                }
            }
        }
    }

    /// Returns the next ranges that one query can ask for: those in one table, or in the tree.
    fn next_group(&self) -> Vec<DeviceRange> {
        let mut group: Vec<DeviceRange> = Vec::new();
        for range in self.pending.iter().take(self.group_len) {
            let fits = group.last().is_none_or(|last| {
                let table_of = |range: &DeviceRange| range.device.table_columns.as_ref().map(Arc::as_ptr);
                table_of(last) == table_of(range)
            });
            if !fits {
                break;
            }
            group.push(range.clone());
        }
        group
    }

    /// Sets the row limit and the number of ranges for the next query, by the size of this result.
    fn adapt(&mut self, result: &QueryResult, rows: usize, is_cut: bool, group_len: usize) {
        if rows > 0 {
            let fitting = self.slice_len / result.len().div_ceil(rows).max(1);
            self.row_limit = fitting.clamp(1, MAX_ROW_LIMIT.min(self.row_limit * MAX_LIMIT_STEP));
        }
        if is_cut {
            self.group_len = group_len.div_ceil(2);
        } else if self.begun.is_none() && rows < self.row_limit / 4 {
            self.group_len = MAX_GROUP_LEN.min(2 * self.group_len);
        }
    }

    /// Moves the first range past `last_time`.
    fn advance_first(&mut self, first_time: i64, last_time: i64, client: &Client) {
        let Some(range) = self.pending.front_mut() else { return };
        range.from = last_time + 1;
        let start = self.begun.map_or(first_time, |(start, _)| start);
        let end = range.to.min(client.access.precision.of_clock(clock_at(SystemTime::now())));
        let share = (last_time as f64 - start as f64) / (end as f64 - start as f64).max(1.0);
        self.begun = Some((start, share.min(1.0)));
    }
}

/// Splits a group into the ranges of each device.
pub(super) fn by_device(group: &[DeviceRange]) -> impl Iterator<Item = &[DeviceRange]> {
    group.chunk_by(|one, next| one.device.id == next.device.id)
}

/// Queries a group of ranges, and fetches pages until the result ends or has `max_len` bytes.
fn query(
    client: &mut Client,
    group: &[DeviceRange],
    row_limit: usize,
    max_len: usize,
) -> Result<QueryResult, IotdbError> {
    let model = group.first().map_or(Model::Tree, |first| first.device.model());
    let sql = statement(group, row_limit);
    client.run(model, async |session| {
        let mut result = session.query(&sql, row_limit).await?;
        while result.has_more && (result.len() < max_len || result.blocks.len() < 2) {
            session.fetch(&mut result).await?;
        }
        session.close(&result).await?;
        Ok(result)
    })
}

/// Spells the query for a group, over the span that covers all of its ranges.
fn statement(group: &[DeviceRange], row_limit: usize) -> String {
    let from = group.iter().map(|range| range.from).min().unwrap_or_default();
    let to = group.iter().map(|range| range.to).max().unwrap_or_default();
    let devices = by_device(group).filter_map(|ranges| Some(&*ranges.first()?.device));
    let first = group.first().map(|first| (&first.device.id, &first.device.table_columns));
    let Some((DeviceId::Table { database, table, .. }, Some(columns))) = first else {
        let paths = Vec::from_iter(devices.map(|device| sql_path(&device.path))).join(", ");
        let alignment = if by_device(group).count() > 1 { " ALIGN BY DEVICE" } else { "" };
        return format!(
            "SELECT * FROM {paths} WHERE time >= {from} AND time <= {to} LIMIT {row_limit}{alignment}"
        );
    };
    let time = sql_name(&columns.time);
    let mut condition = format!("{time} >= {from} AND {time} <= {to}");
    if !columns.tags.is_empty() {
        let is_device = |device: &Device| {
            Vec::from_iter(device.tags().map(|(tag, value)| sql_tag_is(tag, value))).join(" AND ")
        };
        condition += &format!(" AND (({}))", Vec::from_iter(devices.map(is_device)).join(") OR ("));
    }
    let order =
        Vec::from_iter(columns.tags.iter().chain([&columns.time]).map(|name| sql_name(name))).join(", ");
    format!(
        "SELECT * FROM {}.{} WHERE {condition} ORDER BY {order} LIMIT {row_limit}",
        sql_name(database),
        sql_name(table)
    )
}
