//! Writes points to IoTDB over its REST API v2.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::requests::{self, Rows, RowsByDevice};
use super::status::{failure_of_the_server, wrapped_code};
use crate::model::Value;
use crate::net::Database;
use crate::setting::Invalid;
use crate::setting::table::Table;
use crate::sink::http::{self, Client};
use crate::sink::{Encoder, Failure, Message, MessageFormat, Sink, SinkConfig, SinkContext};

/// IoTDB's code for a value that does not fit the type of its series.
const TYPE_CLASH: u32 = 507;
/// IoTDB's code for a request that is aligned where its device is not, or the reverse.
const WRONG_ALIGNMENT: u32 = 609;

/// The sink's settings, which are those for reaching any HTTP server.
#[derive(Debug, PartialEq)]
pub struct Settings(http::Settings);

impl Settings {
    pub fn read(table: Table) -> Result<Self, Invalid> {
        let server = http::Settings::read(table)?;
        server.require_login()?;
        Ok(Self(server))
    }
}

impl SinkConfig for Settings {
    fn build(&self, context: &mut SinkContext<'_>) -> Result<Arc<dyn Sink>, Invalid> {
        Ok(Arc::new(IotdbSink(Client::new(&self.0, context.http)?)))
    }

    fn choose_encoder(&self, _: MessageFormat) -> Encoder {
        Encoder::Typed
    }

    fn http_servers(&self) -> &[http::Settings] {
        std::slice::from_ref(&self.0)
    }

    fn database(&self) -> Option<Database> {
        Some(Database::Iotdb)
    }
}

struct IotdbSink(Client);

/// The status in a reply's body. A failure arrives as HTTP 200, and only this status shows it.
#[derive(Deserialize)]
struct ReplyStatus {
    code: u32,
    message: Option<String>,
}

/// A failure with IoTDB's code, if IoTDB gave one.
struct CodedFailure(Option<u32>, Failure);

impl IotdbSink {
    /// Writes a message in one request where it can, and the rest device by device.
    async fn write(&self, message: &Message) -> Result<(), CodedFailure> {
        let mut devices = requests::by_device(&message.batches())
            .map_err(|cause| CodedFailure(None, Failure::refused(cause, "")))?;
        // `insertRecords` cannot take BLOBs, or floats that are not finite.
        let mut special = RowsByDevice::new();
        for (device, rows) in &mut devices {
            let rows = requests::extract(rows, |value| {
                matches!(value, Value::Blob(_)) || requests::is_not_finite(value)
            });
            if !rows.is_empty() {
                special.insert(device.clone(), rows);
            }
        }
        devices.retain(|_, rows| !rows.is_empty());
        if !devices.is_empty() {
            match self.post("insertRecords", requests::records(devices.iter(), false)).await {
                Err(CodedFailure(Some(TYPE_CLASH | WRONG_ALIGNMENT), _)) => self.write_apart(devices).await?,
                outcome => outcome?,
            }
        }
        self.write_apart(special).await
    }

