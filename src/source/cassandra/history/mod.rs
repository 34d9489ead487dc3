//! Reads what the tables with CDC hold now, one after another, by ranges of tokens.
//!
//! `node` asks Cassandra, `select` writes the queries, `scan` steps through a table, and `cursor` says where to
//! go on. The rows are decoded by `log`.

mod cursor;
mod node;
mod scan;
mod select;

use std::collections::BTreeSet;

use tokio::runtime::Handle;
use tracing::warn;
use uuid::Uuid;

use super::Settings;
use super::log::{Guess, SelectedDecoder};
use crate::model::Batches;
use crate::source::{History, HistoryError, HistoryQuery, Slice};
use cursor::{Cursor, Place};
use node::{Node, ReadError};
use scan::{RowLimit, Scan};
use select::TableQueries;

const SCATTERED: &str =
    "a table's time column is in its partition key, so its series do not come in time order";

/// The history of a `cassandra` source.
pub struct TableHistory {
    settings: Settings,
    query: HistoryQuery,
    /// The session and the schema. A failure drops them, so that the next try gets both anew.
    node: Option<Node>,
    /// Whether the schema was read after the last slice.
    is_schema_fresh: bool,
    /// Where the next slice begins, or `None` before the first.
    cursor: Option<Cursor>,
    /// The row limit of the table with this id.
    limit: Option<(Uuid, RowLimit)>,
    decoder: SelectedDecoder,
    /// The warnings that were logged already, each with its table's id.
    warned: BTreeSet<(Uuid, &'static str)>,
}

impl TableHistory {
    pub fn new(settings: Settings, query: HistoryQuery) -> Result<Self, String> {
        Ok(Self {
            cursor: query.cursor.as_deref().map(Cursor::parse).transpose()?,
            decoder: SelectedDecoder::new(settings.precision),
            settings,
            query,
            node: None,
            is_schema_fresh: false,
            limit: None,
            warned: BTreeSet::new(),
        })
    }

    /// Takes the session out of `self`, or opens one.
    fn take_node(&mut self) -> Result<Node, HistoryError> {
        if let Some(node) = self.node.take() {
            return Ok(node);
        }
        self.is_schema_fresh = true;
        let connecting = Node::connect(&self.settings, &self.query);
        Handle::current().block_on(self.query.stop.run_until_cancelled(connecting)).ok_or_else(stopped)?
    }

    /// Reads the slice at the cursor, and moves the cursor past it.
    fn read_slice(&mut self, node: &Node, out: &mut Batches) -> Result<Slice, HistoryError> {
        let precision = self.settings.precision;
        let end = Slice { cursor: None, ends_devices: true, progress: 1.0, precision };
        let is_done = |table: &TableQueries| {
            self.cursor.as_ref().is_some_and(|cursor| table.live.table.path < cursor.path)
        };
        let number = node.tables.partition_point(is_done);
        let Some(table) = node.tables.get(number) else { return Ok(end) };
        let (cursor, ends_devices, tables_done) = match self.step(node, table, out)? {
            Some(place) => {
                let ends_devices = table.ends_devices(&place);
                let share = place.share();
                (cursor_at(table, place), ends_devices, number as f64 + share)
            }
            None => {
                let Some(next) = node.tables.get(number + 1) else { return Ok(end) };
                (cursor_at(next, Place::START), true, (number + 1) as f64)
            }
        };
        let text = cursor.text();
        self.cursor = Some(cursor);
        Ok(Slice {
            cursor: Some(text),
            ends_devices,
            progress: tables_done / node.tables.len() as f64,
            precision,
        })
    }

    /// Returns where reading goes on in a table. A table that was created anew begins anew, and so does a
    /// partition whose order has changed with `time_columns`.
    fn place_in(&self, table: &TableQueries) -> Place {
        let Some(cursor) = self.cursor.as_ref().filter(|cursor| cursor.id == table.live.id) else {
            return Place::START;
        };
        match cursor.place.clone() {
            Place::Rows { token, key, .. } if cursor.is_reversed != table.is_reversed => {
                Place::Partition { token, key }
            }
            place => place,
        }
    }

    /// Adds the points of one step through a table to `out`, which a failure leaves untouched.
    fn step(
        &mut self,
        node: &Node,
        table: &TableQueries,
        out: &mut Batches,
    ) -> Result<Option<Place>, HistoryError> {
        let place = self.place_in(table);
        self.limit.take_if(|(id, _)| *id != table.live.id);
        let (_, limit) = self
            .limit
            .get_or_insert_with(|| (table.live.id, RowLimit::new(table, self.settings.max_query_rate)));
        let mut decoded = Batches::default();
        let mut scan =
            Scan { node, table, query: &self.query, limit, decoder: &mut self.decoder, out: &mut decoded };
        let outcome = Handle::current().block_on(self.query.stop.run_until_cancelled(scan.step(&place)));
        let next = outcome.ok_or_else(stopped)?.map_err(|error| {
            limit.lower();
            match error {
                ReadError::Mismatch(cause) => HistoryError {
                    message: format!("cannot read {}: {cause}", table.name),
                    may_pass: !self.is_schema_fresh,
                },
                ReadError::Other(error) => error,
            }
        })?;
        for batch in decoded.iter() {
            // A batch of changes has one timestamp.
            if batch.times().all(|time| self.query.nanos.contains(&self.settings.precision.nanos(time))) {
                out.push(&batch);
            }
        }
        self.log_warnings(table);
        Ok(next)
    }

    /// Logs what could not be read as the log has it, once for each table.
    fn log_warnings(&mut self, table: &TableQueries) {
        let guesses = std::mem::take(&mut self.decoder.guesses).into_iter().map(Guess::message);
        for message in guesses.chain(table.is_scattered().then_some(SCATTERED)) {
            if self.warned.insert((table.live.id, message)) {
                warn!(path = table.live.table.path, "{message}");
            }
        }
    }
}

impl History for TableHistory {
    fn prepare(&mut self) -> Result<(), HistoryError> {
        self.node = Some(self.take_node()?);
        Ok(())
    }

    fn read(&mut self, out: &mut Batches) -> Result<Slice, HistoryError> {
        let node = self.take_node()?;
        let slice = self.read_slice(&node, out)?;
        self.node = Some(node);
        self.is_schema_fresh = false;
        Ok(slice)
    }
}

fn cursor_at(table: &TableQueries, place: Place) -> Cursor {
    Cursor { path: table.live.table.path.clone(), id: table.live.id, is_reversed: table.is_reversed, place }
}

fn stopped() -> HistoryError {
    HistoryError::passing("stopped")
}
