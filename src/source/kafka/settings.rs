//! The `kafka` source's settings.

use std::any::Any;
use std::sync::Arc;

use rdkafka::ClientConfig;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{KafkaSource, TYPE};
use crate::model::Precision;
use crate::net::Subscription;
use crate::net::check_instance_id;
use crate::net::kafka::{Cluster, check_topic};
use crate::setting::table::{Table, typed};
use crate::setting::{self, Count, Invalid, Period, Size, key_names, suggest};
use crate::source::{DecoderSettings, Source, SourceConfig, Start, StreamDefinition, StreamRequest};

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    #[serde(skip)]
    pub cluster: Cluster,
    /// The topics to read. One that does not exist yet is waited for.
    #[serde(deserialize_with = "setting::list")]
    pub topics: Vec<String>,
    /// The consumer group, whose members share the partitions. The default is `afterwrite-` and the source's
    /// name.
    pub group: Option<String>,
    /// Makes this worker a static member, which gets its partitions again if it is back within
    /// `session_timeout`. Each worker needs its own. The default is the `instance_id` at the top of the file.
    pub instance_id: Option<String>,
    /// A compacted topic that keeps the triggers' state and progress, so that they move with their
    /// partitions. Without it, they are kept only in `data_dir`.
    pub(super) state_topic: Option<String>,
    /// The `key_depth` of the sink that fills the topics, by which an `expected` device's partition is known.
    /// It needs `state_topic`. By default records are taken to be keyed by their whole device.
    pub(super) key_depth: Option<Count<100>>,
    /// How long the group waits for a worker that has gone quiet, from `1s` to `1h`. The default is `45s`.
    #[serde(default = "Period::seconds::<45>")]
    pub(super) session_timeout: Period,
    /// Where reading begins in a topic that neither the group nor this `data_dir` has read: `end`, which is
    /// the default, or `beginning`.
    #[serde(default, deserialize_with = "setting::any_case")]
    pub(super) start: Start,
    /// The unit of the timestamps in records: `ms`, `us` or `ns`. The default is `ms`.
    #[serde(default, deserialize_with = "setting::any_case")]
    pub precision: Precision,
    /// The name of a sink that gets all points of this source, after any BEFORE triggers. By default there is
    /// none.
    pub store: Option<String>,
    /// The size of the largest record that is read, by default `16MiB`. A larger one is dead-lettered, and
    /// only its first 64 KiB are kept.
    #[serde(default = "Size::bytes::<{ 16 << 20 }>")]
    max_message_size: Size,
    /// Reads the records, in place of the usual payloads.
    #[serde(skip)]
    pub stream: Option<Arc<StreamDefinition>>,
}

impl Settings {
    /// Reads and validates the table. A `borrowed` cluster takes the place of the keys that describe one.
    pub fn read(table: Table, borrowed: Option<&Cluster>) -> Result<Self, Invalid> {
        let (cluster, mut settings): (Cluster, Self) = match borrowed {
            Some(cluster) => {
                if let Some(key) = key_names::<Cluster>().iter().find(|key| table.contains_key(**key)) {
                    return Err(Invalid::new(key, "needs `brokers` beside it, and no `conf_key`"));
                }
                (cluster.clone(), typed(table)?)
            }
            None => Cluster::read_with(table)?,
        };
        settings.cluster = cluster;
        settings.client_config("")?;
        Ok(settings)
    }

    /// Reads a stream's settings. A stream without `brokers` of its own borrows the cluster of a source or
    /// sink in the file.
    pub fn read_for_stream(request: StreamRequest<'_>) -> Result<Self, Invalid> {
        let StreamRequest { mut table, datasource, conf_key, connections, extra, .. } = request;
        if extra.is_some() {
            return Err(Invalid::new("extra", "is for MQTT; a Kafka source has `properties`"));
        }
        let borrowed = if conf_key.is_none() && table.contains_key("brokers") {
            None
        } else {
            Some(
                cluster_to_borrow(conf_key, &connections)
                    .map_err(|problem| Invalid::new("conf_key", problem))?,
            )
        };
        table.insert("topics".into(), datasource.to_vec().into());
        Self::read(table, borrowed).map_err(|invalid| {
            if invalid.key == "topics" { Invalid::new("datasource", invalid.problem) } else { invalid }
        })
    }

    pub fn message_decoder(&self) -> DecoderSettings {
        DecoderSettings {
            precision: self.precision,
            stream: self.stream.clone(),
            max_len: self.max_message_size.0,
        }
    }

    /// Returns the consumer group, which by default is named after the source.
    pub(super) fn group(&self, source: &str) -> String {
        self.group.clone().unwrap_or_else(|| format!("afterwrite-{source}"))
    }

