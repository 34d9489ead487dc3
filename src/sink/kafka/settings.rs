//! The `kafka` sink's settings.

use rdkafka::ClientConfig;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::net::kafka::{Cluster, check_topic};
use crate::setting::table::Table;
use crate::setting::{self, Count, Invalid, Period, Size};
use crate::sink::MessageFormat;
use crate::sink::shape::Shape;

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Compression {
    None,
    Gzip,
    Snappy,
    #[default]
    Lz4,
    Zstd,
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    #[serde(skip)]
    pub cluster: Cluster,
    #[serde(skip)]
    pub shape: Shape,
    /// The Kafka topic to publish to.
    pub topic: String,
    /// Keys each record by this many nodes after `root`, so that a group's devices share a partition. By
    /// default the key is the whole device.
    pub(super) key_depth: Option<Count<100>>,
    /// How records are compressed: `lz4`, which is the default, `none`, `gzip`, `snappy` or `zstd`.
    #[serde(default, deserialize_with = "setting::any_case")]
    compression: Compression,
    /// How long to wait for the broker's acknowledgement. The default is "30s".
    #[serde(default = "Period::seconds::<30>")]
    pub(super) timeout: Period,
    /// The largest record to send; set it to the topic's limit. A point that Kafka finds too large is
    /// dead-lettered. The default is "1MB".
    #[serde(default = "Size::bytes::<1_000_000>")]
    pub(super) max_message_size: Size,
}

impl Settings {
    pub fn read(table: Table, format: MessageFormat) -> Result<Self, Invalid> {
        let settings = Shape::read_with(table, format, |shape, table| {
            let (cluster, settings) = Cluster::read_with(table)?;
            Ok(Self { cluster, shape, ..settings })
        })?;
        if format == MessageFormat::Alerts && settings.key_depth.is_some() {
            return Err(Invalid::new("key_depth", "has no effect on alerts, whose key is their labels"));
        }
        settings.client_config()?;
        Ok(settings)
    }

    /// Checks the settings, and builds the producer's configuration.
    pub fn client_config(&self) -> Result<ClientConfig, Invalid> {
        check_topic("topic", &self.topic)?;
        let timeout = self.timeout.positive("timeout")?.as_millis().clamp(100, i32::MAX as u128);
        let max_len = self.max_message_size.within("max_message_size", 16 << 10, 256 << 20)?;
        self.cluster.config(&[
            ("enable.idempotence", "true"),
            ("partitioner", "murmur2_random"),
            ("compression.type", &format!("{:?}", self.compression).to_lowercase()),
            ("message.timeout.ms", &timeout.to_string()),
            ("message.max.bytes", &max_len.to_string()),
            // The trigger's `linger` has gathered the points already.
            ("linger.ms", "0"),
        ])
    }
}
