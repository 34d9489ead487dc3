//! Writes to Cassandra by prepared statements: the sink's own for each point, or a script's.
//!
//! A message's statements run at once. Each gets a later write time than the one before, which
//! keeps their order.

mod encode;
mod markers;
mod settings;

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::SystemTime;

use async_trait::async_trait;
use foldhash::HashMap;
use futures_util::StreamExt;
use scylla::client::session::Session;
use scylla::errors::{DbError, ExecutionError, PrepareError, RequestAttemptError, SerializationError};
use scylla::frame::response::result::ColumnType;
use scylla::serialize::value::SerializeValue;
use scylla::serialize::writers::{CellWriter, WrittenCellProof};
use scylla::statement::prepared::PreparedStatement;
use serde_json::value::RawValue;
use tokio::sync::Mutex;

use super::{Failure, Message, Sink, SinkType};
use crate::model::Kind;
use crate::model::{Text, Value, clock_at};
use crate::net::Database;
use crate::net::cql::{ContactPolicy, Nodes};
use crate::net::root_cause;
use crate::setting::{Invalid, Keys};
use crate::sql::cql;
use markers::Marker;
use settings::Settings;

pub const TYPE: SinkType = SinkType {
    name: "cassandra",
    read: |table, _| Ok(Box::new(Settings::read(table)?)),
    keys: || Keys::of::<Settings>().and(Keys::of::<Nodes>()),
    formats: &[],
    database: Some(Database::Cassandra),
};

/// The most statements of one message that run at once.
const MAX_IN_FLIGHT: usize = 64;
/// The most prepared statements to keep. Past this they are prepared anew, so that a script which writes
/// values into its statements cannot fill memory.
const MAX_PREPARED: usize = 1000;

pub struct CassandraSink {
    settings: Settings,
    connection: Mutex<Option<Arc<CqlConnection>>>,
    /// The end of the write times that were given out, in microseconds. The next statement gets no earlier
    /// one.
    last_write_time: AtomicI64,
}

/// A session, and the statements that were prepared on it, by their text.
struct CqlConnection {
    session: Session,
    prepared: Mutex<HashMap<String, PreparedStatement>>,
}

/// The value that is bound to a marker.
enum BoundValue {
    Bytes(Vec<u8>),
    Null,
    Unset,
}

impl SerializeValue for BoundValue {
    fn serialize<'b>(
        &self,
        _: &ColumnType<'_>,
        cell: CellWriter<'b>,
    ) -> Result<WrittenCellProof<'b>, SerializationError> {
        match self {
            Self::Bytes(bytes) => cell.set_value(bytes).map_err(SerializationError::new),
            Self::Null => Ok(cell.set_null()),
            Self::Unset => Ok(cell.set_unset()),
        }
    }
}

impl CassandraSink {
    pub fn new(settings: &Settings) -> Result<Self, Invalid> {
        settings.nodes.check_files()?;
        Ok(Self { settings: settings.clone(), connection: Mutex::default(), last_write_time: 0.into() })
    }

    /// Returns the current connection, and connects if there is none.
    async fn connection(&self) -> Result<Arc<CqlConnection>, Failure> {
        let mut slot = self.connection.lock().await;
        if let Some(connection) = &*slot {
            return Ok(connection.clone());
        }
        let session =
            self.settings.nodes.connect(ContactPolicy::Cluster(self.settings.datacenter.as_deref())).await;
        let session = session.map_err(|cause| Failure::retry(format!("{cause:#}")))?;
        Ok(slot.insert(Arc::new(CqlConnection { session, prepared: Mutex::default() })).clone())
    }

