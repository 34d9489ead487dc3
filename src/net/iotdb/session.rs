//! One session with a DataNode, which makes one call at a time.

use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::thrift::{self, Thrift};
use super::{IotdbError, QueryResult, Server, Status, Tablet, code, sql_name};
use crate::model::Precision;
use crate::net::root_cause;

/// The longest reply that is read. IoTDB 2.0.12 ends a page near 8 MiB.
pub const MAX_REPLY_LEN: usize = 64 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the server lets a query live. That includes the pauses between its pages.
const QUERY_LIFETIME_MS: i64 = 600_000;
/// The rows in a page of a listing, such as that of all devices.
const LISTING_PAGE_ROWS: usize = 10_000;
const PROTOCOL_VERSION: i32 = 2;

/// The data model in which a session's statements are read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Model {
    Tree,
    Table,
}

trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

/// An open session. Dropping it closes the connection, and the server then ends the session.
pub struct Session {
    stream: Box<dyn Stream>,
    timeout: Duration,
    id: i64,
    statement_id: i64,
    /// The unit of the server's timestamps.
    pub precision: Precision,
    max_request_len: usize,
    /// The database that a session of the table model uses.
    database: Option<String>,
    /// Whether a call is under way, has broken off or was cancelled.
    is_broken: bool,
}

impl Session {
    pub async fn open(server: &Server, model: Model) -> Result<Self, IotdbError> {
        let stream = timeout(CONNECT_TIMEOUT.min(server.timeout), connect(server)).await;
        let mut session = Self {
            stream: stream.map_err(|_| IotdbError::Network("no connection in time".into()))??,
            timeout: server.timeout,
            id: 0,
            statement_id: 0,
            precision: Precision::default(),
            max_request_len: usize::MAX,
            database: None,
            is_broken: false,
        };
        session.log_in(server, model).await.map_err(explain_first_reply)?;
        let reply = session.call("requestStatementId", Some(Thrift::I64(session.id))).await?;
        session.statement_id = thrift::decode_reply(&reply)?.number().unwrap_or_default();
        let reply = session.call("getProperties", None).await?;
        let limit = thrift::decode_reply(&reply)?.field(5).and_then(Thrift::number);
        if let Some(limit @ 1..) = limit {
            session.max_request_len = limit as usize;
        }
        Ok(session)
    }

    async fn log_in(&mut self, server: &Server, model: Model) -> Result<(), IotdbError> {
        let dialect = if model == Model::Tree { "tree" } else { "table" };
        let options = vec![("version".into(), "V_1_0".into()), ("sql_dialect".into(), dialect.into())];
        let request = vec![
            (1, Thrift::I32(PROTOCOL_VERSION)),
            (2, "UTC".into()),
            (3, server.username.as_str().into()),
            (4, server.password.expose().into()),
            (5, Thrift::Map(options)),
        ];
        let reply = self.call("openSession", Some(Thrift::Struct(request))).await?;
        let reply = checked(&reply)?;
        self.id = reply.field(3).and_then(Thrift::number).unwrap_or_default();
        let unit = reply.entries(4).iter().find(|(key, _)| key.bytes() == b"timestamp_precision");
        self.precision = unit.and_then(|(_, unit)| Precision::from_name(&unit.text())).unwrap_or_default();
        Ok(())
    }

    /// Whether the session can make no further call.
    pub fn is_broken(&self) -> bool {
        self.is_broken
    }

    /// Sends a call, and returns the message of its reply.
    async fn call(&mut self, method: &str, argument: Option<Thrift<'_>>) -> Result<Vec<u8>, IotdbError> {
        if self.is_broken {
            return Err(IotdbError::Network("the connection has broken".into()));
        }
        let request = thrift::encode_call(method, argument);
        if request.len() > self.max_request_len {
            return Err(IotdbError::RequestTooLong(self.max_request_len));
        }
        self.is_broken = true;
        let reply = timeout(self.timeout, exchange(&mut self.stream, &request)).await;
        let reply = reply.map_err(|_| IotdbError::Network("no answer in time".into()))??;
        self.is_broken = false;
        Ok(reply)
    }

    /// Makes a call whose request is the session's id, and then these fields from number 2 on.
    async fn request(&mut self, method: &str, fields: Vec<Thrift<'_>>) -> Result<Vec<u8>, IotdbError> {
        let request = (1..).zip([Thrift::I64(self.id)].into_iter().chain(fields));
        self.call(method, Some(Thrift::Struct(request.collect()))).await
    }

    /// Makes a request whose reply is just a status.
    async fn command(&mut self, method: &str, fields: Vec<Thrift<'_>>) -> Result<(), IotdbError> {
        check_status(&thrift::decode_reply(&self.request(method, fields).await?)?)
    }

    /// Runs a statement that has no result.
    pub async fn execute(&mut self, sql: &str) -> Result<(), IotdbError> {
        let reply =
            self.request("executeStatementV2", vec![sql.into(), Thrift::I64(self.statement_id)]).await?;
        checked(&reply).map(drop)
    }

