//! Makes the state topic, or checks that the one which exists can hold the state. The calls block.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use tokio::runtime::Handle;

use crate::net::kafka::{self, Reporter, TIMEOUT, partition_count};
use crate::source::kafka::Settings;

/// The settings of a topic that we make. Only closed segments are compacted, and a new owner of a partition
/// reads all the rest, so segments are small.
const NEW_TOPIC_SETTINGS: [(&str, &str); 3] =
    [("cleanup.policy", "compact"), ("segment.bytes", "16777216"), ("segment.ms", "3600000")];

/// The facts about the state topic that its users need.
#[derive(Debug, Clone, Copy)]
pub struct TopicFacts {
    pub partitions: u32,
    /// How long Kafka keeps a tombstone.
    pub tombstone_retention: Duration,
}

/// The error for a source none of whose topics exists yet, so that the state topic's size is unknown.
#[derive(Debug, thiserror::Error)]
#[error("there is no topic {0}")]
pub struct NoInput(String);

/// Checks the state topic, after making it if it is missing and `may_create`. Returns `None` if it is still
/// missing.
pub fn prepare(
    settings: &Settings,
    name: &str,
    may_create: bool,
    runtime: &Handle,
) -> anyhow::Result<Option<TopicFacts>> {
    let config = settings.cluster.config(&[("allow.auto.create.topics", "false")])?;
    let admin: AdminClient<Reporter> =
        config.create_with_context(Reporter::default()).map_err(kafka::invalid)?;
    let options = AdminOptions::new().request_timeout(Some(3 * TIMEOUT)).operation_timeout(Some(2 * TIMEOUT));
    let mut needed = 0;
    for topic in &settings.topics {
        needed = needed.max(partition_count(admin.inner(), topic)?.unwrap_or(0));
    }
    ensure!(needed > 0, NoInput(settings.topics.join(" or ")));
    let count = || partition_count(admin.inner(), name).map_err(|cause| explain(cause, name, "DESCRIBE"));
    if count()?.is_none() {
        if !may_create {
            return Ok(None);
        }
        // A factor of -1 takes the brokers' default.
        let topic = NewTopic::new(name, needed as i32, TopicReplication::Fixed(-1));
        let topic = NEW_TOPIC_SETTINGS.into_iter().fold(topic, |topic, (key, value)| topic.set(key, value));
        match runtime.block_on(admin.create_topics([&topic], &options))?.pop() {
            None | Some(Ok(_) | Err((_, Code::TopicAlreadyExists))) => {}
            Some(Err((_, code))) => bail!(
                "cannot make the state topic {name} ({code}); grant this login CREATE on it, or make it with \
                 {needed} partitions and cleanup.policy=compact"
            ),
        }
    }
    let Some(partitions) = count()? else { return Ok(None) };
    check_partitions(name, partitions, needed)?;

    let described =
        runtime.block_on(admin.describe_configs([&ResourceSpecifier::Topic(name)], &options))?.pop();
    let described =
        described.transpose().map_err(|code| explain(KafkaError::AdminOp(code), name, "DESCRIBE_CONFIGS"))?;
    let setting = |key: &str| described.as_ref()?.get(key)?.value.as_deref();
    // The library gives a refusal as an empty list of settings.
    let policy = setting("cleanup.policy").with_context(|| {
        format!("cannot read the settings of the state topic {name}; grant this login DESCRIBE_CONFIGS on it")
    })?;
    ensure!(
        policy == "compact",
        "the state topic {name} has cleanup.policy={policy}, under which Kafka deletes state; set it to compact"
    );
    let retention = setting("delete.retention.ms").and_then(|millis| millis.parse().ok()).unwrap_or(0);
    Ok(Some(TopicFacts { partitions, tombstone_retention: Duration::from_millis(retention) }))
}

/// Checks that the state topic has a partition for each of an input topic's.
pub fn check_partitions(name: &str, partitions: u32, needed: u32) -> anyhow::Result<()> {
    ensure!(
        partitions >= needed,
        "the state topic {name} has {partitions} partitions, and needs {needed}, one for each of the input's; add partitions to it"
    );
    Ok(())
}

/// Rewords an error that says that the login lacks a right. `right` is the one on the topic that the call
/// needs.
pub fn explain(error: KafkaError, topic: &str, right: &str) -> anyhow::Error {
    match error.rdkafka_error_code() {
        Some(Code::TopicAuthorizationFailed) => {
            anyhow!("this login lacks {right} on the state topic {topic}; grant it")
        }
        Some(Code::TransactionalIdAuthorizationFailed) => {
            anyhow!(
                "this login may not make transactions; grant it WRITE on the transactional ids with the prefix afterwrite-"
            )
        }
        _ => error.into(),
    }
}