    /// Prepares a statement, or finds it prepared. A statement that Cassandra does not take is mostly an
    /// operator's to fix, such as by creating its table.
    async fn prepare(&self, connection: &CqlConnection, text: &str) -> Result<PreparedStatement, Failure> {
        let mut all = connection.prepared.lock().await;
        if let Some(known) = all.get(text) {
            return Ok(known.clone());
        }
        let mut prepared = connection.session.prepare(text).await.map_err(|error| match error {
            PrepareError::AllAttemptsFailed { first_attempt: RequestAttemptError::DbError(code, said) } => {
                let is_missing = ["does not exist", "unconfigured table", "Undefined column"]
                    .iter()
                    .any(|words| said.contains(words));
                let is_own = self.settings.statement.as_deref() == Some(text);
                match code {
                    // A script's text can hold a row's values, and so can the answer.
                    DbError::SyntaxError | DbError::Invalid if !is_own && !is_missing => {
                        Failure::refused("Cassandra refuses a script's statement".into(), &said)
                    }
                    _ => Failure::Hold { cause: format!("cannot prepare a statement: {said:.300}") },
                }
            }
            other => Failure::retry(root_cause(&other)),
        })?;
        prepared.set_consistency(self.settings.consistency.into());
        prepared.set_request_timeout(Some(self.settings.timeout.0));
        if all.len() == MAX_PREPARED {
            all.clear();
        }
        Ok(all.entry(text.into()).or_insert(prepared).clone())
    }

    /// Prepares the sink's `statement`, and looks up its markers.
    async fn own_statement(
        &self,
        connection: &CqlConnection,
    ) -> Result<(PreparedStatement, Vec<Marker>), Failure> {
        let hold = |cause| Failure::Hold { cause };
        let text =
            self.settings.statement.as_ref().ok_or_else(|| {
                hold("the sink cannot write points without a `statement`; give it one".into())
            })?;
        let prepared = self.prepare(connection, text).await?;
        let markers = prepared
            .get_variable_col_specs()
            .iter()
            .map(|spec| Marker::named(spec.name()))
            .collect::<Result<_, _>>();
        Ok((prepared, markers.map_err(hold)?))
    }

    /// Returns a prepared statement and its values for each point of the message.
    async fn bind_all(
        &self,
        connection: &CqlConnection,
        message: &Message,
    ) -> Result<Vec<(PreparedStatement, Vec<BoundValue>)>, Failure> {
        // The sink's own statement is prepared only once a point needs it.
        let mut own = None;
        let mut bound = Vec::with_capacity(message.points());
        for point in message.typed_points() {
            if point.kind == Kind::Statement {
                bound.push(self.bind_script_statement(connection, &point.value.text()).await?);
                continue;
            }
            let (prepared, markers) = match &own {
                Some(known) => known,
                None => own.insert(self.own_statement(connection).await?),
            };
            bound.push(bind(prepared.clone(), |number, wanted| {
                markers.get(number).map_or(Ok(None), |marker| marker.of(&point, wanted))
            })?);
        }
        Ok(bound)
    }

    /// Prepares and binds a script's statement, which is a JSON array of its text and its values.
    async fn bind_script_statement(
        &self,
        connection: &CqlConnection,
        json: &str,
    ) -> Result<(PreparedStatement, Vec<BoundValue>), Failure> {
        let (Text(text), values): (_, Vec<&RawValue>) = serde_json::from_str(json).map_err(|cause| {
            Failure::refused(
                "a script's statement cannot be read from its message".into(),
                &cause.to_string(),
            )
        })?;
        let prepared = self.prepare(connection, &text).await?;
        let markers = prepared.get_variable_col_specs().len();
        if values.len() != markers {
            let cause = format!(
                "a statement has {markers} markers, but {} values; give execute one value for each ?",
                values.len()
            );
            return Err(Failure::refused(cause, ""));
        }
        bind(prepared, |number, _| Ok(values.get(number).map(|value| Value::Json(value.get().into()))))
    }

    /// Runs a message's statements, and stops at the first failure.
    async fn write(&self, connection: &CqlConnection, message: &Message) -> Result<(), Failure> {
        let bound = self.bind_all(connection, message).await?;
        let mut texts = Vec::from_iter(bound.iter().map(|(statement, _)| statement.get_statement()));
        texts.dedup();
        // Cassandra sets the time of a conditional write itself, so only running one at a time keeps the order.
        let is_conditional = texts.into_iter().any(|text| cql::tokens(text).any(|token| token.is("if")));
        self.last_write_time.fetch_max(clock_at(SystemTime::now()), Relaxed);
        let first_time = self.last_write_time.fetch_add(bound.len() as i64, Relaxed);
        let run = async |(time, (mut statement, values)): (i64, (PreparedStatement, Vec<BoundValue>))| {
            statement.set_timestamp(Some(time));
            connection.session.execute_unpaged(&statement, values).await.map(drop)
        };
        let writes: Vec<_> = (first_time..).zip(bound).map(run).collect();
        let max_in_flight = if is_conditional { 1 } else { MAX_IN_FLIGHT };
        let mut outcomes = futures_util::stream::iter(writes).buffer_unordered(max_in_flight);
        while let Some(outcome) = outcomes.next().await {
            outcome.map_err(failure)?;
        }
        Ok(())
    }
}

