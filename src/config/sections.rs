//! The settings outside the named tables.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};

use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, de};

use super::trigger::{BATCH_BYTES, BatchSize, QueueNumber, QueueSize};
use crate::matching::Pattern;
use crate::net::{ServerTls, check_instance_id};
use crate::setting::{self, Count, FilePath, Invalid, Period, Size};
use crate::sink::PoolSizes;

/// The top-level keys, and the sections that occur only once.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct General {
    /// The folder for the journal, progress, what SQL has made, the state of triggers and dead letters. Only
    /// one process can use it, and a change needs a restart.
    pub data_dir: Option<FilePath>,
    /// The default `instance_id` of Kafka sources and streams. Each worker of a group needs its own.
    pub instance_id: Option<String>,
    /// The only folder that scripts and Avro schemas are loaded from. The default is "triggers", beside this
    /// file.
    #[serde(default = "triggers_folder")]
    pub trigger_root_dir: FilePath,
    /// Kuiper's file with the brokers of MQTT streams. The default is "mqtt_source.yaml", beside this file.
    #[serde(default = "kuiper_file")]
    pub mqtt_source_file: FilePath,
    /// The longest that a stop takes. Up to half of it is spent on delivering the backlog. The default is
    /// "8s".
    #[serde(default = "Period::seconds::<8>")]
    pub shutdown_timeout: Period,
    /// The HTTP server for metrics, probes, the status page and the API.
    #[serde(default)]
    pub admin: Admin,
    /// How much afterwrite logs, and in which form.
    #[serde(default)]
    pub log: LogSettings,
    /// The journal, which keeps points on disk until they are delivered, and afterwards for replay.
    #[serde(default)]
    pub journal: JournalSettings,
    /// The limits on dead letters, which keep the points and messages that were refused for good.
    #[serde(default)]
    pub dead_letters: DeadLetterSettings,
    /// The defaults for all triggers' queues and batches, and the sizes of the connection pools. They also
    /// cap what CREATE TRIGGER may ask for.
    #[serde(default)]
    pub forward: Forward,
    // The named sections are taken out before this type is read. They are listed here only so that they are
    // suggested for a misspelt name.
    #[serde(default, rename = "sources")]
    #[schemars(skip)]
    _sources: IgnoredAny,
    #[serde(default, rename = "sinks")]
    #[schemars(skip)]
    _sinks: IgnoredAny,
    #[serde(default, rename = "triggers")]
    #[schemars(skip)]
    _triggers: IgnoredAny,
    #[serde(default, rename = "streams")]
    #[schemars(skip)]
    _streams: IgnoredAny,
    #[serde(default, rename = "users")]
    #[schemars(skip)]
    _users: IgnoredAny,
}

fn triggers_folder() -> FilePath {
    FilePath::beside_the_file("triggers")
}

fn kuiper_file() -> FilePath {
    FilePath::beside_the_file("mqtt_source.yaml")
}

impl General {
    pub(super) fn validate(&self) -> Result<(), Invalid> {
        if self.journal.max_size.0 < 64 << 10 {
            return Err(Invalid::new("journal.max_size", "must be at least 64KiB"));
        }
        if let Some(id) = &self.instance_id {
            check_instance_id(id)?;
        }
        if self.forward.max_batch_size.is_some_and(|max| max.0 < self.forward.batch_size.0) {
            return Err(Invalid::new(
                "forward.max_batch_size",
                "is below `batch_size`, from which batches grow; raise it, or lower `batch_size`",
            ));
        }
        self.forward.batch_bytes.within("forward.batch_bytes", BATCH_BYTES.0, BATCH_BYTES.1)?;
        self.shutdown_timeout.positive("shutdown_timeout")?;
        Ok(())
    }
}

/// The `[admin]` section, for the HTTP server.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Admin {
    /// The address and port for metrics, probes, the status page and the API. The default is
    /// "127.0.0.1:9667".
    #[serde(deserialize_with = "address")]
    pub listen: SocketAddr,
    /// The server's certificate and key, as `cert_file` and `key_file`. With them, probes and metrics use
    /// HTTPS too.
    pub tls: Option<ServerTls>,
}

impl Default for Admin {
    fn default() -> Self {
        Self { listen: (Ipv4Addr::LOCALHOST, 9667).into(), tls: None }
    }
}

/// Resolves `host:port`. Of several addresses it takes the lowest, so IPv4 comes before IPv6.
fn address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    let first = String::deserialize(deserializer)?.to_socket_addrs().ok().and_then(Iterator::min);
    first.ok_or_else(|| de::Error::custom("expected an address and a port, such as \"0.0.0.0:9667\""))
}

/// The `[log]` section.
#[derive(Debug, Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LogSettings {
    /// The least severe lines that are logged: `error`, `warn`, `info` or `debug`. The default is `info`.
    #[serde(deserialize_with = "setting::any_case")]
    pub level: LogLevel,
    /// `text`, which is the default, or `json` for one object a line.
    #[serde(deserialize_with = "setting::any_case")]
    pub format: LogFormat,
}

#[derive(Debug, Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

