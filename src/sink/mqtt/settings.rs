//! The `mqtt` sink's settings.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};

use super::pool::PoolKey;
use super::topic::Topic;
use crate::net::{Broker, MAX_PACKET_LEN, MqttVersion, Qos, SecretUrl, TlsSettings, check_session};
use crate::setting::table::{Table, typed};
use crate::setting::{self, Count, Invalid, Period, Secret, Size};
use crate::sink::MessageFormat;
use crate::sink::shape::Shape;

/// The default `max_message_size` for the format `iotdb`. IoTDB's default limit for a whole packet is 1 MiB.
const IOTDB_MESSAGE_SIZE: &str = "1MB";
/// The largest `max_message_size`, which leaves room in a packet for the longest topic.
const MAX_MESSAGE_SIZE: u64 = (MAX_PACKET_LEN - (1 << 20)) as u64;

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    url: Option<SecretUrl>,
    host: Option<String>,
    port: Option<Count<65_535>>,
    username: Option<String>,
    password: Option<Secret>,
    #[serde(default)]
    tls: TlsSettings,
    alpn: Option<String>,
    #[serde(default = "newest_version", deserialize_with = "setting::any_case")]
    protocol_version: MqttVersion,
    client_id: Option<String>,
    #[serde(default = "Period::seconds::<60>")]
    keep_alive: Period,
    pub(super) topic: Topic,
    #[serde(default = "exactly_once", deserialize_with = "setting::any_case")]
    pub(super) qos: Qos,
    #[serde(default)]
    pub(super) retain: bool,
    pub(super) pool_size: Option<Count<1000>>,
    #[serde(default = "ten_millis", deserialize_with = "millis_or_period")]
    #[schemars(extend("type" = ["string", "integer"]))]
    pub(super) reconnect_delay: Period,
    #[serde(default = "Count::<1000>::of::<3>")]
    pub(super) connect_attempts_max: Count<1000>,
    #[serde(default = "Period::seconds::<30>")]
    pub(super) timeout: Period,
    #[serde(default = "Size::bytes::<MAX_MESSAGE_SIZE>")]
    pub(super) max_message_size: Size,
    /// Whether the format is `iotdb`.
    #[serde(skip)]
    pub(super) is_for_iotdb: bool,
    #[serde(skip)]
    pub(super) shape: Shape,
}

fn newest_version() -> MqttVersion {
    MqttVersion::Auto
}

fn exactly_once() -> Qos {
    Qos::Two
}

fn ten_millis() -> Period {
    Period::millis(10)
}

/// Reads a period, or a bare number of milliseconds, which is how ForwardTrigger gives `reconnect_delay`.
fn millis_or_period<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Period, D::Error> {
    let text = String::deserialize(deserializer)?;
    match text.trim().parse::<u32>() {
        Ok(millis) => Ok(Period::millis(millis.into())),
        Err(_) => Period::try_from(text).map_err(de::Error::custom),
    }
}

impl Settings {
    pub fn read(mut table: Table, format: MessageFormat) -> Result<Self, Invalid> {
        let is_for_iotdb = format == MessageFormat::Iotdb;
        if is_for_iotdb {
            table.entry("max_message_size".into()).or_insert(IOTDB_MESSAGE_SIZE.into());
        }
        let settings = Shape::read_with(table, format, |shape, table| {
            Ok(Self { is_for_iotdb, shape, ..typed(table)? })
        })?;
        check_session(settings.client_id.as_deref(), settings.keep_alive)?;
        if settings.client_id.is_some() && settings.pool_size.is_some_and(|size| size.0 > 1) {
            return Err(Invalid::new(
                "pool_size",
                "is 1 where there is a `client_id`, since a broker gives an id one connection",
            ));
        }
        if format == MessageFormat::Alerts && settings.topic.has_placeholders() {
            return Err(Invalid::new("topic", "has no placeholders where the format is alerts"));
        }
        settings.timeout.positive("timeout")?;
        settings.max_message_size.within("max_message_size", 128, MAX_MESSAGE_SIZE)?;
        settings.broker()?;
        Ok(settings)
    }

    pub(super) fn pool_key(&self) -> Result<PoolKey, Invalid> {
        Ok(PoolKey {
            broker: self.broker()?,
            version: self.protocol_version,
            client_id: self.client_id.clone(),
            keep_alive: Duration::from_secs(self.keep_alive.0.as_secs()),
        })
    }

    pub fn broker(&self) -> Result<Broker, Invalid> {
        let url = match (&self.url, &self.host, self.port) {
            (Some(url), None, None) => url.clone(),
            (None, Some(host), port) => {
                let host = host
                    .parse::<std::net::Ipv6Addr>()
                    .map_or_else(|_| host.clone(), |address| format!("[{address}]"));
                let host = url::Host::parse(&host)
                    .map_err(|_| Invalid::new("host", "expected a bare host name or address"))?;
                let url = format!("mqtt://{host}:{}", port.map_or(1883, |port| port.0));
                SecretUrl::try_from(url).map_err(|problem| Invalid::new("host", problem))?
            }
            _ => return Err(Invalid::new("", "name the broker either by `url`, or by `host` and `port`")),
        };
        Broker::new(&url, self.username.as_deref(), self.password.as_ref(), &self.tls)?
            .with_alpn(self.alpn.as_deref())
    }
}
