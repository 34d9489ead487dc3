//! Publishes each message to an MQTT broker, and waits until the broker has acknowledged it.

mod pool;
mod settings;
mod topic;

use futures_util::future::BoxFuture;
use rumqttc::Publish;

pub use pool::Pools;
pub use settings::Settings;

use super::{Failure, Message, Sink};
use crate::net::MqttError;
use crate::setting::Invalid;

pub struct MqttSink {
    settings: Settings,
    pool: pool::Pool,
}

impl MqttSink {
    pub fn new(settings: &Settings, pools: &mut Pools) -> Result<Self, Invalid> {
        Ok(Self {
            pool: pools.get(&settings.broker()?, settings.pool_size.map(|size| size.0))?,
            settings: settings.clone(),
        })
    }

    async fn publish(&self, message: &Message) -> Result<(), Failure> {
        let refused = |cause| Failure::refused(cause, "");
        if message.body().len() > self.max_message_len() {
            return Err(refused(format!(
                "the message is longer than max_message_size, {} bytes",
                self.max_message_len()
            )));
        }
        let publishes =
            self.settings.topic.split(message).map_err(refused)?.into_iter().map(|(topic, payload)| {
                Publish {
                    retain: self.settings.retain,
                    ..Publish::from_bytes(topic, self.settings.qos.into(), payload)
                }
            });
        let publishes = publishes.collect();
        let mut publisher = self.publisher().await?;
        match tokio::time::timeout(self.settings.timeout.0, publisher.publish(publishes)).await {
            Ok(result) => result.map_err(|cause| Failure::retry(format!("{}: {cause}", self.broker()))),
            Err(_) => Err(Failure::retry(format!("{}: no acknowledgement in time", self.broker()))),
        }
    }

    async fn publisher(&self) -> Result<pool::Pooled, Failure> {
        let mut attempts_left = self.settings.connect_attempts_max.0;
        loop {
            attempts_left -= 1;
            match self.pool.get().await {
                Ok(publisher) => return Ok(publisher),
                Err(_) if attempts_left > 0 => tokio::time::sleep(self.settings.reconnect_delay.0).await,
                Err(pool::Error::Backend(cause @ MqttError::Refused(_))) => {
                    return Err(Failure::Hold { cause: cause.to_string() });
                }
                Err(pool::Error::Backend(cause)) => return Err(Failure::retry(cause)),
                Err(cause) => return Err(Failure::retry(cause)),
            }
        }
    }

    fn broker(&self) -> String {
        self.pool.manager().dialer.broker.to_string()
    }
}

impl Sink for MqttSink {
    fn send<'a>(&'a self, message: &'a Message) -> BoxFuture<'a, Result<(), Failure>> {
        Box::pin(self.publish(message))
    }

    fn probe(&self) -> BoxFuture<'_, Result<(), String>> {
        Box::pin(async { self.pool.manager().dialer.probe().await.map_err(|cause| cause.to_string()) })
    }

    fn max_message_len(&self) -> usize {
        self.settings.max_message_size.0 as usize
    }
}