#[derive(Debug, Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// The `[journal]` section.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JournalSettings {
    /// The most disk space that the journal takes, at least "64KiB". The default is "10GiB".
    pub max_size: Size,
    /// How long delivered points are kept for replay, while there is room. The default is "24h".
    pub retention: Period,
    /// What happens when undelivered points fill the journal: `block` stops the sources, and `drop_oldest`
    /// drops the oldest points. The default is `block` if every source is Kafka or one has a `state_topic`,
    /// and otherwise `drop_oldest`.
    #[serde(rename = "when_full", deserialize_with = "setting::some_any_case")]
    stated_when_full: Option<WhenFull>,
    /// The policy in effect: the stated one, or else a default that depends on the sources.
    #[serde(skip)]
    pub when_full: WhenFull,
    /// Paths whose series are kept in the journal though no trigger matches them, so that they can be
    /// replayed.
    #[serde(deserialize_with = "setting::list")]
    pub keep: Vec<Pattern>,
}

impl Default for JournalSettings {
    fn default() -> Self {
        Self {
            max_size: Size(10 << 30),
            retention: Period::seconds::<86_400>(),
            stated_when_full: None,
            when_full: WhenFull::default(),
            keep: Vec::new(),
        }
    }
}

impl JournalSettings {
    /// Makes a full journal block, as if the file said so.
    pub fn block_when_full(&mut self) {
        self.stated_when_full = Some(WhenFull::Block);
        self.when_full = WhenFull::Block;
    }

    /// Sets the policy in effect. By default, the journal blocks only if all sources can wait.
    /// It must block where a source has leases, whose offsets would otherwise pass the dropped points.
    pub(super) fn resolve_when_full(
        &mut self,
        sources_can_wait: bool,
        has_leases: bool,
    ) -> Result<(), Invalid> {
        let default = if sources_can_wait || has_leases { WhenFull::Block } else { WhenFull::DropOldest };
        self.when_full = self.stated_when_full.unwrap_or(default);
        if has_leases && self.when_full == WhenFull::DropOldest {
            return Err(Invalid::new(
                "journal.when_full",
                "must be block with a `state_topic`, since Kafka keeps the backlog",
            ));
        }
        Ok(())
    }
}

/// What happens when the journal reaches `max_size`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WhenFull {
    #[default]
    DropOldest,
    Block,
}

/// The `[dead_letters]` section.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DeadLetterSettings {
    /// The most disk space for all dead letters, of which each sink, trigger and source has a share. The
    /// default is "100MiB".
    pub max_size: Size,
    /// How many points a sink may refuse in a row before it is taken to be at fault itself, and holds its
    /// points. The default is 100.
    pub max_in_a_row: Count<1_000_000_000>,
}

impl Default for DeadLetterSettings {
    fn default() -> Self {
        Self { max_size: Size(100 << 20), max_in_a_row: Count(100) }
    }
}

/// The `[forward]` section: defaults for triggers and pools, which also cap what a statement may ask for.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Forward {
    /// The number of queues that a trigger has for each sink, up to 1,024. A device keeps to one queue, and a
    /// queue has one message in flight. The default is 8.
    pub(super) queue_number: QueueNumber,
    /// The points that each queue holds in memory, up to 10 million; the rest waits in the journal. The
    /// default is 2000, or two of the largest batches if that is more.
    pub(super) queue_size: Option<QueueSize>,
    /// The most points in a message, up to 1 million. The default is 50.
    pub(super) batch_size: BatchSize,
    /// Lets a queue that is behind grow its messages up to this many points. It does not apply to a trigger
    /// with its own `batch_size`. By default messages do not grow.
    pub(super) max_batch_size: Option<BatchSize>,
    /// The most bytes in a message, up to "256MiB"; a larger point goes alone. The default is "1MiB".
    pub(super) batch_bytes: Size,
    /// How long a point waits for its batch to fill. From "100ms" on, it also saves syncs to disk. The
    /// default is "5ms".
    pub(super) linger: Period,
    /// Whether a trigger halts at its first failed send, until START TRIGGER or a restart. The default is
    /// false.
    pub(super) stop_if_exception: bool,
    /// The most requests in flight for all HTTP sinks together. The default is 200.
    http_pool_size: Count<10_000>,
    /// The most HTTP requests in flight to one scheme, host and port. The default is 20.
    pub(super) http_pool_max_per_route: Count<10_000>,
    /// The number of connections that MQTT sinks have for one broker and login. The default is 4.
    pub(super) mqtt_pool_size: Count<1000>,
}

impl Default for Forward {
    fn default() -> Self {
        Self {
            queue_number: Count(8),
            queue_size: None,
            batch_size: Count(50),
            max_batch_size: None,
            batch_bytes: Size(1 << 20),
            linger: Period::millis(5),
            stop_if_exception: false,
            http_pool_size: Count(200),
            http_pool_max_per_route: Count(20),
            mqtt_pool_size: Count(4),
        }
    }
}

impl Forward {
    pub fn pool_sizes(&self) -> PoolSizes {
        PoolSizes {
            http: self.http_pool_size.0,
            http_per_route: self.http_pool_max_per_route.0,
            mqtt: self.mqtt_pool_size.0,
        }
    }
}
