//! How to reach a Kafka cluster, for sources and sinks alike.

use std::collections::BTreeMap;
use std::sync::mpsc;
use std::time::Duration;

use config::ValueKind;
use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseProducer, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext};
use schemars::JsonSchema;
use serde::Deserialize;
use tracing::debug;

use super::{Address, TlsSettings, tls};
use crate::setting::table::{Table, typed, typed_part};
use crate::setting::{self, Invalid, Secret, is_secret};

/// How long a broker has to answer a question.
pub const TIMEOUT: Duration = Duration::from_secs(3);
/// The properties that a user cannot set, because the delivery contract rests on them or a key of ours sets
/// them.
const FIXED_PROPERTIES: [&str; 14] = [
    "acks",
    "request.required.acks",
    "enable.idempotence",
    "transactional.id",
    "delivery.report.only.error",
    "enable.auto.commit",
    "auto.commit.enable",
    "enable.auto.offset.store",
    "auto.offset.reset",
    "enable.partition.eof",
    "bootstrap.servers",
    "metadata.broker.list",
    "group.id",
    "group.instance.id",
];
/// Pairs of properties: our default for the first is dropped if the user sets the second. The second is
/// another name for the first, or a value that the first must not be below.
const YIELDING: [[&str; 2]; 7] = [
    ["max.partition.fetch.bytes", "fetch.message.max.bytes"],
    ["sasl.mechanism", "sasl.mechanisms"],
    ["compression.type", "compression.codec"],
    ["linger.ms", "queue.buffering.max.ms"],
    ["message.timeout.ms", "delivery.timeout.ms"],
    ["fetch.max.bytes", "message.max.bytes"],
    ["reconnect.backoff.max.ms", "reconnect.backoff.ms"],
];

/// The SASL mechanism of a login.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
enum Mechanism {
    #[default]
    #[serde(rename = "plain")]
    Plain,
    #[serde(rename = "scram-sha-256")]
    ScramSha256,
    #[serde(rename = "scram-sha-512")]
    ScramSha512,
}

/// The settings for reaching a Kafka cluster: brokers, login, TLS and librdkafka's properties.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
pub struct Cluster {
    /// Kafka's brokers, each as `host` or `host:port`. The default port is 9092.
    #[serde(deserialize_with = "setting::list")]
    pub brokers: Vec<Address<9092>>,
    /// The user of a SASL login. It needs `password`. By default there is no login.
    username: Option<String>,
    /// The password of `username`. `password_file` reads it from a file instead.
    password: Option<Secret>,
    /// The mechanism of the login: `plain`, which is the default, `scram-sha-256` or `scram-sha-512`.
    #[serde(default, deserialize_with = "setting::some_any_case")]
    sasl_mechanism: Option<Mechanism>,
    /// `true` connects with TLS and trusts the system's authorities, and a table can name `ca_file`,
    /// `cert_file` and `key_file`. The default is `false`.
    #[serde(default, deserialize_with = "tls::switch")]
    #[schemars(extend("type" = ["object", "boolean"]))]
    tls: Option<TlsSettings>,
    /// Further properties of librdkafka, such as `{ "client.rack" = "a" }`, which override afterwrite's
    /// defaults. Those that delivery rests on, such as `acks`, are refused. `properties_file` reads their
    /// values from files.
    #[serde(default)]
    properties: BTreeMap<String, Secret>,
}

/// Joins nested keys with dots, since TOML reads `linger.ms` without quotes as a table.
fn flattened(table: Table) -> Table {
    let mut flat = Table::new();
    for (name, value) in table {
        if let ValueKind::Table(inner) = value.kind {
            flat.extend(flattened(inner).into_iter().map(|(rest, value)| (format!("{name}.{rest}"), value)));
        } else {
            flat.insert(name, value);
        }
    }
    flat
}

impl Cluster {
    /// Reads the keys for the cluster from a source's or a sink's table, and the other keys as `T`.
    pub fn read_with<T: serde::de::DeserializeOwned>(mut table: Table) -> Result<(Self, T), Invalid> {
        if let Some(ValueKind::Table(properties)) = table.get_mut("properties").map(|value| &mut value.kind) {
            *properties = flattened(std::mem::take(properties));
        }
        typed_part(table, |cluster, rest| Ok((cluster, typed(rest)?)))
    }

    /// Whether the two clusters have a broker in common, as far as the names tell.
    pub fn is_same(&self, other: &Self) -> bool {
        self.brokers.iter().any(|own| other.brokers.iter().any(|broker| own.is_same_server(broker)))
    }

