//! Reads Kafka topics as one member of a consumer group.
//!
//! `reader` polls and hands offsets to the library once their records are synced, `member` follows the
//! rebalances, and `end_offsets` asks the brokers how much is left to read. With a `state_topic`, offsets are
//! committed there instead, once their records' outputs are delivered.

mod end_offsets;
mod member;
mod metrics;
mod positions;
mod reader;
mod settings;
mod state_topic;

use async_trait::async_trait;

use super::{Capabilities, Source, SourceContext, SourceType};
use crate::net::kafka::Cluster;
use crate::setting::Keys;
use reader::KafkaReader;
use settings::Settings;

/// The `kafka` type of source.
pub const TYPE: SourceType = SourceType {
    name: "kafka",
    read: |table| Ok(Box::new(Settings::read(table, None)?)),
    keys: || Keys::of::<Settings>().and(Keys::of::<Cluster>()),
    capabilities: Capabilities {
        can_wait: true,
        is_partitioned: true,
        topic_separator: '.',
        has_keys: true,
        read_for_stream: Some(|request| Ok(Box::new(Settings::read_for_stream(request)?))),
        ..Capabilities::NONE
    },
};

/// A `kafka` source that is ready to run.
struct KafkaSource(Settings);

#[async_trait]
impl Source for KafkaSource {
    async fn run(self: Box<Self>, context: SourceContext) -> anyhow::Result<()> {
        let stop = context.stop.clone();
        KafkaReader::new(&self.0, context).run(stop).await
    }

    async fn probe(&self) -> Result<(), String> {
        if let Some(missing) = self.0.cluster.probe(&self.0.topics).await?.first() {
            return Err(format!("there is no topic {missing}; create it, or correct its name"));
        }
        match &self.0.state_topic {
            Some(name) => state_topic::probe(self.0.clone(), name.clone()).await,
            None => Ok(()),
        }
    }

    async fn end_session(&self, mut context: SourceContext) {
        super::message::forget_births(&mut context);
        if let Some(synced) = context.writer.submit() {
            // Nothing is left to do if the journal has closed.
            let _ = synced.await;
        }
    }
}