    /// Starts a query, and fetches its first page. [`Self::close`] must follow.
    pub async fn query(&mut self, sql: &str, page_rows: usize) -> Result<QueryResult, IotdbError> {
        let page_rows = i32::try_from(page_rows).unwrap_or(i32::MAX);
        let fields = vec![
            sql.into(),
            Thrift::I64(self.statement_id),
            Thrift::I32(page_rows),
            Thrift::I64(QUERY_LIFETIME_MS),
        ];
        let reply = self.request("executeQueryStatementV2", fields).await?;
        QueryResult::read(&checked(&reply)?, page_rows)
    }

    /// Adds a query's next page to its blocks.
    pub async fn fetch(&mut self, result: &mut QueryResult) -> Result<(), IotdbError> {
        let fields = vec![
            "".into(),
            Thrift::I32(result.page_rows),
            Thrift::I64(result.query_id),
            Thrift::Bool(true),
            Thrift::I64(QUERY_LIFETIME_MS),
            Thrift::I64(self.statement_id),
        ];
        let reply = self.request("fetchResultsV2", fields).await?;
        let reply = checked(&reply)?;
        result.blocks.extend(reply.items(6).iter().map(|block| block.bytes().into()));
        result.has_more = [2, 7].into_iter().all(|field| reply.field(field) == Some(&Thrift::Bool(true)));
        Ok(())
    }

    /// Frees a query at the server.
    pub async fn close(&mut self, result: &QueryResult) -> Result<(), IotdbError> {
        self.command("closeOperation", vec![Thrift::I64(result.query_id), Thrift::I64(self.statement_id)])
            .await
    }

    /// Runs a query for texts, such as a SHOW statement, and passes each of its rows to `take`.
    pub async fn each_row(
        &mut self,
        sql: &str,
        mut take: impl FnMut(Vec<Option<String>>),
    ) -> Result<(), IotdbError> {
        let mut result = self.query(sql, LISTING_PAGE_ROWS).await?;
        result.take_rows(&mut take)?;
        while result.has_more {
            self.fetch(&mut result).await?;
            result.take_rows(&mut take)?;
        }
        self.close(&result).await
    }

    /// Runs a query for texts, and returns its first `WIDTH` columns. A null or a missing column is empty.
    pub async fn texts<const WIDTH: usize>(&mut self, sql: &str) -> Result<Vec<[String; WIDTH]>, IotdbError> {
        let mut rows = Vec::new();
        self.each_row(sql, |row| {
            let mut cells = row.into_iter();
            rows.push(std::array::from_fn(|_| cells.next().flatten().unwrap_or_default()));
        })
        .await?;
        Ok(rows)
    }

    /// Returns the names of a table's columns, in the table's order.
    /// `None` if there is no such table.
    pub async fn describe(
        &mut self,
        database: &str,
        table: &str,
    ) -> Result<Option<TableColumns>, IotdbError> {
        let rows = match self.texts(&format!("DESCRIBE {}.{}", sql_name(database), sql_name(table))).await {
            Err(error) if error.has_code(&[code::NO_SUCH_DATABASE, code::NO_SUCH_TABLE]) => return Ok(None),
            rows => rows?,
        };
        let mut columns = TableColumns {
            time: "time".into(),
            tags: Vec::new(),
            tags_and_attributes: Vec::new(),
            fields: Vec::new(),
        };
        for [name, _data_type, category] in rows {
            // IoTDB 2.0.1 has the names ID and MEASUREMENT.
            match category.as_str() {
                "TIME" => columns.time = name,
                "TAG" | "ID" => {
                    columns.tags.push(name.clone());
                    columns.tags_and_attributes.push(name);
                }
                "FIELD" | "MEASUREMENT" => columns.fields.push(name),
                _ => columns.tags_and_attributes.push(name),
            }
        }
        Ok(Some(columns))
    }