    /// Validates the settings, and returns them as librdkafka's properties.
    pub fn client_config(&self, source: &str) -> Result<ClientConfig, Invalid> {
        if self.topics.is_empty() {
            return Err(Invalid::new("topics", "needs at least one topic"));
        }
        if self.group.as_ref().is_some_and(String::is_empty) {
            return Err(Invalid::new("group", "is empty; name a consumer group, or leave the key out"));
        }
        if !(1..=3600).contains(&self.session_timeout.0.as_secs()) {
            return Err(Invalid::new("session_timeout", "must be from 1s to 1h"));
        }
        for topic in &self.topics {
            check_topic("topics", topic)?;
        }
        if let Some(id) = &self.instance_id {
            check_instance_id(id)?;
        }
        match &self.state_topic {
            Some(topic) if self.topics.contains(topic) => {
                return Err(Invalid::new(
                    "state_topic",
                    "must be a topic of its own, and not one that the source reads",
                ));
            }
            Some(topic) => check_topic("state_topic", topic)?,
            None if self.key_depth.is_some() => {
                return Err(Invalid::new("key_depth", "needs a `state_topic`"));
            }
            None => {}
        }
        self.max_message_size.within("max_message_size", 128, 256 << 20)?;
        let session_ms = self.session_timeout.0.as_millis();
        let session = session_ms.to_string();
        let heartbeat = (session_ms / 3).min(3000).to_string();
        let poll = session_ms.max(300_000).to_string();
        let group = self.group(source);
        let mut own = vec![
            ("group.id", &*group),
            ("max.poll.interval.ms", &poll),
            ("enable.auto.offset.store", "false"),
            ("auto.commit.interval.ms", "250"),
            // This also applies to a new partition and an expired offset. `start` is applied before the first
            // join.
            ("auto.offset.reset", "earliest"),
            ("queued.max.messages.kbytes", "16384"),
            // A fetch is unpacked whole, on top of what is queued, however many partitions it covers.
            ("fetch.max.bytes", "1048576"),
            ("max.partition.fetch.bytes", "524288"),
            ("fetch.queue.backoff.ms", "2"),
            // A topic that is created after we start shows only when the metadata is refreshed.
            ("topic.metadata.refresh.interval.ms", "5000"),
        ];
        if !self.cluster.has_consumer_protocol() {
            own.extend([
                ("group.protocol", "classic"),
                ("session.timeout.ms", &session),
                ("heartbeat.interval.ms", &heartbeat),
                ("partition.assignment.strategy", "cooperative-sticky"),
            ]);
        }
        if let Some(id) = &self.instance_id {
            own.push(("group.instance.id", id));
        }
        if self.state_topic.is_none() {
            return self.cluster.config(&own);
        }
        own.push(("enable.auto.commit", "false"));
        let config = self.cluster.config(&own)?;
        // Only at this level does the library wait for the offset of a transaction that is still open.
        if config.get("isolation.level").is_some_and(|level| !level.eq_ignore_ascii_case("read_committed")) {
            return Err(Invalid::new(
                "properties.isolation.level",
                "must be read_committed with a `state_topic`",
            ));
        }
        Ok(config)
    }
}

/// Returns the cluster that `conf_key` names, or else the only one that the file has.
fn cluster_to_borrow<'a>(
    conf_key: Option<&str>,
    connections: &[(&str, &'a dyn Any)],
) -> Result<&'a Cluster, String> {
    let clusters = Vec::from_iter(
        connections.iter().filter_map(|(name, one)| Some((*name, one.downcast_ref::<Cluster>()?))),
    );
    let ending = |key| suggest(key, clusters.iter().map(|(name, _)| *name));
    match (conf_key, clusters.first()) {
        (Some(key), _) => match clusters.iter().find(|(name, _)| *name == key) {
            Some((_, cluster)) => Ok(cluster),
            None => Err(format!("no source or sink of type kafka is named {key}{}", ending(key))),
        },
        (None, Some((_, first))) if clusters.iter().all(|(_, other)| other == first) => Ok(first),
        (None, _) => {
            Err(format!("must name the source or sink of type kafka whose brokers it takes{}", ending("")))
        }
    }
}

impl SourceConfig for Settings {
    fn prepare(&self) -> Result<Box<dyn Source>, Invalid> {
        self.cluster.check_files()?;
        Ok(Box::new(KafkaSource(self.clone())))
    }

    fn stated_precision(&self) -> Precision {
        self.precision
    }

    fn warnings(&self) -> Vec<String> {
        let mut warnings = self.cluster.warnings();
        if self.cluster.has_consumer_protocol() && self.session_timeout != Period::seconds::<45>() {
            warnings.push(
                "`session_timeout` has no effect with group.protocol = consumer; the brokers set it".into(),
            );
        }
        warnings
    }

    fn conflict(&self, name: &str, other: &dyn Any, other_name: &str) -> Option<&'static str> {
        let other: &Self = other.downcast_ref()?;
        if !self.cluster.is_same(&other.cluster) || self.group(name) != other.group(other_name) {
            None
        } else if self.instance_id.is_some() && self.instance_id == other.instance_id {
            Some("have the same `group` and `instance_id`, so each shuts the other out")
        } else if self.topics.iter().any(|topic| other.topics.contains(topic)) {
            Some("have the same `group` and topic, so each gets only some of its partitions")
        } else {
            None
        }
    }

    fn has_leases(&self) -> bool {
        self.state_topic.is_some()
    }

    fn has_key_depth(&self) -> bool {
        self.key_depth.is_some()
    }

    fn subscription(&self) -> Option<Subscription<'_>> {
        let servers = self.cluster.brokers.iter().map(ToString::to_string).collect();
        Some(Subscription { protocol: TYPE.name, servers, topics: &self.topics, client_id: None })
    }

    fn decoder(&self) -> Option<DecoderSettings> {
        Some(self.message_decoder())
    }

    fn store(&self) -> Option<&String> {
        self.store.as_ref()
    }

    fn stream(&self) -> Option<&Arc<StreamDefinition>> {
        self.stream.as_ref()
    }

    fn set_stream(&mut self, stream: Arc<StreamDefinition>) {
        self.stream = Some(stream);
    }

    fn set_default_instance_id(&mut self, id: &str) {
        self.instance_id.get_or_insert_with(|| id.into());
    }

    fn connection(&self) -> Option<&dyn Any> {
        Some(&self.cluster)
    }
}
