//! The `cassandra` source's settings.

use std::any::Any;

use schemars::JsonSchema;
use serde::Deserialize;

use super::CassandraSource;
use super::history::TableHistory;
use super::log::ColumnName;
use crate::model::Precision;
use crate::net::cql::Nodes;
use crate::setting::table::Table;
use crate::setting::{self, FilePath, Invalid, Period};
use crate::source::{History, HistoryQuery, LogStart, Source, SourceConfig};

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    #[serde(skip)]
    pub nodes: Nodes,
    /// The node's `cdc_raw` folder. afterwrite needs to read it, and to delete in it unless `release` is
    /// `false`.
    pub(super) dir: FilePath,
    // Unlike a WAL, the folder holds only what nobody has read, and skipping a segment deletes it.
    /// Where the first run begins. `beginning`, the default, forwards what is in `dir` already, and `end`
    /// deletes that unread. `history` is `beginning`, and also reads what the tables hold.
    #[serde(default = "beginning", deserialize_with = "setting::any_case")]
    pub(super) start: LogStart,
    /// The unit of the timestamps in points: `ms`, `us` or `ns`. The default is `ms`.
    #[serde(default, deserialize_with = "setting::any_case")]
    pub precision: Precision,
    /// For each table at most one `keyspace.table.column` that gives its points' time: a `timestamp`,
    /// `timeuuid` or `date`, or a `bigint` or `int` in the unit of `precision`. Other points have their write
    /// time.
    #[serde(default, deserialize_with = "setting::list")]
    pub(super) time_columns: Vec<ColumnName>,
    /// Whether to delete each segment once it is in the journal. The default is `true`. With `false`
    /// something else must delete them, since Cassandra refuses writes once `cdc_raw` is full.
    #[serde(default = "yes")]
    pub(super) release: bool,
    /// How often the folder is listed, besides being watched for changes. The default is `500ms`.
    #[serde(default = "half_a_second")]
    pub rescan_interval: Period,
    /// The most points a second that history and backfills read from the tables. By default there is no
    /// limit.
    pub(super) max_query_rate: Option<u64>,
}

fn beginning() -> LogStart {
    LogStart::Beginning
}

fn yes() -> bool {
    true
}

fn half_a_second() -> Period {
    Period::millis(500)
}

impl Settings {
    pub fn read(table: Table) -> Result<Self, Invalid> {
        let (nodes, mut settings): (Nodes, Self) = Nodes::read_with(table)?;
        settings.nodes = nodes;
        settings.validate()?;
        Ok(settings)
    }

    fn validate(&self) -> Result<(), Invalid> {
        let mut tables = std::collections::BTreeSet::new();
        for column in &self.time_columns {
            if !tables.insert((&column.keyspace, &column.table)) {
                return Err(Invalid::new(
                    "time_columns",
                    format!("names two columns of {}; a table can have only one", column.table),
                ));
            }
        }
        if self.max_query_rate == Some(0) {
            return Err(Invalid::new("max_query_rate", "must be at least 1"));
        }
        self.rescan_interval.positive("rescan_interval")?;
        self.nodes.validate()
    }

    /// Whether the last name in the folder's path contains `part`, in any letter case.
    pub(super) fn dir_is_named(&self, part: &str) -> bool {
        self.dir.file_name().is_some_and(|name| name.to_string_lossy().to_lowercase().contains(part))
    }
}

impl SourceConfig for Settings {
    fn prepare(&self) -> Result<Box<dyn Source>, Invalid> {
        self.nodes.check_files()?;
        Ok(Box::new(CassandraSource(self.clone())))
    }

    fn stated_precision(&self) -> Precision {
        self.precision
    }

    fn history(&self, query: HistoryQuery) -> Result<Box<dyn History>, String> {
        Ok(Box::new(TableHistory::new(self.clone(), query)?))
    }

    fn max_query_rate(&self) -> Option<u64> {
        self.max_query_rate
    }

    fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.dir_is_named("commitlog") && !self.dir_is_named("cdc") {
            warnings.push(
                "`dir` seems to be the commit log's own folder, where nothing is read; name cdc_raw".into(),
            );
        }
        warnings
    }

    fn conflict(&self, _: &str, other: &dyn Any, _: &str) -> Option<&'static str> {
        let other: &Self = other.downcast_ref()?;
        (self.dir == other.dir && (self.release || other.release))
            .then_some("have the same `dir`, so one deletes segments that the other has not read")
    }
}
