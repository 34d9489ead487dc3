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
    /// The broker, as "mqtt://host:1883" or "mqtts://host:8883". Give this, or `host` and `port`.
    url: Option<SecretUrl>,
    /// The MQTT broker's host name or address, in place of `url`.
    host: Option<String>,
    /// The port that goes with `host`. The default is 1883.
    port: Option<Count<65_535>>,
    /// The user name to log in with.
    username: Option<String>,
    /// The password that goes with `username`.
    password: Option<Secret>,
    /// PEM files for TLS: `ca_file` in place of the system's authorities, and the client's `cert_file` and
    /// `key_file`.
    #[serde(default)]
    tls: TlsSettings,
    /// The protocol to offer by ALPN over TLS, such as "x-amzn-mqtt-ca" for AWS IoT Core on port 443.
    alpn: Option<String>,
    /// The version of MQTT: "5", "3.1.1", or the default "auto", which takes 5 where the broker has it.
    /// Without MQTT 5, a publish that the broker denies counts as delivered.
    #[serde(default = "newest_version", deserialize_with = "setting::any_case")]
    protocol_version: MqttVersion,
    /// The client id to connect with. With one, the sink has a single connection. By default each connection
    /// gets a new id.
    client_id: Option<String>,
    /// MQTT's keep-alive time, from "1s" to "18h". An idle connection pings twice in that time. The default
    /// is "60s".
    #[serde(default = "Period::seconds::<60>")]
    keep_alive: Period,
    /// The MQTT topic to publish to. It may hold {{.device}} and {{.measurement}}.
    pub(super) topic: Topic,
    /// MQTT's quality of service: `exactly_once`, which is the default, `at_least_once` or `at_most_once`; or
    /// 2, 1 or 0.
    #[serde(default = "exactly_once", deserialize_with = "setting::any_case")]
    pub(super) qos: Qos,
    /// Whether MQTT messages are published with the retain flag. The default is false.
    #[serde(default)]
    pub(super) retain: bool,
    /// The number of connections to the broker. Sinks with the same broker and login share the largest pool
    /// that one asks for. The default is `forward.mqtt_pool_size`.
    pub(super) pool_size: Option<Count<1000>>,
    /// The wait between attempts to connect to the MQTT broker. A bare number is milliseconds. The default is
    /// "10ms".
    #[serde(default = "ten_millis", deserialize_with = "millis_or_period")]
    #[schemars(extend("type" = ["string", "integer"]))]
    pub(super) reconnect_delay: Period,
    /// The most attempts to connect to the MQTT broker within one send. The default is 3.
    #[serde(default = "Count::<1000>::of::<3>")]
    pub(super) connect_attempts_max: Count<1000>,
    /// How long to wait for the broker's acknowledgement. The default is "30s".
    #[serde(default = "Period::seconds::<30>")]
    pub(super) timeout: Period,
    /// The largest packet to send; with MQTT 3.1.1, set it to the broker's limit. The default is "255MiB", or
    /// "1MB" in the format `iotdb`.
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
                "must be 1 where there is a `client_id`, since a broker gives an id one connection",
            ));
        }
        if format == MessageFormat::Alerts && settings.topic.has_placeholders() {
            return Err(Invalid::new("topic", "can hold no placeholders where the format is alerts"));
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
