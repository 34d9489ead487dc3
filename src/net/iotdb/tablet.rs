//! Encodes a tablet, the columnar form in which IoTDB takes writes.

use super::thrift::Thrift;
use crate::model::{DataType, Value};

/// The categories of a table's columns.
const TAG: u8 = 0;
const FIELD: u8 = 1;

/// Rows of one device, or of one table. Each device's rows must be in time order.
#[derive(Debug, Clone)]
pub struct Tablet<'a> {
    /// The device's path, or the table's name.
    pub name: String,
    pub is_aligned: bool,
    pub times: Vec<i64>,
    pub columns: Vec<TabletColumn<'a>>,
}

/// One column of a tablet, with a cell for each time.
#[derive(Debug, Clone)]
pub struct TabletColumn<'a> {
    pub name: String,
    /// One of IoTDB's own types, which all values must have.
    pub data_type: DataType,
    pub is_tag: bool,
    pub cells: Vec<Option<Value<'a>>>,
}

impl Tablet<'_> {
    /// Returns fields 2 to 8 of `insertTablet`. `insertTablets` has a list in each of them.
    pub(super) fn fields(&self) -> [Thrift<'_>; 7] {
        [
            self.name.as_str().into(),
            Thrift::list(self.columns.iter().map(|column| column.name.as_str())),
            self.values().into(),
            Vec::from_iter(self.times.iter().flat_map(|time| time.to_be_bytes())).into(),
            Thrift::list(self.columns.iter().map(|column| Thrift::I32(column.data_type as i32))),
            Thrift::I32(self.times.len() as i32),
            Thrift::Bool(self.is_aligned),
        ]
    }

    /// Returns fields 2 to 5 of `insertRecords` for one row: its device, its names, its typed values and its time.
    pub(super) fn record(&self, row: usize, time: i64) -> [Thrift<'_>; 4] {
        let mut names = Vec::new();
        let mut values = Vec::new();
        for column in &self.columns {
            let Some(Some(value)) = column.cells.get(row) else { continue };
            names.push(column.name.as_str());
            values.push(column.data_type as u8);
            if column.data_type.width().is_none() {
                values.extend((value.heap_len() as u32).to_be_bytes());
            }
            value.encode(&mut values);
        }
        [self.name.as_str().into(), Thrift::list(names), values.into(), Thrift::I64(time)]
    }

    /// Returns the category of each column, for a table.
    pub(super) fn categories(&self) -> Thrift<'_> {
        Thrift::list(self.columns.iter().map(|column| Thrift::Byte(if column.is_tag { TAG } else { FIELD })))
    }

    /// Encodes the values column by column, with a placeholder for each null, and then the bitmaps of nulls.
    fn values(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.columns.len() * (8 * self.times.len() + 1));
        for column in &self.columns {
            let width = column.data_type.width();
            for cell in &column.cells {
                if width.is_none() {
                    out.extend((cell.as_ref().map_or(0, Value::heap_len) as u32).to_be_bytes());
                }
                match cell {
                    Some(value) => value.encode(&mut out),
                    None => out.resize(out.len() + width.unwrap_or(0), 0),
                }
            }
        }
        for column in &self.columns {
            let has_nulls = column.cells.iter().any(Option::is_none);
            out.push(has_nulls.into());
            if has_nulls {
                let end = out.len() + self.times.len() / 8 + 1;
                for cells in column.cells.chunks(8) {
                    out.push(cells.iter().rfold(0, |bits, cell| bits << 1 | u8::from(cell.is_none())));
                }
                // IoTDB's bitmap has one byte more if the number of rows is a multiple of eight.
                out.resize(end, 0);
            }
        }
        out
    }
}