/// Binds a statement's markers. `value` gives each one's value by its number and type.
fn bind<'a>(
    prepared: PreparedStatement,
    value: impl Fn(usize, &ColumnType<'_>) -> Result<Option<Value<'a>>, String>,
) -> Result<(PreparedStatement, Vec<BoundValue>), Failure> {
    let values = prepared.get_variable_col_specs().iter().enumerate().map(|(number, spec)| {
        let bound = value(number, spec.typ()).and_then(|value| match value {
            Some(value) => {
                Ok(encode::encode_value(&value, spec.typ())?.map_or(BoundValue::Null, BoundValue::Bytes))
            }
            None => Ok(BoundValue::Unset),
        });
        bound.map_err(|problem| Failure::refused(format!("the value for {}: {problem}", spec.name()), ""))
    });
    let values = values.collect::<Result<_, _>>()?;
    Ok((prepared, values))
}

/// Cassandra answers `Invalid` with these texts too, though any row would get the same answer.
const REFUSALS_OF_ALL_ROWS: [&str; 7] = [
    "Guardrail replica_disk_usage violated",
    "Guardrail write_consistency_levels violated",
    "Guardrail user_timestamps violated",
    "Guardrail read_before_write_list_operations violated",
    "not compatible with replication strategy",
    "is not yet supported for counter table",
    "You must use conditional updates for serializable writes",
];

/// Classifies the driver's error.
fn failure(error: ExecutionError) -> Failure {
    match error {
        ExecutionError::LastAttemptError(RequestAttemptError::DbError(code, said)) => match code {
            DbError::Invalid if REFUSALS_OF_ALL_ROWS.iter().any(|text| said.contains(text)) => {
                Failure::Hold { cause: format!("{said:.300}") }
            }
            DbError::Invalid => Failure::refused("Cassandra refuses a statement as invalid".into(), &said),
            DbError::Unauthorized | DbError::AuthenticationError => {
                Failure::Hold { cause: format!("{said:.300}") }
            }
            DbError::ServerError | DbError::FunctionFailure { .. } => {
                Failure::refused("Cassandra failed on a statement".into(), &said).unsure()
            }
            other => Failure::retry(other),
        },
        ExecutionError::BadQuery(cause) => {
            Failure::refused("a statement cannot be sent".into(), &cause.to_string())
        }
        other => Failure::retry(root_cause(&other)),
    }
}

#[async_trait]
impl Sink for CassandraSink {
    fn timeout(&self) -> std::time::Duration {
        self.settings.timeout.0
    }

    async fn send(&self, message: &Message) -> Result<(), Failure> {
        let connection = self.connection().await?;
        let mut outcome = self.write(&connection, message).await;
        if outcome.as_ref().is_err_and(Failure::is_about_the_message) {
            // The table may have changed since the statements were prepared, which must not dead-letter a point.
            connection.prepared.lock().await.clear();
            if message.points() == 1 {
                outcome = self.write(&connection, message).await;
            }
        } else if outcome.is_err()
            && connection.session.get_cluster_state().get_nodes_info().iter().all(|node| !node.is_connected())
        {
            // A new session finds a node that has come back at once, and at another address too.
            self.connection.lock().await.take_if(|known| Arc::ptr_eq(known, &connection));
        }
        outcome
    }

    async fn probe(&self) -> Result<(), String> {
        let connection = self.connection().await.map_err(|failure| failure.in_full())?;
        if self.settings.statement.is_some() {
            self.own_statement(&connection).await.map_err(|failure| failure.in_full())?;
        }
        Ok(())
    }
}
