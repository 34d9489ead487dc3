//! Turns a query's result into batches, as the WAL would have given them.

use std::ops::Range;

use super::reader::by_device;
use super::{DeviceId, DeviceRange};
use crate::model::{Batches, path};
use crate::net::iotdb::{IotdbError, QueryResult, ResultBlock, Status, TableColumns};

/// The extent of a query's result.
#[derive(Default)]
pub struct RowsRead {
    pub rows: usize,
    /// The times of the result's first and last row.
    pub times: Option<(i64, i64)>,
}

/// What each of a result's columns is for, by its number.
struct Roles {
    /// The time column. `None` if the times are the block's own.
    time: Option<usize>,
    /// The columns that tell devices apart: a table's tags, or the device's path. One tree device has none.
    keys: Vec<usize>,
    /// The measurements, each with its name as a node.
    fields: Vec<(usize, String)>,
}

/// Adds the rows that lie within the group's ranges to `out`.
pub fn to_batches(
    result: &QueryResult,
    group: &[DeviceRange],
    out: &mut Batches,
) -> Result<RowsRead, IotdbError> {
    let mut read = RowsRead::default();
    let Some(first) = group.first().filter(|_| !result.blocks.is_empty()) else { return Ok(read) };
    let has_many_devices = by_device(group).count() > 1;
    let roles = match &first.device.table_columns {
        Some(columns) => Roles::of_table(result, columns)?,
        None => Roles::of_tree(result, has_many_devices),
    };
    for block in &result.blocks {
        let block = result.decode(block)?;
        let times = roles.times(&block)?;
        read.rows += times.len();
        if let Some((first_time, last_time)) = times.first().zip(times.last()) {
            read.times = Some((read.times.map_or(*first_time, |(earlier, _)| earlier), *last_time));
        }
        let mut start = 0;
        for end in 1..=times.len() {
            if end < times.len() && roles.key(&block, end).eq(roles.key(&block, start)) {
                continue;
            }
            let ranges = if has_many_devices { roles.find(group, &block, start)? } else { group };
            let of_device = times.get(start..end).unwrap_or_default();
            for range in ranges {
                let within = start + of_device.partition_point(|time| *time < range.from)
                    ..start + of_device.partition_point(|time| *time <= range.to);
                roles.write(range, result, &block, &times, within, out);
            }
            start = end;
        }
    }
    Ok(read)
}

impl Roles {
    /// Finds the roles in a result of the tree model. A result of several devices has the device first. That
    /// of one device names its columns by whole paths.
    fn of_tree(result: &QueryResult, has_many_devices: bool) -> Self {
        let keys = if has_many_devices { vec![0] } else { Vec::new() };
        let columns = result.columns.iter().enumerate().skip(keys.len());
        let fields =
            columns.map(|(number, column)| (number, path::split_last(&column.name).1.into())).collect();
        Self { time: None, keys, fields }
    }

    fn of_table(result: &QueryResult, table: &TableColumns) -> Result<Self, IotdbError> {
        // After a tag has been added, the query would mix up devices. No code of IoTDB's stands for that.
        let altered = || {
            IotdbError::Failed(vec![Status { code: 0, message: "the table was altered meanwhile".into() }])
        };
        if result.columns.len() != 1 + table.tags_and_attributes.len() + table.fields.len() {
            return Err(altered());
        }
        let find = |name: &String| {
            result
                .columns
                .iter()
                .position(|column| column.name.eq_ignore_ascii_case(name))
                .ok_or_else(altered)
        };
        let mut fields = Vec::new();
        for name in &table.fields {
            fields.push((find(name)?, path::quote(name).into_owned()));
        }
        Ok(Self {
            time: Some(find(&table.time)?),
            keys: table.tags.iter().map(find).collect::<Result<_, _>>()?,
            fields,
        })
    }

    fn times(&self, block: &ResultBlock<'_>) -> Result<Vec<i64>, IotdbError> {
        let cells = self.time.and_then(|column| block.columns.get(column)).unwrap_or(&block.times);
        let times: Option<Vec<i64>> =
            cells.iter().map(|cell| Some(i64::from_be_bytes((*cell)?.try_into().ok()?))).collect();
        times.ok_or_else(|| IotdbError::malformed("a row has no time"))
    }

    /// Iterates over a row's cells in the key columns.
    fn key<'a>(&'a self, block: &'a ResultBlock<'_>, row: usize) -> impl Iterator<Item = Option<&'a [u8]>> {
        self.keys.iter().map(move |column| *block.columns.get(*column)?.get(row)?)
    }

    /// Finds the ranges of the device that a row belongs to.
    fn find<'g>(
        &self,
        group: &'g [DeviceRange],
        block: &ResultBlock<'_>,
        row: usize,
    ) -> Result<&'g [DeviceRange], IotdbError> {
        let found = if self.time.is_some() {
            let tags =
                |range: &'g DeviceRange| range.device.tags().map(|(_, value)| value.map(str::as_bytes));
            by_device(group)
                .find(|ranges| ranges.first().is_some_and(|range| tags(range).eq(self.key(block, row))))
        } else {
            let path = String::from_utf8_lossy(self.key(block, row).next().flatten().unwrap_or_default());
            let id = DeviceId::of_tree(&path);
            by_device(group).find(|ranges| ranges.first().is_some_and(|range| range.device.id == id))
        };
        found.ok_or_else(|| IotdbError::malformed("it has a device that was not asked for"))
    }

    /// Adds some rows of one device as a batch, less the columns in which they are all null.
    fn write(
        &self,
        range: &DeviceRange,
        result: &QueryResult,
        block: &ResultBlock<'_>,
        times: &[i64],
        rows: Range<usize>,
        out: &mut Batches,
    ) {
        let mut columns = Vec::new();
        for (number, name) in &self.fields {
            let cells =
                block.columns.get(*number).and_then(|cells| cells.get(rows.clone())).unwrap_or_default();
            if let Some(column) = result.columns.get(*number)
                && cells.iter().any(Option::is_some)
            {
                columns.push((name, column.data_type, cells));
            }
        }
        if columns.is_empty() {
            return;
        }
        let mut tags = Vec::new();
        let layout = range.device.layout(&mut tags);
        let times = times.get(rows).unwrap_or_default().iter().copied();
        let mut batch =
            out.begin_in(layout, &range.device.path, columns.iter().map(|(name, ..)| name), times);
        let mut values = Vec::new();
        for (_, data_type, cells) in columns {
            let Some(width) = data_type.width() else {
                batch.varying(data_type, cells.iter().copied());
                continue;
            };
            values.clear();
            for cell in cells {
                match cell {
                    Some(bytes) => values.extend_from_slice(bytes),
                    None => values.resize(values.len() + width, 0),
                }
            }
            batch.fixed(data_type, cells.iter().map(Option::is_none), &values);
        }
    }
}
