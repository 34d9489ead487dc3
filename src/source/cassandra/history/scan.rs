//! Reads one slice of a table, from one place to the next.
//!
//! A page of the token ring gives the partitions that it holds whole. A partition that fills a page is read by
//! itself, since only then can Cassandra resume within it, or reverse its order.

use bytes::Bytes;
use jiff::Timestamp;

use super::cursor::{Place, Serialized};
use super::node::{Node, ReadError, is_wanted};
use super::select::{Fields, Select, TableQueries};
use crate::model::Batches;
use crate::source::HistoryQuery;
use crate::source::cassandra::log::{MutationError, SelectedDecoder, SelectedRow};

/// What a field adds to a batch besides its own bytes, roughly.
const FIELD_LEN: usize = 40;
const FIRST_ROWS: usize = 32;
/// The fewest rows to ask for. With one, a page could never show that a partition has ended.
const MIN_ROWS: usize = 2;
const MAX_ROWS: usize = 5000;

/// The number of rows that a query asks for. It follows the size of the rows.
pub struct RowLimit {
    rows: usize,
    max: usize,
}

impl RowLimit {
    /// Creates a limit that starts low. A page has about a second's points at most, so that `max_rate` is
    /// kept without long bursts.
    pub fn new(table: &TableQueries, max_rate: Option<u64>) -> Self {
        let points = max_rate.and_then(|rate| usize::try_from(rate).ok()).unwrap_or(usize::MAX);
        let max = (points / table.live.columns.len().max(1)).clamp(MIN_ROWS, MAX_ROWS);
        Self { rows: FIRST_ROWS.min(max), max }
    }

    /// Adjusts the limit after a page of so many rows and bytes, so that the next has half of `max_len`
    /// bytes.
    fn follow(&mut self, rows: usize, len: usize, max_len: usize) {
        if let Some(fitting) = rows.saturating_mul(max_len / 2).checked_div(len) {
            self.rows = fitting.min(self.rows * 4).clamp(MIN_ROWS, self.max);
        }
    }

    /// Asks for fewer rows after a failure, which may have come from a limit on time or tombstones.
    pub fn lower(&mut self) {
        self.rows = (self.rows / 4).max(MIN_ROWS);
    }
}

/// The first rows of a query.
struct Page {
    rows: Vec<SelectedRow>,
    /// Whether further rows may follow.
    has_more: bool,
}

/// All that one step through a table needs.
pub struct Scan<'a> {
    pub node: &'a Node,
    pub table: &'a TableQueries,
    pub query: &'a HistoryQuery,
    pub limit: &'a mut RowLimit,
    pub decoder: &'a mut SelectedDecoder,
    /// Takes the changes, also those outside the query's span.
    pub out: &'a mut Batches,
}

impl From<MutationError> for ReadError {
    fn from(error: MutationError) -> Self {
        Self::Mismatch(error.to_string())
    }
}

impl Scan<'_> {
    /// Reads from a place on. Returns the next place, or `None` at the table's end.
    pub async fn step(&mut self, place: &Place) -> Result<Option<Place>, ReadError> {
        match place {
            Place::After(token) => self.read_partitions(*token).await,
            Place::Partition { token, key } => self.begin_partition(*token, key).await.map(Some),
            Place::Rows { token, key, after } => self.read_rows(*token, key, after).await.map(Some),
        }
    }

    /// Reads the partitions after a token that one page holds whole.
    async fn read_partitions(&mut self, token: i64) -> Result<Option<Place>, ReadError> {
        let Page { mut rows, has_more } =
            self.page(self.table.rows_after_token(token, self.limit.rows)).await?;
        if has_more && let Some(unfinished) = rows.last().map(|row| row.token) {
            rows.retain(|row| row.token != unfinished);
            if rows.is_empty() {
                return self.next_partition(unfinished, &[]).await.map(Some);
            }
        }
        for partition in rows.chunk_by_mut(|a, b| a.partition == b.partition) {
            if self.table.is_reversed {
                partition.reverse();
            }
            if let Some(first) = partition.first() {
                self.decoder.decode_static(&self.table.live, first, self.out)?;
            }
            for row in partition {
                self.decoder.decode_regular(&self.table.live, row, self.out)?;
            }
        }
        Ok(rows.last().filter(|_| has_more).map(|row| Place::After(row.token)))
    }

    /// Returns the place of the token's next partition after the key `done`, or else the place after the token.
    async fn next_partition(&self, token: i64, done: &[Serialized]) -> Result<Place, ReadError> {
        let rows = self.node.select(self.table, self.table.keys_of_token(token)).await?;
        let keys = rows.iter().map(|key| serialized(key)).collect::<Result<Vec<_>, _>>()?;
        let next = keys.into_iter().filter(|key| key.as_slice() > done).min();
        Ok(next.map_or(Place::After(token), |key| Place::Partition { token, key }))
    }

    /// Reads a partition's static columns, or passes over a partition that is not wanted.
    async fn begin_partition(&mut self, token: i64, key: &[Serialized]) -> Result<Place, ReadError> {
        let live = &self.table.live;
        let page = self.page(self.table.rows_of_partition(key, &[], 1)).await?;
        match page.rows.first() {
            Some(row) if is_wanted(self.query, self.decoder.partition_path(live, row)?) => {
                self.decoder.decode_static(live, row, self.out)?;
                Ok(Place::Rows {
                    token,
                    key: key.into(),
                    after: Vec::from_iter(self.table.before_span.clone()),
                })
            }
            _ => self.next_partition(token, key).await,
        }
    }

    /// Reads a page of a partition's rows.
    async fn read_rows(
        &mut self,
        token: i64,
        key: &[Serialized],
        after: &[Serialized],
    ) -> Result<Place, ReadError> {
        let page = self.page(self.table.rows_of_partition(key, after, self.limit.rows)).await?;
        for row in &page.rows {
            self.decoder.decode_regular(&self.table.live, row, self.out)?;
        }
        let after = match page.rows.last() {
            Some(last) if page.has_more => serialized(&last.clustering)?,
            _ => after.split_last().map_or(Vec::new(), |(_, shared)| shared.into()),
        };
        if after.is_empty() {
            return self.next_partition(token, key).await;
        }
        Ok(Place::Rows { token, key: key.into(), after })
    }

    /// Runs a query for rows, and keeps those that fit a slice by an estimate, but at least one.
    async fn page(&mut self, select: Select) -> Result<Page, ReadError> {
        let read_at = Timestamp::now().as_second();
        let selected = self.node.select(self.table, select).await?;
        let mut page = Page { rows: Vec::new(), has_more: selected.len() >= self.limit.rows };
        let mut len = 0;
        for fields in selected {
            if len > self.query.max_slice_len {
                page.has_more = true;
                break;
            }
            len += estimated_len(&fields);
            let row = self.table.split(fields, read_at);
            page.rows.push(row.ok_or_else(|| ReadError::Mismatch("a row lacks a field".into()))?);
        }
        self.limit.follow(page.rows.len(), len, self.query.max_slice_len);
        Ok(page)
    }
}

fn estimated_len(fields: &Fields) -> usize {
    fields.iter().map(|field| FIELD_LEN + field.as_ref().map_or(0, Bytes::len)).sum()
}

/// Copies the values of a key.
fn serialized(key: &[Option<Bytes>]) -> Result<Vec<Serialized>, ReadError> {
    let values = key.iter().map(|value| Some(Serialized(value.as_deref()?.into())));
    values.collect::<Option<_>>().ok_or_else(|| ReadError::Mismatch("a key has a null".into()))
}
