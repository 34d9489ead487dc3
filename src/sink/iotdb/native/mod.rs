//! Writes to IoTDB's native port: points as tablets, in both data models, and deletes.
//!
//! `gather` sorts a message's points into tablets. `tables` says which devices belong to a table, and `deletes`
//! spells what a delete covers. `pool` has the sessions.

mod deletes;
mod gather;
mod pool;
mod tables;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use super::requests::{self, Rows};
use super::status::failure_of_call;
use crate::model::{DataType, Kind, Layout, Precision};
use crate::net::iotdb::{
    IotdbError, Model, NativeAddress, Server, Tablet, code, sql_name, sql_node, sql_path,
};
use crate::net::{Database, TlsSettings, tls_switch};
use crate::setting::table::{Table, typed};
use crate::setting::{Count, Invalid, Period, Secret};
use crate::sink::{Encoder, Failure, Message, MessageFormat, Sink, SinkConfig, SinkContext};
use gather::{DevicePoints, Gathered, TableTablets};
use pool::SessionPool;
use tables::Tables;

/// Tablets of up to this many rows are sent together as records. IoTDB logs each tablet by itself, and under
/// `wal_mode=SYNC` waits for a sync each time, which a fleet of devices with a row each cannot afford.
const MAX_RECORD_ROWS: usize = 8;

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// IoTDB's native port, as "host" or "host:port"; the default port is 6667. Give this, or `endpoint` for
    /// REST.
    address: NativeAddress,
    /// The IoTDB user to write as. It needs WRITE_DATA and WRITE_SCHEMA, and further privileges for tables
    /// and new databases.
    username: String,
    /// The password that goes with `username`.
    password: Secret,
    /// A table with `ca_file`, `cert_file` and `key_file`. With `address`, set it where IoTDB has
    /// `enable_thrift_ssl`; there it can also be true, which trusts the system's authorities, and the default
    /// is false.
    #[serde(default, deserialize_with = "tls_switch")]
    #[schemars(extend("type" = ["object", "boolean"]))]
    tls: Option<TlsSettings>,
    /// The longest that one request may take. The default is "30s".
    #[serde(default = "Period::seconds::<30>")]
    timeout: Period,
    /// With `address`, the number of sessions for each data model; the default is 8. With `endpoint`, the
    /// most requests in flight.
    #[serde(default = "Count::<10_000>::of::<8>")]
    pool_size: Count<10_000>,
}

impl Settings {
    pub fn read(table: Table) -> Result<Self, Invalid> {
        let settings: Self = typed(table)?;
        settings.timeout.positive("timeout")?;
        Ok(settings)
    }
}

impl SinkConfig for Settings {
    fn build(&self, context: &mut SinkContext<'_>) -> Result<Arc<dyn Sink>, Invalid> {
        if let Some(unchanged) = context.unchanged {
            return Ok(unchanged.clone());
        }
        let login = (self.username.as_str(), &self.password);
        let server = Server::new(self.address.clone(), login, self.tls.as_ref(), self.timeout.0)?;
        Ok(Arc::new(NativeSink {
            pool: SessionPool::new(server, self.pool_size.0)?,
            tables: Tables::default(),
            timeout: self.timeout.0,
        }))
    }

    fn choose_encoder(&self, _: MessageFormat) -> Encoder {
        Encoder::TypedWithDeletes
    }

    fn database(&self) -> Option<Database> {
        Some(Database::Iotdb)
    }
}

/// Why a message was not written.
enum WriteError {
    Call(IotdbError),
    /// The sink itself has found a fault.
    Own(Failure),
}

impl From<IotdbError> for WriteError {
    fn from(error: IotdbError) -> Self {
        Self::Call(error)
    }
}

impl WriteError {
    fn refused(cause: impl Into<String>) -> Self {
        Self::Own(Failure::refused(cause.into(), ""))
    }
}

struct NativeSink {
    pool: SessionPool,
    tables: Tables,
    timeout: Duration,
}

impl NativeSink {
    /// Applies a message in its order: the points before each delete, and then that delete.
    async fn apply(&self, message: &Message) -> Result<(), WriteError> {
        let precision = self.pool.get(Model::Tree).await?.precision;
        let mut gathered = Gathered::default();
        for point in message.typed_points() {
            if point.kind == Kind::Delete {
                self.write(std::mem::take(&mut gathered)).await?;
                self.delete(&point, precision, message.trigger_path.as_deref()).await?;
            } else {
                let timestamp = convert_time(point.timestamp, point.precision, precision)?;
                gathered.push(point, timestamp).map_err(WriteError::refused)?;
            }
        }
        self.write(gathered).await
    }

