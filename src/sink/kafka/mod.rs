//! Publishes one record for each device of a message, and waits until all replicas in sync have it.

mod settings;

use std::any::Any;
use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use rdkafka::{ClientConfig, ClientContext};
use tokio::sync::{Mutex, RwLock};

use super::shape::{Item, Payloads, Shape};
use super::{Encoder, Failure, Message, MessageFormat, Sink, SinkConfig, SinkContext, SinkType};
use crate::codec::Format;
use crate::model::path;
use crate::net::Subscription;
use crate::net::kafka::{self, Cluster, Reporter};
use crate::setting::{Invalid, Keys};
use settings::Settings;

/// The bytes kept free for a record's key and for what the protocol puts around the record.
const RECORD_OVERHEAD: usize = path::MAX_LEN + 512;

pub const TYPE: SinkType = SinkType {
    name: "kafka",
    read: |table, format| Ok(Box::new(Settings::read(table, format)?)),
    keys: || Keys::of::<Settings>().and(Keys::of::<Cluster>()).and(Shape::keys()),
    formats: MessageFormat::JSON,
    database: None,
};

impl SinkConfig for Settings {
    fn build(&self, context: &mut SinkContext<'_>) -> Result<Arc<dyn Sink>, Invalid> {
        match context.unchanged {
            Some(sink) => Ok(sink.clone()),
            None => Ok(Arc::new(KafkaSink::new(self)?)),
        }
    }

    fn choose_encoder(&self, format: MessageFormat) -> Encoder {
        Encoder::JsonWithSeries(format.template())
    }

    fn shape(&self) -> Option<&Shape> {
        Some(&self.shape)
    }

    fn warnings(&self) -> Vec<String> {
        self.cluster.warnings()
    }

    fn may_publish_to(&self, subscription: &Subscription<'_>) -> bool {
        self.cluster.brokers.iter().any(|broker| subscription.listens_at(TYPE.name, &broker.to_string()))
            && subscription.topics.contains(&self.topic)
    }

    fn connection(&self) -> Option<&dyn Any> {
        Some(&self.cluster)
    }
}

struct KafkaSink {
    settings: Settings,
    config: ClientConfig,
    producer: Mutex<Option<FutureProducer<ReportingContext>>>,
    /// Each send holds this lock for reading. A message that must be sent alone holds it for writing.
    turn: RwLock<()>,
    reporter: Arc<Reporter>,
    /// Whether a send has failed, through no fault of its message, since the broker last answered.
    has_failed: AtomicBool,
}

/// Passes the library's log and errors to the sink's [`Reporter`].
struct ReportingContext(Arc<Reporter>);

impl ClientContext for ReportingContext {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, text: &str) {
        self.0.log(level, facility, text);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.0.error(error, reason);
    }
}

impl KafkaSink {
    pub fn new(settings: &Settings) -> Result<Self, Invalid> {
        settings.cluster.check_files()?;
        Ok(Self {
            config: settings.client_config()?,
            settings: settings.clone(),
            producer: Mutex::default(),
            turn: RwLock::default(),
            reporter: Arc::default(),
            has_failed: AtomicBool::new(false),
        })
    }

    /// Sends a message, and sends a refused single point once more on its own. The library joins concurrent
    /// messages into one batch, and the broker refuses a batch as a whole. So a point is blamed only for what
    /// happens to it alone.
    async fn publish(&self, message: &Message) -> Result<(), Failure> {
        let outcome = {
            let _shared = self.turn.read().await;
            self.produce(message).await
        };
        if message.points() > 1 || !outcome.as_ref().is_err_and(Failure::is_about_the_message) {
            return outcome;
        }
        let _alone = self.turn.write().await;
        self.produce(message).await
    }

    /// Sends a message's records, and returns the first failure among them.
    async fn produce(&self, message: &Message) -> Result<(), Failure> {
        let producer = self.producer().await?;
        let mut deliveries = Vec::new();
        let mut first_error = None;
        for (key, payload) in self.records(message) {
            message.transcribe(|| {
                let payload = self.settings.shape.secrets.mask(&String::from_utf8_lossy(&payload));
                format!("A record in {} with the key {key}\n\n{payload}", self.settings.topic)
            });
            match producer.send_result(FutureRecord::to(&self.settings.topic).key(&*key).payload(&*payload)) {
                Ok(delivery) => deliveries.push(delivery),
                // A later record could have the same key, and must not overtake this one.
                Err((error, _)) => {
                    first_error = Some(error);
                    break;
                }
            }
        }
        // Waits for every delivery, even after an error, since the next send could otherwise overtake one.
        for delivery in deliveries {
            let error = match delivery.await {
                Ok(Ok(_)) => continue,
                Ok(Err((error, _))) => error,
                Err(_) => KafkaError::Canceled,
            };
            first_error.get_or_insert(error);
        }
        match first_error {
            Some(error) => Err(self.failure(&error)),
            None => Ok(()),
        }
    }

