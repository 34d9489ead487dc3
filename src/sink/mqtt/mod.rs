//! Publishes each message to an MQTT broker, and waits until the broker has acknowledged it.

mod iotdb_row;
mod pool;
mod publisher;
mod settings;
mod topic;

use std::sync::{Arc, Once};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use rumqttc::{Publish, QoS};
use tracing::warn;

pub use pool::Pools;

use super::shape::{Item, Payloads, Shape};
use super::{Encoder, Failure, Message, MessageFormat, Sink, SinkConfig, SinkContext, SinkType};
use crate::net::{Broker, BrokerTerms, Database, MqttError, Reason, Subscription, unshared_filter};
use crate::setting::{Invalid, Keys};
use settings::Settings;

/// The most bytes that a packet has besides its topic and its payload: a header, the topic's length, an id,
/// and the length of its properties.
const PACKET_OVERHEAD: usize = 10;
/// The bytes of a packet that are kept free for what placeholders add to a topic.
const PLACEHOLDER_ROOM: usize = 256;

pub const TYPE: SinkType = SinkType {
    name: "mqtt",
    read: |table, format| Ok(Box::new(Settings::read(table, format)?)),
    keys: || Keys::of::<Settings>().and(Shape::keys()),
    formats: &[MessageFormat::Points, MessageFormat::Changes, MessageFormat::Iotdb, MessageFormat::Alerts],
    database: Some(Database::Iotdb),
};

impl SinkConfig for Settings {
    fn build(&self, context: &mut SinkContext<'_>) -> Result<Arc<dyn Sink>, Invalid> {
        let pool = context.mqtt.get(self.pool_key()?, self.pool_size.map(|size| size.0))?;
        Ok(Arc::new(MqttSink { settings: self.clone(), pool, qos_warning: Once::new() }))
    }

    fn shape(&self) -> Option<&Shape> {
        Some(&self.shape)
    }

    fn choose_encoder(&self, format: MessageFormat) -> Encoder {
        if self.is_for_iotdb { Encoder::Typed } else { Encoder::JsonWithSeries(format.template()) }
    }

    fn database(&self) -> Option<Database> {
        self.is_for_iotdb.then_some(Database::Iotdb)
    }

    fn shares_session_with(&self, subscription: &Subscription<'_>) -> bool {
        self.pool_key().is_ok_and(|key| {
            key.client_id.is_some()
                && key.client_id.as_deref() == subscription.client_id
                && subscription.listens_at(TYPE.name, &key.broker.to_string())
        })
    }

    fn may_publish_to(&self, subscription: &Subscription<'_>) -> bool {
        self.broker().is_ok_and(|broker| subscription.listens_at(TYPE.name, &broker.to_string()))
            && subscription.topics.iter().any(|topic| self.topic.may_match(unshared_filter(topic)))
    }
}

struct MqttSink {
    settings: Settings,
    pool: pool::Pool,
    qos_warning: Once,
}

impl MqttSink {
    /// Returns each topic with a payload, within `max_packet_len` if the points allow. The error says why a
    /// point cannot be sent.
    fn payloads(&self, message: &Message, max_packet_len: usize) -> Result<Vec<(String, Bytes)>, String> {
        let Settings { topic, shape, .. } = &self.settings;
        let room_beside = |topic: &str| max_packet_len.saturating_sub(PACKET_OVERHEAD + topic.len());
        let mut payloads = Payloads::new(shape, message, [].into_iter());
        let mut push = |device: &str, measurement: &str, json: &[u8]| {
            let topic = topic.fill(device, measurement)?;
            let room = room_beside(&topic);
            payloads.push(topic, &Item::new(json), room);
            Ok::<_, String>(())
        };
        if self.settings.is_for_iotdb {
            let mut row = Vec::new();
            for point in message.typed_points() {
                if iotdb_row::would_be_dropped(&point.value) {
                    return Err("IoTDB's MQTT service would acknowledge an infinite value and drop it; a sink of type iotdb stores it".into());
                }
                row.clear();
                iotdb_row::write(&point, &mut row);
                push(point.device, point.measurement, &row)?;
            }
        } else if topic.has_placeholders()
            || !shape.is_fixed()
            || message.json().len() > room_beside(&topic.0)
        {
            for object in message.objects() {
                push(object.device, object.measurement, object.json)?;
            }
        } else {
            return Ok(vec![(topic.0.clone(), message.json())]);
        }
        Ok(payloads.finish())
    }

    /// Makes a message's packets, within the settings and the broker's own limits.
    fn publishes(&self, message: &Message, terms: &BrokerTerms) -> Result<Vec<Publish>, Failure> {
        let Settings { retain, max_message_size, .. } = self.settings;
        let broker = self.broker();
        if retain && terms.lacks_retain {
            return Err(Failure::Hold {
                cause: format!("{broker} keeps no retained messages; set retain = false"),
            });
        }
        let mut qos = QoS::from(self.settings.qos);
        if let Some(max_qos) = terms.max_qos.filter(|max_qos| *max_qos < qos) {
            qos = max_qos;
            self.qos_warning.call_once(|| {
                warn!(%broker, qos = qos as u8, "the broker's highest QoS is used, which is below the sink's `qos`");
            });
        }
        let (max_len, limit) = match terms.max_packet_len {
            Some(len) if len < max_message_size.0 as usize => (len, "the broker's limit"),
            _ => (max_message_size.0 as usize, "max_message_size"),
        };
        let refused = |cause| Failure::refused(cause, "");
        let publish = |(topic, payload)| Publish { retain, ..Publish::from_bytes(topic, qos, payload) };
        let publishes =
            Vec::from_iter(self.payloads(message, max_len).map_err(refused)?.into_iter().map(publish));
        if longest_packet(&publishes) > max_len {
            return Err(refused(format!("the message is longer than {limit}, {max_len} bytes")));
        }
        Ok(publishes)
    }

