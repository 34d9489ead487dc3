//! An MQTT broker's address and login, and how a connection to it is made.

use std::fmt;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use percent_encoding::percent_decode_str;
use rumqttc::{Connect, Login, Packet, QoS};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::mqtt_connection::Socket;
use super::{Connection, Reason, SecretUrl, TlsSettings, root_cause};
use crate::setting::{Invalid, Period, Secret};

/// The longest packet, which is the protocol's own limit. A lower one would drop the connection at each
/// redelivery.
pub const MAX_PACKET_LEN: usize = (1 << 28) - 1;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// MQTT's quality of service, as the configuration gives it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(extend("type" = ["string", "integer"], "enum" = ["at_most_once", "at_least_once", "exactly_once", 0, 1, 2]))]
pub enum Qos {
    #[serde(rename = "at_most_once", alias = "0")]
    Zero,
    #[serde(rename = "at_least_once", alias = "1")]
    One,
    #[serde(rename = "exactly_once", alias = "2")]
    Two,
}

impl Qos {
    /// Returns the advice that ends the error message for a broker that does not answer.
    pub fn advice(self) -> &'static str {
        if self == Self::Two { "; some brokers have no QoS 2, so try qos = 1" } else { "" }
    }
}

impl From<Qos> for QoS {
    fn from(qos: Qos) -> Self {
        match qos {
            Qos::Zero => Self::AtMostOnce,
            Qos::One => Self::AtLeastOnce,
            Qos::Two => Self::ExactlyOnce,
        }
    }
}

/// The values of the key `protocol_version`. `Auto` is MQTT 5 where the broker has it, and else 3.1.1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[schemars(extend("type" = ["string", "integer"], "enum" = ["auto", "3.1.1", "5", 5]))]
pub enum MqttVersion {
    #[serde(rename = "auto")]
    Auto,
    #[serde(rename = "3.1.1")]
    V3,
    #[serde(rename = "5", alias = "5.0")]
    V5,
}

/// Checks the keys `client_id` and `keep_alive`.
pub fn check_session(client_id: Option<&str>, keep_alive: Period) -> Result<(), Invalid> {
    if client_id.is_some_and(|id| !(1..=u16::MAX.into()).contains(&id.len())) {
        return Err(Invalid::new("client_id", format!("must have from 1 to {} bytes", u16::MAX)));
    }
    if !(1..=u16::MAX.into()).contains(&keep_alive.0.as_secs()) {
        return Err(Invalid::new("keep_alive", "must be from 1s to 18h"));
    }
    Ok(())
}

/// Why a connection failed: the broker refused it, the broker ended it with a reason, or it broke.
#[derive(Debug, thiserror::Error)]
pub enum MqttError {
    #[error("the broker refused the connection ({0}); {advice}", advice = advice_for(*.0))]
    Refused(Reason),
    #[error("the broker ended the connection ({0})")]
    Disconnected(Reason),
    #[error("{0}")]
    Broken(String),
}

impl MqttError {
    pub fn closed() -> Self {
        Self::Broken("the broker closed the connection".into())
    }
}

fn advice_for(refusal: Reason) -> &'static str {
    match refusal {
        // Mosquitto answers so to 3.1.1 if the keep-alive is above its max_keepalive.
        Reason::CLIENT_ID_INVALID => {
            "set another client id with `client_id`, or a `keep_alive` within its maximum"
        }
        Reason::UNSUPPORTED_VERSION => "set `protocol_version` to one that it speaks",
        _ => "check username and password",
    }
}

impl From<io::Error> for MqttError {
    fn from(cause: io::Error) -> Self {
        Self::Broken(root_cause(&cause))
    }
}

impl From<rumqttc::Error> for MqttError {
    fn from(cause: rumqttc::Error) -> Self {
        Self::Broken(format!("what the broker sent is not an MQTT 3.1.1 packet: {cause}"))
    }
}

