//! The settings outside the named tables.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};

use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, de};

use super::trigger::{BATCH_BYTES, BatchSize, QueueNumber, QueueSize};
use crate::matching::Pattern;
use crate::net::{ServerTls, kafka};
use crate::setting::{self, Count, FilePath, Invalid, Period, Size};
use crate::sink::PoolSizes;

/// The top-level keys, and the sections that occur only once.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct General {
    pub data_dir: Option<FilePath>,
    /// The default `instance_id` of Kafka sources and streams.
    pub instance_id: Option<String>,
    /// The folder of scripts and Avro schemas.
    #[serde(default = "triggers_folder")]
    pub trigger_root_dir: FilePath,
    /// eKuiper's file of broker settings, which streams can use.
    #[serde(default = "kuiper_file")]
    pub mqtt_source_file: FilePath,
    #[serde(default = "Period::seconds::<8>")]
    pub shutdown_timeout: Period,
    #[serde(default)]
    pub admin: Admin,
    #[serde(default)]
    pub log: LogSettings,
    #[serde(default)]
    pub journal: JournalSettings,
    #[serde(default)]
    pub dead_letters: DeadLetterSettings,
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
            kafka::check_instance_id(id)?;
        }
        if self.forward.max_batch_size.is_some_and(|max| max.0 < self.forward.batch_size.0) {
            return Err(Invalid::new(
                "forward.max_batch_size",
                "is below `batch_size`, from which batches grow",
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
    #[serde(deserialize_with = "address")]
    pub listen: SocketAddr,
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
    #[serde(deserialize_with = "setting::any_case")]
    pub level: LogLevel,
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
    pub max_size: Size,
    pub retention: Period,
    /// The `when_full` setting as written.
    #[serde(rename = "when_full", deserialize_with = "setting::some_any_case")]
    stated_when_full: Option<WhenFull>,
    /// The policy in effect: the stated one, or else a default that depends on the sources.
    #[serde(skip)]
    pub when_full: WhenFull,
    /// Series that are journalled even if no trigger needs them.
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
    pub max_size: Size,
    /// How many points a sink may refuse in a row before it counts as being at fault itself.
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
    pub(super) queue_number: QueueNumber,
    pub(super) queue_size: Option<QueueSize>,
    pub(super) batch_size: BatchSize,
    pub(super) max_batch_size: Option<BatchSize>,
    pub(super) batch_bytes: Size,
    pub(super) linger: Period,
    pub(super) stop_if_exception: bool,
    http_pool_size: Count<10_000>,
    pub(super) http_pool_max_per_route: Count<10_000>,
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