    /// Writes gathered points: first those of the tree model, and then those of tables.
    async fn write(&self, gathered: Gathered<'_>) -> Result<(), WriteError> {
        // One request has tablets that are all aligned or all not. Only the untyped ones, which come from
        // logic and brokers, may be converted to their series' types.
        let mut unaligned = Vec::new();
        let mut aligned = Vec::new();
        let mut untyped = Vec::new();
        let mut of_tables = TableTablets::default();
        for device in gathered.devices {
            let table = self.tables.find(&self.pool, device.path, device.layout).await?;
            match (table, device.layout) {
                (Some(table), _) => of_tables.add(&table, device),
                (None, Layout::Aligned) => aligned.extend(tree_tablets(device, true)),
                (None, Layout::Unknown) => untyped.extend(tree_tablets(device, false)),
                (None, _) => unaligned.extend(tree_tablets(device, false)),
            }
        }
        for (tablets, may_convert) in [(unaligned, false), (aligned, false), (untyped, true)] {
            if !tablets.is_empty() {
                self.write_tree(tablets, may_convert).await?;
            }
        }
        for (database, tablet) in of_tables.finish() {
            let mut session = self.pool.get(Model::Table).await?;
            match session.insert_into_table(&database, &tablet).await {
                Err(error) if error.has_code(&[code::NO_SUCH_DATABASE]) => {
                    session
                        .execute(&format!("CREATE DATABASE IF NOT EXISTS {}", sql_name(&database)))
                        .await?;
                    session.insert_into_table(&database, &tablet).await?;
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// Writes tablets in one request, or one by one if a device has another alignment or a series another
    /// type. With `may_convert`, a DOUBLE that clashes with its series is written as that series' type.
    async fn write_tree(&self, mut tablets: Vec<Tablet<'_>>, may_convert: bool) -> Result<(), IotdbError> {
        let mut session = self.pool.get(Model::Tree).await?;
        let is_short = |tablet: &Tablet<'_>| tablet.times.len() <= MAX_RECORD_ROWS;
        if tablets.iter().filter(|tablet| is_short(tablet)).count() > 1 {
            let short = Vec::from_iter(tablets.extract_if(.., |tablet| is_short(tablet)));
            match session.insert_records(&short).await {
                Ok(()) if tablets.is_empty() => return Ok(()),
                Ok(()) => {}
                // As tablets they can be converted, and are refused with the codes that say what to do.
                Err(IotdbError::Failed(_) | IotdbError::RequestTooLong(_)) => tablets.extend(short),
                Err(other) => return Err(other),
            }
        }
        let is_a_clash = |error: &IotdbError| may_convert && error.has_code(&[code::TYPE_CLASH]);
        match session.insert_tablets(&tablets).await {
            Err(error) if error.has_code(&[code::WRONG_ALIGNMENT]) || is_a_clash(&error) => {}
            outcome => return outcome,
        }
        for mut tablet in tablets {
            let mut outcome = session.insert_tablets(std::slice::from_ref(&tablet)).await;
            if outcome.as_ref().is_err_and(|error| error.has_code(&[code::WRONG_ALIGNMENT])) {
                tablet.is_aligned = !tablet.is_aligned;
                outcome = session.insert_tablets(std::slice::from_ref(&tablet)).await;
            }
            // An average, or a number from JSON, is a DOUBLE only for want of a type. A statement's literal is
            // read as the series' own type.
            let doubles = take_doubles(&mut tablet);
            if doubles.is_empty() || !outcome.as_ref().is_err_and(is_a_clash) {
                outcome?;
                continue;
            }
            if !tablet.columns.is_empty() {
                session.insert_tablets(std::slice::from_ref(&tablet)).await?;
            }
            for statement in requests::statements(&sql_path(&tablet.name), &doubles, tablet.is_aligned) {
                session.execute(&statement).await?;
            }
        }
        Ok(())
    }
}

fn tree_tablets(device: DevicePoints<'_>, is_aligned: bool) -> impl Iterator<Item = Tablet<'_>> {
    device.into_tablets().into_iter().map(move |tablet| Tablet { is_aligned, ..tablet })
}

/// Takes a tablet's columns of DOUBLEs out, as rows.
fn take_doubles(tablet: &mut Tablet<'_>) -> Rows {
    let mut rows = Rows::new();
    for column in tablet.columns.extract_if(.., |column| column.data_type == DataType::Double) {
        for (time, value) in tablet.times.iter().zip(column.cells.iter().flatten()) {
            rows.entry(*time).or_default().insert(sql_node(&column.name), value.owned());
        }
    }
    rows
}

/// Converts a timestamp to the server's unit, unless that would round it.
#[inline]
fn convert_time(timestamp: i64, from: Precision, to: Precision) -> Result<i64, WriteError> {
    if from == to {
        return Ok(timestamp);
    }
    let converted = to.of_nanos(from.nanos(timestamp));
    if to.nanos(converted) == from.nanos(timestamp) {
        Ok(converted)
    } else if matches!(converted, i64::MIN | i64::MAX) {
        Err(WriteError::refused(format!("a timestamp in {from} is beyond what IoTDB can count in {to}")))
    } else {
        Err(WriteError::Own(Failure::Hold {
            cause: format!(
                "IoTDB counts time in {to}, and a point has {from}; set the sink's `precision = \"{to}\"` to round its timestamp down"
            ),
        }))
    }
}

#[async_trait]
impl Sink for NativeSink {
    fn timeout(&self) -> Duration {
        self.timeout
    }

    async fn send(&self, message: &Message) -> Result<(), Failure> {
        let had_sessions = self.pool.has_idle();
        let is_disconnected = |outcome: &Result<(), WriteError>| match outcome {
            Err(WriteError::Call(error)) => {
                matches!(error, IotdbError::Network(_)) || error.has_code(&[code::NOT_LOGGED_IN])
            }
            _ => false,
        };
        let mut outcome = self.apply(message).await;
        // Sessions that were idle may have been closed meanwhile, which is no failure of the server's.
        if is_disconnected(&outcome) {
            self.pool.clear();
            if had_sessions {
                outcome = self.apply(message).await;
            }
        }
        outcome.map_err(|error| match error {
            WriteError::Call(error) => failure_of_call(&error, &self.pool.server.address),
            WriteError::Own(failure) => failure,
        })
    }

    async fn probe(&self) -> Result<(), String> {
        let session = self.pool.get(Model::Tree).await;
        session.map(drop).map_err(|error| format!("{}: {error}", self.pool.server.address))
    }
}