    async fn publish(&self, message: &Message) -> Result<(), Failure> {
        let publisher = self.publisher().await?;
        let publishes = self.publishes(message, &publisher.terms)?;
        let broker = self.broker();
        let ids = || {
            let numbered = publishes.iter().enumerate();
            numbered.map(|(number, one)| {
                message.part_id(number, &format!("{broker}/{}", one.topic), &one.payload)
            })
        };
        let mut accepted = message.count_accepted(ids());
        let unsent = publishes.get(accepted..).unwrap_or_default();
        for Publish { topic, qos, payload, .. } in unsent {
            message.transcribe(|| {
                let payload = self.settings.shape.secrets.mask(&String::from_utf8_lossy(payload));
                format!("PUBLISH to {topic} at {broker}, with QoS {}\n\n{payload}", *qos as u8)
            });
        }
        let is_retry = message.notes.lock().accepted.is_some();
        let sending = publisher.publish(unsent, is_retry, &mut accepted);
        let qos_advice = self.settings.qos.advice();
        let failure = match tokio::time::timeout(self.settings.timeout.0, sending).await {
            Ok(Ok(None)) => return Ok(()),
            Ok(Ok(Some(reason))) => self.refusal(reason, &format!("{broker} refused a publish")),
            Ok(Err(MqttError::Disconnected(reason))) => {
                self.refusal(reason, &format!("{broker} ended the connection"))
            }
            Ok(Err(cause)) => Failure::HungUp {
                cause: format!(
                    "{broker}: {cause}, on a packet of {} bytes; if its limit is lower, set max_message_size{qos_advice}",
                    longest_packet(unsent)
                ),
            },
            Err(_) => Failure::retry(format!("{broker}: no acknowledgement in time{qos_advice}")),
        };
        message.notes.lock().accepted = Some(ids().take(accepted).collect());
        Err(failure)
    }

    /// Classifies a broker's reason for not taking a publish. `event` says what the broker did.
    fn refusal(&self, reason: Reason, event: &str) -> Failure {
        let topic = &self.settings.topic;
        let cause = format!("{event} ({reason})");
        match reason {
            Reason::NOT_AUTHORIZED => Failure::Hold {
                cause: format!("{cause}; allow this login to publish to {} in the broker's ACL", topic.0),
            },
            Reason::SESSION_TAKEN_OVER => Failure::retry(format!(
                "{cause}; another client has the same id, so give each a `client_id` of its own"
            )),
            Reason::PACKET_TOO_LARGE | Reason::PAYLOAD_INVALID => Failure::refused(cause, ""),
            Reason::TOPIC_INVALID if topic.has_placeholders() => Failure::refused(cause, ""),
            Reason::UNSPECIFIED | Reason::IMPLEMENTATION_SPECIFIC => Failure::refused(cause, "").unsure(),
            _ if reason.may_pass() => Failure::retry(cause),
            _ => Failure::Hold { cause },
        }
    }

    /// Takes a connection from the pool, in up to `connect_attempts_max` attempts.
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

    fn broker(&self) -> &Broker {
        &self.pool.manager().key.broker
    }
}

fn longest_packet(publishes: &[Publish]) -> usize {
    publishes
        .iter()
        .map(|publish| PACKET_OVERHEAD + publish.topic.len() + publish.payload.len())
        .max()
        .unwrap_or(0)
}

#[async_trait]
impl Sink for MqttSink {
    async fn send(&self, message: &Message) -> Result<(), Failure> {
        self.publish(message).await
    }

    async fn probe(&self) -> Result<(), String> {
        let manager = self.pool.manager();
        // A broker that ties a login to one client id would refuse any other.
        let outcome = match &manager.key.client_id {
            Some(client_id) => manager.dialer.end_session(client_id).await,
            None => manager.dialer.probe().await,
        };
        outcome.map_err(|cause| cause.to_string())
    }

    fn timeout(&self) -> Duration {
        self.settings.timeout.0
    }

    fn dead_letter(&self, message: &Message) -> Bytes {
        if self.settings.is_for_iotdb { message.spell(iotdb_row::write) } else { message.json() }
    }

    /// Leaves room for the header and the topic, since a broker's limit covers the whole packet.
    fn max_message_len(&self) -> usize {
        let limit = self.settings.max_message_size.0 as usize;
        let topic = &self.settings.topic;
        let for_placeholders = if topic.has_placeholders() { PLACEHOLDER_ROOM.min(limit / 8) } else { 0 };
        limit.saturating_sub(PACKET_OVERHEAD + topic.0.len() + for_placeholders)
    }
}