/// A subscription's topic filter, less the `$share/GROUP/` of a shared one.
pub fn unshared_filter(topic: &str) -> &str {
    match topic.strip_prefix("$share/") {
        Some(shared) => shared.split_once('/').map_or("", |(_group, filter)| filter),
        None => topic,
    }
}

/// Whether a topic matches a filter.
pub fn filter_matches(filter: &str, topic: &str) -> bool {
    let mut levels = topic.split('/');
    for wanted in filter.split('/') {
        match (wanted, levels.next()) {
            ("#", _) => return true,
            (_, Some(level)) if wanted == "+" || wanted == level => {}
            _ => return false,
        }
    }
    levels.next().is_none()
}

/// A broker and a login.
#[derive(Debug, Clone, PartialEq)]
pub struct Broker {
    host: String,
    port: u16,
    login: Option<(String, Secret)>,
    tls: Option<TlsSettings>,
    /// The protocol that is offered by ALPN.
    alpn: Option<String>,
}

impl Broker {
    pub fn new(
        url: &SecretUrl,
        username: Option<&str>,
        password: Option<&Secret>,
        tls: &TlsSettings,
    ) -> Result<Self, Invalid> {
        let encrypted = Self::is_encrypted(url)?;
        let url = url.expose();
        tls.check_scheme(encrypted, "mqtts")?;
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let username = username.map_or_else(|| decoded(url.username()), String::from);
        let password = password.cloned().or_else(|| url.password().map(|text| decoded(text).into()));
        if username.is_empty() && password.is_some() {
            return Err(Invalid::new("password", "needs a username"));
        }
        Ok(Self {
            host: url.host_str().unwrap_or_default().to_lowercase(),
            port: url.port().unwrap_or(if encrypted { 8883 } else { 1883 }),
            login: (!username.is_empty()).then(|| (username, password.unwrap_or_default())),
            tls: encrypted.then(|| tls.clone()),
            alpn: None,
        })
    }

    /// Sets the protocol that is offered by ALPN, as brokers that share port 443 with HTTPS need.
    pub fn with_alpn(self, protocol: Option<&str>) -> Result<Self, Invalid> {
        match protocol {
            Some(_) if self.tls.is_none() => {
                Err(Invalid::new("alpn", "has no effect unless the URL starts with mqtts://"))
            }
            Some(name) if !(1..=255).contains(&name.len()) => {
                Err(Invalid::new("alpn", "must have from 1 to 255 bytes"))
            }
            _ => Ok(Self { alpn: protocol.map(String::from), ..self }),
        }
    }

    /// Whether the URL's scheme asks for TLS. Fails for a scheme that is not MQTT's.
    pub fn is_encrypted(url: &SecretUrl) -> Result<bool, Invalid> {
        match url.expose().scheme() {
            "mqtt" | "tcp" => Ok(false),
            "mqtts" | "tls" | "ssl" => Ok(true),
            _ => Err(Invalid::new("url", "must start with mqtt:// or mqtts://")),
        }
    }

    /// Loads the certificates, and connects to nothing.
    pub fn dialer(&self, version: MqttVersion) -> Result<Dialer, Invalid> {
        let tls =
            self.tls.as_ref().map(|tls| tls.connector_for(self.alpn.as_deref().as_slice())).transpose()?;
        Ok(Dialer { tls, broker: self.clone(), version, has_spoken_v5: false.into() })
    }

    fn exposed_login(&self) -> Option<(&str, &str)> {
        self.login.as_ref().map(|(username, password)| (username.as_str(), password.expose()))
    }
}

impl fmt::Display for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// Makes connections to a broker whose certificates have been loaded.
pub struct Dialer {
    pub broker: Broker,
    pub version: MqttVersion,
    tls: Option<super::TlsConnector>,
    /// Whether the broker has ever answered in MQTT 5. Its silence then means trouble, and not an older version.
    has_spoken_v5: AtomicBool,
}