    /// Returns each record's key and payload. The key is the device or its first nodes, or an alert's labels.
    fn records<'a>(&self, message: &'a Message) -> Vec<(Cow<'a, str>, Bytes)> {
        let shape = &self.settings.shape;
        let has_alerts = message.encoder.json_format() == Some(Format::Alerts);
        let key_of = |device| self.settings.key_depth.map_or(device, |depth| path::prefix(device, depth.0));
        let mut devices = message.objects().map(|object| object.device);
        if shape.is_fixed()
            && !has_alerts
            && let Some(first) = devices.next()
            && devices.all(|device| device == first)
        {
            return vec![(key_of(first).into(), message.json())];
        }
        let mut payloads = Payloads::new(shape, message, [].into_iter());
        for object in message.objects() {
            let alert = if has_alerts { object.alert() } else { None };
            let key = match alert {
                Some(alert) => Cow::Owned(serde_json::to_string(&alert.labels).unwrap_or_default()),
                None => Cow::Borrowed(key_of(object.device)),
            };
            payloads.push(key, &Item::new(object.json), self.max_message_len());
        }
        payloads.finish()
    }

    /// Returns the producer, and makes one if there is none or it has failed for good. A broker that may be
    /// away is asked about the topic first, since a record would wait for it until `timeout`.
    async fn producer(&self) -> Result<FutureProducer<ReportingContext>, Failure> {
        let mut slot = self.producer.lock().await;
        close(slot.take_if(|producer| producer.client().fatal_error().is_some()));
        let producer = match &*slot {
            Some(producer) if !self.reporter.has_trouble() && !self.has_failed.load(Relaxed) => {
                return Ok(producer.clone());
            }
            Some(producer) => producer.clone(),
            None => {
                let made = self.config.create_with_context(ReportingContext(self.reporter.clone()));
                let made =
                    made.map_err(|error| Failure::Hold { cause: kafka::invalid(error).to_string() })?;
                slot.insert(made).clone()
            }
        };
        let asked = producer.clone();
        let topic = self.settings.topic.clone();
        let count = tokio::task::spawn_blocking(move || kafka::partition_count(asked.client(), &topic)).await;
        match count.map_err(Failure::retry)? {
            Err(error) => Err(self.failure(&error)),
            // A missing topic counts only after a failure, since at first the question itself may be creating it.
            Ok(None) if self.has_failed.load(Relaxed) => {
                Err(self.failure(&KafkaError::MetadataFetch(Code::UnknownTopic)))
            }
            Ok(_) => {
                self.reporter.clear();
                self.has_failed.store(false, Relaxed);
                Ok(producer)
            }
        }
    }

    /// Classifies the library's error, and sets `has_failed` unless the message is to blame.
    fn failure(&self, error: &KafkaError) -> Failure {
        let topic = &self.settings.topic;
        let code = error.rdkafka_error_code();
        if let Some(code @ (Code::MessageSizeTooLarge | Code::MessageBatchTooLarge | Code::InvalidRecord)) =
            code
        {
            return Failure::refused(format!("Kafka refuses a record for the topic {topic}: {code}"), "");
        }
        self.has_failed.store(true, Relaxed);
        match code {
            Some(Code::UnknownTopic | Code::UnknownTopicOrPartition) => {
                Failure::Hold { cause: format!("there is no topic {topic}; create it") }
            }
            Some(
                code @ (Code::TopicAuthorizationFailed
                | Code::ClusterAuthorizationFailed
                | Code::InvalidTopic),
            ) => Failure::Hold {
                cause: format!(
                    "{topic}: {code}; check the sink's `topic`, and that its login may write to it"
                ),
            },
            _ if self.reporter.is_login_refused() => Failure::Hold { cause: self.reporter.explain(error) },
            _ => Failure::retry(self.reporter.explain(error)),
        }
    }
}

/// Closes a producer in the background.
fn close(producer: Option<FutureProducer<ReportingContext>>) {
    if let Some(producer) = producer {
        kafka::close_within(Duration::ZERO, || drop(producer));
    }
}

impl Drop for KafkaSink {
    fn drop(&mut self) {
        close(self.producer.get_mut().take());
    }
}

#[async_trait]
impl Sink for KafkaSink {
    async fn send(&self, message: &Message) -> Result<(), Failure> {
        self.publish(message).await
    }

    /// Passes if the topic is missing, since the first record may make it.
    async fn probe(&self) -> Result<(), String> {
        self.settings.cluster.probe(std::slice::from_ref(&self.settings.topic)).await?;
        Ok(())
    }

    fn timeout(&self) -> Duration {
        self.settings.timeout.0
    }

    fn max_message_len(&self) -> usize {
        (self.settings.max_message_size.0 as usize).saturating_sub(RECORD_OVERHEAD)
    }
}