    /// Whether the brokers run the group, as they can from Kafka 4 on, with their own timeouts and assignor.
    pub fn has_consumer_protocol(&self) -> bool {
        self.properties
            .get("group.protocol")
            .is_some_and(|name| name.expose().eq_ignore_ascii_case("consumer"))
    }

    /// The `security.protocol` that `tls` and `username` call for.
    fn own_protocol(&self) -> &'static str {
        match (self.username.is_some(), self.tls.is_some()) {
            (false, false) => "plaintext",
            (false, true) => "ssl",
            (true, false) => "sasl_plaintext",
            (true, true) => "sasl_ssl",
        }
    }

    /// Names the settings for encryption and login that the protocol in effect does not use.
    pub fn warnings(&self) -> Vec<String> {
        let stated = self.properties.get("security.protocol").map(|name| name.expose().to_lowercase());
        let protocol = stated.as_deref().unwrap_or(self.own_protocol());
        let mut warnings = Vec::new();
        for (part, key, is_set, result) in [
            ("ssl", "tls", self.tls.is_some(), "nothing is encrypted"),
            ("sasl", "username", self.username.is_some(), "there is no login"),
        ] {
            if protocol.contains(part) {
                continue;
            }
            let property = self.properties.keys().find(|name| name.split('.').next() == Some(part));
            if is_set {
                warnings.push(format!("the property security.protocol overrides `{key}`, so {result}"));
            } else if let Some(property) = property {
                warnings.push(format!("the property {property} has no effect without `{key}`, so {result}"));
            }
        }
        warnings
    }

    /// Builds and checks a client's configuration. `own` are the caller's properties, which the user's
    /// `properties` override.
    pub fn config(&self, own: &[(&str, &str)]) -> Result<ClientConfig, Invalid> {
        if self.brokers.is_empty() {
            return Err(Invalid::new("brokers", "needs the address of at least one broker"));
        }
        let mut config = ClientConfig::new();
        config.set_log_level(RDKafkaLogLevel::Debug);
        config.set("bootstrap.servers", Address::list(&self.brokers)).set("client.id", "afterwrite");
        config.set("reconnect.backoff.max.ms", "2500").set("socket.keepalive.enable", "true");
        config.set("enable.metrics.push", "false");
        match (&self.username, &self.password, self.sasl_mechanism) {
            (Some(username), Some(password), mechanism) => {
                let name = match mechanism.unwrap_or_default() {
                    Mechanism::Plain => "PLAIN",
                    Mechanism::ScramSha256 => "SCRAM-SHA-256",
                    Mechanism::ScramSha512 => "SCRAM-SHA-512",
                };
                config.set("sasl.username", username).set("sasl.password", password.expose());
                config.set("sasl.mechanism", name);
            }
            (None, None, None) => {}
            (None, None, Some(_)) => {
                return Err(Invalid::new("sasl_mechanism", "needs `username` and `password`"));
            }
            _ => return Err(Invalid::new("", "a login needs `username` and `password` together")),
        }
        config.set("security.protocol", self.own_protocol());
        if let Some(tls) = &self.tls {
            match tls.authorities_pem() {
                Some(pem) => config.set("ssl.ca.pem", pem),
                None => config.set("ssl.ca.location", "probe"),
            };
            if let Some([certificate, key]) = tls.identity_pem() {
                config.set("ssl.certificate.pem", certificate).set("ssl.key.pem", key);
            }
        }
        for (name, value) in own {
            config.set(*name, *value);
        }
        for [ours, theirs] in YIELDING {
            if self.properties.contains_key(theirs) {
                config.remove(ours);
            }
        }
        for (name, value) in &self.properties {
            if FIXED_PROPERTIES.contains(&name.trim_start_matches("topic.")) {
                return Err(Invalid::new(
                    &format!("properties.{name}"),
                    "is set by afterwrite itself; leave it out",
                ));
            }
            config.set(name, value.expose());
        }
        config.create_native_config().map_err(invalid)?;
        Ok(config)
    }

    /// Checks that the TLS files can be used.
    pub fn check_files(&self) -> Result<(), Invalid> {
        if let Some(tls) = &self.tls {
            tls.connector()?;
        }
        Ok(())
    }

    /// Asks the cluster about the topics, and returns the missing ones. No topic is created.
    pub async fn probe(&self, topics: &[String]) -> Result<Vec<String>, String> {
        let config =
            self.config(&[("allow.auto.create.topics", "false")]).map_err(|invalid| invalid.to_string())?;
        let topics = topics.to_vec();
        let ask = move || {
            let client: BaseProducer<Reporter> =
                config.create_with_context(Reporter::default()).map_err(|cause| invalid(cause).problem)?;
            let mut missing = Vec::new();
            for topic in topics {
                match partition_count(client.client(), &topic) {
                    Ok(Some(_)) => {}
                    Ok(None) => missing.push(topic),
                    Err(cause) => {
                        // Polling gives the library's own errors to the reporter.
                        client.poll(Duration::from_millis(50));
                        return Err(client.context().explain(&cause));
                    }
                }
            }
            Ok(missing)
        };
        tokio::task::spawn_blocking(ask).await.map_err(|cause| cause.to_string())?
    }
}