impl Dialer {
    /// Connects and logs in. `client_id` must not be empty, and `keep_alive` must be from 1 to 65,535
    /// seconds.
    pub async fn connect(
        &self,
        client_id: &str,
        persistent: bool,
        keep_alive: Duration,
    ) -> Result<Connection, MqttError> {
        let request = Connect {
            keep_alive: keep_alive.as_secs().try_into().unwrap_or(u16::MAX),
            clean_session: !persistent,
            login: self.broker.exposed_login().map(|(username, password)| Login::new(username, password)),
            ..Connect::new(client_id)
        };
        let cause = match self.negotiate(request).await {
            Err(MqttError::Broken(cause)) => cause,
            Err(MqttError::Refused(reason)) if reason.may_pass() => format!("the broker says: {reason}"),
            connected_or_refused => return connected_or_refused,
        };
        Err(MqttError::Broken(format!("cannot connect to {}: {cause}", self.broker)))
    }

    /// Logs in with the wanted version. A broker without MQTT 5 should refuse that version, but some just hang up.
    async fn negotiate(&self, request: Connect) -> Result<Connection, MqttError> {
        let mut connection = Connection::new(in_time(self.open()).await?, self.version != MqttVersion::V3);
        let outcome = in_time(connection.log_in(request.clone())).await;
        let lacks_v5 = match &outcome {
            Err(MqttError::Refused(Reason::UNSUPPORTED_VERSION)) => true,
            Err(MqttError::Broken(_)) => !self.has_spoken_v5.load(Relaxed),
            _ => {
                self.has_spoken_v5.store(connection.is_v5, Relaxed);
                false
            }
        };
        if !lacks_v5 || self.version != MqttVersion::Auto {
            return outcome.map(|()| connection);
        }
        drop(connection);
        let mut connection = Connection::new(in_time(self.open()).await?, false);
        in_time(connection.log_in(request)).await?;
        Ok(connection)
    }

    /// Opens the socket, with TLS if the broker has it.
    async fn open(&self) -> Result<Box<dyn Socket>, MqttError> {
        // A URL has an IPv6 address in brackets, and a certificate has it without.
        let host = self.broker.host.trim_matches(['[', ']']);
        let socket = TcpStream::connect((host, self.broker.port)).await?;
        socket.set_nodelay(true)?;
        let socket = super::tcp::PausableStream::Watched(socket);
        let Some(tls) = &self.tls else {
            return Ok(Box::new(socket));
        };
        Ok(Box::new(tls.connect(host, socket).await.map_err(|cause| MqttError::Broken(cause.to_string()))?))
    }

    /// Connects and leaves again, under an id that no session has.
    pub async fn probe(&self) -> Result<(), MqttError> {
        self.end_session(&format!("afterwrite-check-{}", std::process::id())).await
    }

    /// Makes the broker drop what it holds for this client.
    pub async fn end_session(&self, client_id: &str) -> Result<(), MqttError> {
        let mut connection = self.connect(client_id, false, Duration::from_secs(10)).await?;
        connection.send([Packet::Disconnect]).await
    }
}

/// Gives one step of connecting its time.
async fn in_time<T>(step: impl Future<Output = Result<T, MqttError>>) -> Result<T, MqttError> {
    timeout(CONNECT_TIMEOUT, step).await.map_err(|_| MqttError::Broken("no answer in time".into()))?
}

#[test]
fn a_filter_matches_by_whole_levels() {
    for (filter, topic, expected) in [
        ("a/+/c", "a/b/c", true),
        ("a/+", "a/b/c", false),
        ("a/+/c", "a/b", false),
        ("a/#", "a", true),
        ("+/温度", "é/温度", true),
        ("a/b", "a/B", false),
    ] {
        assert_eq!(filter_matches(filter, topic), expected, "{filter} {topic}");
    }
}