    /// Writes each device on its own: first unaligned, and then aligned if that is refused. A new series must
    /// be aligned as its device is, which only a refusal shows.
    async fn write_apart(&self, devices: RowsByDevice) -> Result<(), CodedFailure> {
        for (device, rows) in devices {
            match self.write_device(&device, rows.clone(), false).await {
                Err(CodedFailure(Some(WRONG_ALIGNMENT), _)) => self.write_device(&device, rows, true).await?,
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// Writes one device's rows, each value by the kind of request that takes it.
    async fn write_device(
        &self,
        device: &String,
        mut rows: Rows,
        is_aligned: bool,
    ) -> Result<(), CodedFailure> {
        let not_finite = requests::extract(&mut rows, requests::is_not_finite);
        for tablet in requests::tablets(device, &not_finite, is_aligned) {
            self.post("insertTablet", tablet).await?;
        }
        let mut by_sql = requests::extract(&mut rows, |value| matches!(value, Value::Blob(_)));
        let records = async |rows: &Rows| {
            if rows.is_empty() {
                return Ok(());
            }
            self.post("insertRecords", requests::records([(device, rows)].into_iter(), is_aligned)).await
        };
        match records(&rows).await {
            // An average, or a number from JSON, is a DOUBLE only for want of a type. The series may have its own.
            Err(CodedFailure(Some(TYPE_CLASH), _)) => {
                for (time, row) in requests::extract(&mut rows, |value| matches!(value, Value::Double(_))) {
                    by_sql.entry(time).or_default().extend(row);
                }
                records(&rows).await?;
            }
            outcome => outcome?,
        }
        for statement in requests::statements(device, &by_sql, is_aligned) {
            self.post("nonQuery", json!({ "sql": statement })).await?;
        }
        Ok(())
    }

    /// Posts a write, and classifies the status in the reply's body.
    async fn post(&self, route: &str, body: Json) -> Result<(), CodedFailure> {
        let reply = self.call(route, &body).await.map_err(|failure| CodedFailure(None, failure))?;
        let Some(ReplyStatus { code, message }) = status(&reply) else {
            let cause = format!(
                "{} does not answer as IoTDB's REST service does; check that `endpoint` has the port of that service",
                self.0.endpoint()
            );
            return Err(CodedFailure(None, Failure::Hold { cause }));
        };
        let detail = message.unwrap_or_default();
        // The code is left out, so that the failure is not taken for a type clash and tried device by device.
        if code != 200
            && let Some(failure) = failure_of_the_server(&detail, self.0.endpoint())
        {
            return Err(CodedFailure(None, failure));
        }
        let code = if code == TYPE_CLASH { wrapped_code(&detail).unwrap_or(code) } else { code };
        let cause = format!("{} answered with IoTDB's code {code}", self.0.endpoint());
        let failure = match code {
            200 => return Ok(()),
            306 | 600..=603 | 606 | 611 | 900..1000 => Failure::retry(cause),
            // In a reply's body, 400 is no redirect, but a failed check of the user's rights.
            400 | 800..900 => Failure::Hold { cause: format!("{cause}; check the login and its privileges") },
            // The ConfigNode may have refused a path, or have been too busy to answer.
            _ if detail.contains("An error occurred when executing get") => {
                Failure::refused(cause, &detail).unsure()
            }
            500..=523 | 607 | 609 | 700 | 701 => Failure::refused(cause, &detail),
            _ => Failure::refused(cause, &detail).unsure(),
        };
        Err(CodedFailure(Some(code), failure))
    }

    /// Posts to a route of the REST API, and returns the reply's body.
    async fn call(&self, route: &str, body: &Json) -> Result<Vec<u8>, Failure> {
        match self.0.post(self.0.route(&format!("/rest/v2/{route}")), body.to_string().into()).await {
            Err(Failure::Refused { cause, detail })
                if status(detail.as_bytes()).is_some_and(|status| status.code == 303) =>
            {
                Err(Failure::Hold {
                    cause: format!(
                        "{cause}; IoTDB cannot read the login, as with a password that has a colon; change the password, or use `address`"
                    ),
                })
            }
            reply => reply,
        }
    }
}

/// Reads a reply's status. A reply that was cut at its limit still starts with its code.
fn status(reply: &[u8]) -> Option<ReplyStatus> {
    if let Ok(status) = serde_json::from_slice(reply) {
        return Some(status);
    }
    let start = reply.strip_prefix(br#"{"code":"#)?.get(..8)?;
    let (code, _) = str::from_utf8(start).ok()?.split_once(',')?;
    Some(ReplyStatus { code: code.parse().ok()?, message: None })
}

#[async_trait]
impl Sink for IotdbSink {
    fn timeout(&self) -> std::time::Duration {
        self.0.timeout()
    }

    async fn send(&self, message: &Message) -> Result<(), Failure> {
        self.write(message).await.map_err(|CodedFailure(_, failure)| failure)
    }

    /// Makes a query, since only that shows whether the login is good.
    async fn probe(&self) -> Result<(), String> {
        match self.call("query", &json!({ "sql": "show version" })).await {
            Ok(_) => Ok(()),
            Err(failure) => Err(failure.cause().into()),
        }
    }

    fn dead_letter(&self, message: &Message) -> Bytes {
        message.spell(requests::write_with_type)
    }
}
