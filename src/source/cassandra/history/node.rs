//! Asks a node for its tables and their rows, and says what its errors mean.

use scylla::client::session::Session;
use scylla::deserialize::row::ColumnIterator;
use scylla::errors::{DbError, ExecutionError, PrepareError, RequestAttemptError};
use scylla::frame::response::result::ColumnType;
use scylla::serialize::SerializationError;
use scylla::serialize::value::SerializeValue;
use scylla::serialize::writers::{CellWriter, WrittenCellProof};
use scylla::statement::Consistency;
use serde::Deserialize;
use tracing::warn;

use super::cursor::Serialized;
use super::select::{Fields, Select, TableQueries, quote};
use crate::matching::Pattern;
use crate::net::cql::ContactPolicy;
use crate::net::root_cause;
use crate::source::cassandra::{Settings, catalog};
use crate::source::{HistoryError, HistoryQuery};

/// The consistency of all reads. They miss no write that a quorum of this datacenter has acknowledged, and
/// with up to two replicas none at all that was acknowledged here. `ALL` would halt whenever a node is down.
const CONSISTENCY: Consistency = Consistency::LocalQuorum;

/// Why a table cannot be read.
pub enum ReadError {
    /// The table does not fit the schema as it was read, which may have changed since.
    Mismatch(String),
    Other(HistoryError),
}

/// A session with a node, and the tables that are to be read.
pub struct Node {
    session: Session,
    username: Option<String>,
    /// The tables that the query's paths overlap, sorted by path.
    pub tables: Vec<TableQueries>,
}

/// The row of `system.local`.
#[derive(Deserialize)]
struct Local {
    partitioner: String,
    release_version: String,
}

/// A row of `system_schema.column_masks`.
#[derive(Deserialize)]
struct Mask {
    keyspace_name: String,
    table_name: String,
}

/// Whether each of the query's paths could match a series at or below `path`.
pub fn is_wanted(query: &HistoryQuery, path: &str) -> bool {
    let Ok(below) = path.parse::<Pattern>() else { return true };
    query.paths.iter().all(|wanted| wanted.overlaps(&below))
}

impl Node {
    /// Connects, and lists the tables.
    pub async fn connect(settings: &Settings, query: &HistoryQuery) -> Result<Self, HistoryError> {
        let session = settings.nodes.connect(ContactPolicy::Listed).await.map_err(|cause| {
            let message = cause.to_string();
            HistoryError { may_pass: !message.contains("password are incorrect"), message }
        })?;
        let no_schema = |cause: anyhow::Error| {
            HistoryError::passing(format!("cannot read the schema: {}", root_cause(&*cause)))
        };
        let local = catalog::select_rows(
            &session,
            "partitioner, release_version",
            "system.local WHERE key = 'local'",
        );
        let Local { partitioner, release_version } = local
            .await
            .map_err(no_schema)?
            .pop()
            .ok_or_else(|| HistoryError::passing("the node's table system.local is empty"))?;
        if !partitioner.ends_with(".Murmur3Partitioner") {
            return Err(HistoryError::lasting(format!(
                "history needs the Murmur3Partitioner, and the cluster has {partitioner}"
            )));
        }
        let major = release_version.split('.').next().and_then(|major| major.parse::<u32>().ok());
        let is_5_or_later = major.is_some_and(|major| major >= 5);
        let mut live =
            catalog::describe(&session).await.map_err(no_schema)?.live_tables(&settings.time_columns);
        live.retain(|live| is_wanted(query, &live.table.path));
        if live.is_empty() {
            warn!(
                "no table with cdc = true lies at the path, so there is no history; check the trigger's path"
            );
        }
        if is_5_or_later {
            let masks =
                catalog::select_rows(&session, "keyspace_name, table_name", "system_schema.column_masks");
            let masks: Vec<Mask> = masks.await.map_err(no_schema)?;
            for live in &live {
                if masks
                    .iter()
                    .any(|mask| mask.keyspace_name == live.table.keyspace && mask.table_name == live.name)
                {
                    warn!(
                        path = live.table.path,
                        "a table has masked columns, which come masked unless the login has UNMASK"
                    );
                }
            }
        }
        let queries = |live| TableQueries::new(live, is_5_or_later, settings.precision, &query.nanos);
        let tables = live.into_iter().map(queries).collect();
        Ok(Self { session, username: settings.nodes.username().map(Into::into), tables })
    }

    /// Runs a query of a table, and returns all its rows.
    pub async fn select(&self, table: &TableQueries, select: Select) -> Result<Vec<Fields>, ReadError> {
        let mut prepared = self.session.prepare(select.text).await.map_err(|error| match error {
            PrepareError::AllAttemptsFailed { first_attempt } => self.failure(table, first_attempt),
            other => passing(table, &root_cause(&other)),
        })?;
        prepared.set_consistency(CONSISTENCY);
        prepared.set_is_idempotent(true);
        let result =
            self.session.execute_unpaged(&prepared, select.values).await.map_err(|error| match error {
                ExecutionError::LastAttemptError(attempt) => self.failure(table, attempt),
                ExecutionError::BadQuery(cause) => ReadError::Mismatch(root_cause(&cause)),
                other => passing(table, &root_cause(&other)),
            })?;
        let read = || {
            let mut all = Vec::new();
            for row in result.into_rows_result()?.rows::<ColumnIterator<'_, '_>>()? {
                let fields = row?.map(|field| field.map(|field| field.slice.map(|slice| slice.to_bytes())));
                all.push(fields.collect::<Result<_, _>>()?);
            }
            anyhow::Ok(all)
        };
        read().map_err(|cause| ReadError::Mismatch(root_cause(&*cause)))
    }

    /// Classifies the error of one request.
    fn failure(&self, table: &TableQueries, error: RequestAttemptError) -> ReadError {
        match error {
            RequestAttemptError::DbError(DbError::Unauthorized, said) => {
                let role = self.username.as_deref().map_or("<role>".into(), quote);
                let grant = format!("GRANT SELECT ON {} TO {role}", table.granted_name());
                ReadError::Other(HistoryError::lasting(format!("{said:.300}; run {grant}")))
            }
            RequestAttemptError::DbError(DbError::Invalid | DbError::SyntaxError, said) => {
                ReadError::Mismatch(format!("{said:.300}"))
            }
            RequestAttemptError::DbError(_, said) => passing(table, &said),
            RequestAttemptError::CqlResultParseError(cause) => ReadError::Mismatch(root_cause(&cause)),
            other => passing(table, &root_cause(&other)),
        }
    }
}

fn passing(table: &TableQueries, cause: &str) -> ReadError {
    ReadError::Other(HistoryError::passing(format!("cannot read {}: {cause:.300}", table.name)))
}

impl SerializeValue for Serialized {
    fn serialize<'b>(
        &self,
        _: &ColumnType<'_>,
        writer: CellWriter<'b>,
    ) -> Result<WrittenCellProof<'b>, SerializationError> {
        writer.set_value(&self.0).map_err(SerializationError::new)
    }
}