    /// Writes tablets of the tree model, which must all be aligned or all not.
    pub async fn insert_tablets(&mut self, tablets: &[Tablet<'_>]) -> Result<(), IotdbError> {
        let fields = tablets.iter().map(Tablet::fields);
        self.command("insertTablets", as_lists::<6>(fields, tablets)).await
    }

    /// Writes tablets as [`Self::insert_tablets`] does, but row by row in one request.
    pub async fn insert_records(&mut self, tablets: &[Tablet<'_>]) -> Result<(), IotdbError> {
        let mut records = Vec::new();
        for tablet in tablets {
            records.extend(tablet.times.iter().enumerate().map(|(row, time)| tablet.record(row, *time)));
        }
        self.command("insertRecords", as_lists::<4>(records.into_iter(), tablets)).await
    }

    /// Writes a tablet to a table. IoTDB creates the table and its columns if they are missing.
    pub async fn insert_into_table(&mut self, database: &str, tablet: &Tablet<'_>) -> Result<(), IotdbError> {
        if self.database.as_deref() != Some(database) {
            self.execute(&format!("USE {}", sql_name(database))).await?;
            self.database = Some(database.into());
        }
        let mut fields = Vec::from(tablet.fields());
        fields.extend([Thrift::Bool(true), tablet.categories()]);
        self.command("insertTablet", fields).await
    }

    /// Deletes the points of the tree model's series that match the paths, from `from` to `to` inclusive.
    pub async fn delete(&mut self, paths: &[String], from: i64, to: i64) -> Result<(), IotdbError> {
        let paths = Thrift::list(paths.iter().map(String::as_str));
        self.command("deleteData", vec![paths, Thrift::I64(from), Thrift::I64(to)]).await
    }
}

/// Returns the fields of a request for several items: a list for each of their first `WIDTH` fields, and then
/// whether the tablets are aligned.
fn as_lists<'a, const WIDTH: usize>(
    items: impl Iterator<Item = impl IntoIterator<Item = Thrift<'a>>>,
    tablets: &[Tablet<'_>],
) -> Vec<Thrift<'a>> {
    let mut lists = [const { Vec::new() }; WIDTH];
    for item in items {
        for (list, field) in lists.iter_mut().zip(item) {
            list.push(field);
        }
    }
    let mut fields = Vec::from(lists.map(Thrift::List));
    fields.push(Thrift::Bool(tablets.iter().any(|tablet| tablet.is_aligned)));
    fields
}

/// The names of a table's columns.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TableColumns {
    pub time: String,
    pub tags: Vec<String>,
    pub tags_and_attributes: Vec<String>,
    pub fields: Vec<String>,
}

async fn connect(server: &Server) -> Result<Box<dyn Stream>, IotdbError> {
    let stream = TcpStream::connect(server.address.to_string()).await.map_err(network)?;
    stream.set_nodelay(true).map_err(network)?;
    let Some(tls) = &server.tls else {
        return Ok(Box::new(stream));
    };
    match tls.connect(server.address.host().trim_matches(['[', ']']), stream).await {
        Ok(stream) => Ok(Box::new(stream)),
        Err(cause) => Err(IotdbError::Network(format!(
            "TLS has failed; check that IoTDB has enable_thrift_ssl, and that `tls.ca_file` has its certificate's issuer: {}",
            root_cause(&cause)
        ))),
    }
}

/// Writes a frame, and reads the message of the next one.
async fn exchange(stream: &mut Box<dyn Stream>, request: &[u8]) -> Result<Vec<u8>, IotdbError> {
    stream.write_all(request).await.map_err(network)?;
    let len = stream.read_u32().await.map_err(network)? as usize;
    if len > MAX_REPLY_LEN {
        return Err(IotdbError::ReplyTooLong);
    }
    let mut reply = vec![0; len];
    stream.read_exact(&mut reply).await.map_err(network)?;
    Ok(reply)
}

fn network(cause: std::io::Error) -> IotdbError {
    if cause.kind() == std::io::ErrorKind::UnexpectedEof {
        return IotdbError::Network("the server has hung up".into());
    }
    IotdbError::Network(cause.to_string())
}

/// Adds the likely causes to the failure of a connection's first call.
fn explain_first_reply(error: IotdbError) -> IotdbError {
    const ADVICE: &str = "check that this is IoTDB's dn_rpc_port, that `tls` agrees with enable_thrift_ssl, \
        and that dn_rpc_thrift_compression_enable is off";
    match error {
        IotdbError::Network(cause) => {
            IotdbError::Network(format!("{cause} at the login; if that lasts, {ADVICE}"))
        }
        IotdbError::ReplyTooLong | IotdbError::Protocol(_) => {
            IotdbError::Protocol(format!("the server does not answer as IoTDB does; {ADVICE}"))
        }
        other => other,
    }
}

/// Decodes a reply that has a status in its first field, and fails unless that status is a success.
fn checked(reply: &[u8]) -> Result<Thrift<'_>, IotdbError> {
    let reply = thrift::decode_reply(reply)?;
    check_status(reply.field(1).ok_or_else(|| IotdbError::malformed("it has no status"))?)?;
    Ok(reply)
}

fn check_status(status: &Thrift<'_>) -> Result<(), IotdbError> {
    let mut failures = Vec::new();
    add_failures(status, &mut failures);
    if failures.is_empty() { Ok(()) } else { Err(IotdbError::Failed(failures)) }
}

/// Adds a status unless it is a success. One that only gathers others is replaced by those.
fn add_failures(status: &Thrift<'_>, failures: &mut Vec<Status>) {
    let code = status.field(1).and_then(Thrift::number).unwrap_or_default() as i32;
    let known = failures.len();
    for inner in status.items(3) {
        add_failures(inner, failures);
    }
    let is_explained = code == code::MULTIPLE_ERRORS && failures.len() > known;
    if !matches!(code, code::SUCCESS | code::REDIRECT) && !is_explained {
        failures.push(Status { code, message: status.field(2).map(Thrift::text).unwrap_or_default().into() });
    }
}