/// Turns the library's error into a configuration error, and masks any secret value that its message quotes.
pub fn invalid(error: KafkaError) -> Invalid {
    match error {
        KafkaError::ClientConfig(_, problem, name, value) => {
            let is_hidden =
                !value.is_empty() && (is_secret(&name) || name.contains("key") || name.starts_with("sasl."));
            Invalid::new(
                &format!("properties.{name}"),
                if is_hidden { problem.replace(&value, "******") } else { problem },
            )
        }
        other => Invalid::new("properties", other),
    }
}

/// Checks that Kafka allows a topic's name. The error is reported under `key`.
pub fn check_topic(key: &str, topic: &str) -> Result<(), Invalid> {
    if !super::is_kafka_name(topic) {
        return Err(Invalid::new(
            key,
            format!("{topic:?} is not a topic: a name has from 1 to 249 letters, digits, . _ and -"),
        ));
    }
    Ok(())
}

/// Asks how many partitions a topic has, and blocks until the answer. Returns `None` if there is no such
/// topic.
pub fn partition_count<C: ClientContext>(
    client: &rdkafka::client::Client<C>,
    topic: &str,
) -> Result<Option<u32>, KafkaError> {
    let metadata = client.fetch_metadata(Some(topic), TIMEOUT)?;
    let Some(topic) = metadata.topics().first() else { return Ok(None) };
    match topic.error().map(Code::from) {
        Some(Code::UnknownTopicOrPartition | Code::LeaderNotAvailable) => Ok(None),
        Some(code) => Err(KafkaError::MetadataFetch(code)),
        None => Ok(Some(topic.partitions().len() as u32)),
    }
}

/// Runs `close` on a thread of its own and waits at most `wait` for it, since closing a client can block
/// without end.
pub fn close_within(wait: Duration, close: impl FnOnce() + Send + 'static) {
    let (done, closed) = mpsc::channel::<()>();
    // If no thread can be started, dropping the closure closes the client on this thread instead.
    let _ = std::thread::Builder::new().spawn(move || {
        close();
        drop(done);
    });
    // The wait ends when the client is closed or the time is up, and either will do.
    let _ = closed.recv_timeout(wait);
}

/// Keeps the last error that the library reported, which tells more than the error that a call ends with.
#[derive(Debug, Default)]
pub struct Reporter {
    last: Mutex<Option<(Code, String)>>,
}

impl Reporter {
    /// Whether an error was reported since the last [`Self::clear`].
    pub fn has_trouble(&self) -> bool {
        self.last.lock().is_some()
    }

    pub fn is_login_refused(&self) -> bool {
        matches!(*self.last.lock(), Some((Code::Authentication | Code::SSL, _)))
    }

    /// Returns the reason that was last reported, or else the text of `error`.
    pub fn explain(&self, error: &KafkaError) -> String {
        self.last.lock().as_ref().map_or_else(|| error.to_string(), |(_, reason)| reason.clone())
    }

    pub fn clear(&self) {
        self.last.lock().take();
    }
}

impl ClientContext for Reporter {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, text: &str) {
        debug!(facility, text, "librdkafka says");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let code = error.rdkafka_error_code().unwrap_or(Code::Unknown);
        let mut last = self.last.lock();
        // "All brokers down" says less than an error that came before it.
        if code != Code::AllBrokersDown || last.is_none() {
            *last = Some((code, reason.into()));
        }
    }
}

impl ProducerContext for Reporter {
    type DeliveryOpaque = ();

    fn delivery(&self, _: &DeliveryResult<'_>, (): ()) {}
}
