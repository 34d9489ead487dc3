//! One MQTT 3.1.1 connection, packet by packet.
//!
//! rumqttc connects and frames packets. Its event loop is not polled after that: it would
//! acknowledge, resend and drop by its own rules, and cannot ping while we are not reading.

use std::fmt;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use rumqttc::{
    ConnectReturnCode, ConnectionError, Event, EventLoop, MqttOptions, Packet, QoS, StateError,
    TlsConfiguration, Transport,
};
use schemars::JsonSchema;
use serde::Deserialize;

use super::address::is_same_host;
use super::{SecretUrl, TlsSettings, root_cause};
use crate::setting::{Invalid, Secret};

/// The protocol's own limit. A lower one would drop the connection at each redelivery.
pub const MAX_PACKET_LEN: usize = (1 << 28) - 1;
const CONNECT_TIMEOUT_SECONDS: u64 = 5;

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

impl From<Qos> for QoS {
    fn from(qos: Qos) -> Self {
        match qos {
            Qos::Zero => Self::AtMostOnce,
            Qos::One => Self::AtLeastOnce,
            Qos::Two => Self::ExactlyOnce,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum MqttError {
    #[error("the broker refused the connection ({0:?}); check username and password")]
    Refused(ConnectReturnCode),
    #[error("{0}")]
    Broken(String),
}

impl From<StateError> for MqttError {
    fn from(cause: StateError) -> Self {
        Self::Broken(root_cause(&cause))
    }
}

/// A broker and a login.
#[derive(Debug, Clone, PartialEq)]
pub struct Broker {
    host: String,
    port: u16,
    login: Option<(String, Secret)>,
    tls: Option<TlsSettings>,
}

impl Broker {
    pub fn new(
        url: &SecretUrl,
        username: Option<&str>,
        password: Option<&Secret>,
        tls: &TlsSettings,
    ) -> Result<Self, Invalid> {
        let (encrypted, url) = (Self::is_encrypted(url)?, url.expose());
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
        })
    }

    pub fn is_encrypted(url: &SecretUrl) -> Result<bool, Invalid> {
        match url.expose().scheme() {
            "mqtt" | "tcp" => Ok(false),
            "mqtts" | "tls" | "ssl" => Ok(true),
            _ => Err(Invalid::new("url", "must start with mqtt:// or mqtts://")),
        }
    }

    /// As far as the addresses tell.
    pub fn is_same_server(&self, other: &Self) -> bool {
        self.port == other.port && is_same_host(&self.host, &other.host)
    }

    pub fn dialer(&self) -> Result<Dialer, Invalid> {
        Ok(Dialer { tls: self.tls.as_ref().map(TlsSettings::connector).transpose()?, broker: self.clone() })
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

/// A broker whose certificates have been loaded.
pub struct Dialer {
    pub broker: Broker,
    tls: Option<native_tls::TlsConnector>,
}

impl Dialer {
    /// `client_id` is not empty, and `keep_alive` is from 1 to 65,535 seconds.
    pub async fn connect(
        &self,
        client_id: &str,
        persistent: bool,
        keep_alive: Duration,
    ) -> Result<Connection, MqttError> {
        let mut options = MqttOptions::new(client_id, &self.broker.host, self.broker.port);
        options.set_keep_alive(keep_alive).set_clean_session(!persistent).set_inflight(1);
        options.set_max_packet_size(MAX_PACKET_LEN, usize::MAX);
        if let Some((username, password)) = self.broker.exposed_login() {
            options.set_credentials(username, password);
        }
        if let Some(tls) = &self.tls {
            options.set_transport(Transport::Tls(TlsConfiguration::NativeConnector(tls.clone())));
        }
        let mut inner = EventLoop::new(options, 1);
        inner.network_options.set_tcp_nodelay(true);
        inner.network_options.set_connection_timeout(CONNECT_TIMEOUT_SECONDS);
        match inner.poll().await {
            Ok(event) => {
                let session_present =
                    matches!(event, Event::Incoming(Packet::ConnAck(reply)) if reply.session_present);
                Ok(Connection { inner, session_present })
            }
            Err(ConnectionError::ConnectionRefused(ConnectReturnCode::ServiceUnavailable)) => {
                Err(MqttError::Broken("the broker says that it is unavailable".into()))
            }
            Err(ConnectionError::ConnectionRefused(code)) => Err(MqttError::Refused(code)),
            Err(cause) => {
                Err(MqttError::Broken(format!("cannot connect to {}: {}", self.broker, root_cause(&cause))))
            }
        }
    }

    /// Connects and leaves again, under an id that no session has.
    pub async fn probe(&self) -> Result<(), MqttError> {
        self.end_session(&format!("afterwrite-check-{}", std::process::id())).await
    }

    /// Makes the broker drop what it holds for this client.
    pub async fn end_session(&self, client_id: &str) -> Result<(), MqttError> {
        self.connect(client_id, false, Duration::from_secs(10)).await?.send([Packet::Disconnect]).await
    }
}

pub struct Connection {
    inner: EventLoop,
    pub session_present: bool,
}

impl Connection {
    /// Cancelling this loses nothing.
    pub async fn read(&mut self) -> Result<Packet, MqttError> {
        Ok(self.inner.network.as_mut().ok_or(StateError::ConnectionAborted)?.read().await?)
    }

    pub async fn send(&mut self, packets: impl IntoIterator<Item = Packet>) -> Result<(), MqttError> {
        let network = self.inner.network.as_mut().ok_or(StateError::ConnectionAborted)?;
        for packet in packets {
            network.write(packet).await?;
        }
        Ok(network.flush().await?)
    }
}
