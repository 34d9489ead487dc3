//! Reads what IoTDB holds, by queries on its native port.
//!
//! `client` has the sessions. `catalog` lists devices, after `grants` has checked that the login may read them.
//! `reader` queries the devices in slices, whose results `rows` turns into batches. Backfills use all this as a
//! [`History`], and so does the healing of gaps.

mod catalog;
mod client;
mod grants;
mod reader;
mod rows;

use std::collections::BTreeSet;

pub use catalog::{Device, DeviceId, find_devices};
pub use client::{Access, Client};
pub use grants::check_login;
pub use reader::{Cursor, DeviceRange, RangeReader};

use crate::model::Batches;
use crate::source::{History, HistoryError, HistoryQuery, Slice};

/// The history of one IoTDB, with all its DataNodes.
pub struct IotdbHistory {
    client: Client,
    query: HistoryQuery,
    /// The table databases that have data files here. One of them that the login cannot see is an error.
    known_databases: BTreeSet<String>,
    /// The reader of the devices' ranges. `None` until the devices are listed.
    reader: Option<RangeReader>,
}

impl IotdbHistory {
    pub fn new(access: Access, known_databases: BTreeSet<String>, query: HistoryQuery) -> Self {
        Self { client: Client::new(access, query.stop.clone()), query, known_databases, reader: None }
    }

    /// Lists the devices, and returns a reader that begins at the query's cursor.
    fn open_reader(&mut self) -> Result<RangeReader, HistoryError> {
        let cursor = self.query.cursor.as_deref().map(Cursor::read).transpose()?;
        let precision = self.client.access.precision;
        // Both ends are rounded up, since the query's end is not included.
        let round_up = |nanos: i128| precision.of_nanos(nanos.saturating_add(precision.nanos(1) - 1));
        let from = round_up(self.query.nanos.start);
        let to = match round_up(self.query.nanos.end) {
            i64::MAX => i64::MAX,
            end => end.saturating_sub(1),
        };
        let devices = catalog::list_devices(&mut self.client, &self.query.paths, &self.known_databases)?;
        let ranges = devices.into_iter().map(|device| DeviceRange { device: device.into(), from, to });
        Ok(RangeReader::new(
            ranges.collect(),
            cursor.as_ref(),
            self.query.max_slice_len,
            self.client.access.max_rate,
        ))
    }
}

impl History for IotdbHistory {
    fn prepare(&mut self) -> Result<(), HistoryError> {
        if self.reader.is_none() {
            self.reader = Some(self.open_reader()?);
        }
        self.reader.as_ref().map_or(Ok(()), |reader| reader.connect(&mut self.client))
    }

    fn read(&mut self, out: &mut Batches) -> Result<Slice, HistoryError> {
        // After an error the devices are listed again, since a table may have been dropped or altered.
        let mut reader = self.reader.take().ok_or_else(|| HistoryError::passing("no devices are listed"))?;
        let ends_devices = reader.read(&mut self.client, out)?;
        self.query.cursor = reader.cursor().map(|cursor| cursor.to_string());
        let slice = Slice {
            cursor: self.query.cursor.clone(),
            ends_devices,
            progress: reader.progress(),
            precision: self.client.access.precision,
        };
        self.reader = Some(reader);
        Ok(slice)
    }
}
