//! Sinks take messages out of the process.

pub mod http;
mod message;
pub mod mqtt;
pub mod stdout;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

pub use message::Message;

use crate::setting::Invalid;

/// A receiver of messages.
///
/// Several sends may run at once, but never two with points of the same trigger and device. A
/// message can come again after a failure or a crash. A send may be cancelled at any moment.
pub trait Sink: Send + Sync {
    /// `Ok` promises that the receiver has acknowledged every point, and so ends our care for them.
    fn send<'a>(&'a self, message: &'a Message) -> BoxFuture<'a, Result<(), Failure>>;

    /// Reaches the receiver without delivering anything.
    fn probe(&self) -> BoxFuture<'_, Result<(), String>>;

    /// The longest message that the receiver takes, in bytes.
    fn max_message_len(&self) -> usize {
        usize::MAX
    }
}

/// Why a send failed, and so what becomes of its points. `cause` is logged and holds no secret.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Failure {
    /// It may pass. The receiver may have said how long to wait.
    Retry { cause: String, after: Option<Duration> },
    /// An operator must fix something. The points are kept and tried again.
    Hold { cause: String },
    /// Some point is refused for good. `detail` is the receiver's own words, kept out of the log.
    Refused { cause: String, detail: String },
}

impl Failure {
    pub fn retry(cause: impl ToString) -> Self {
        Self::Retry { cause: cause.to_string(), after: None }
    }

    pub fn cause(&self) -> &str {
        match self {
            Self::Retry { cause, .. } | Self::Hold { cause } | Self::Refused { cause, .. } => cause,
        }
    }
}

#[derive(Debug, Clone)]
pub enum SinkSettings {
    Http(http::Settings),
    Mqtt(mqtt::Settings),
    Stdout,
}

#[derive(Debug, Clone, Copy)]
pub struct PoolSizes {
    pub http: usize,
    pub http_per_route: usize,
    pub mqtt: usize,
}

pub type Sinks = BTreeMap<String, Arc<dyn Sink>>;

/// Makes the sinks and their pools. It reads certificates, but connects to nothing.
pub fn build(settings: &BTreeMap<String, SinkSettings>, sizes: PoolSizes) -> Result<Sinks, Invalid> {
    let (mut http_pool, mut mqtt_pools) =
        (http::Pool::new(sizes.http, sizes.http_per_route), mqtt::Pools::new(sizes.mqtt));
    for sink in settings.values() {
        if let SinkSettings::Http(sink) = sink {
            http_pool.expect_sink(sink);
        }
    }
    let mut build_one = |sink: &SinkSettings| -> Result<Arc<dyn Sink>, Invalid> {
        Ok(match sink {
            SinkSettings::Http(sink) => Arc::new(http::HttpSink::new(sink, &mut http_pool)?),
            SinkSettings::Mqtt(sink) => Arc::new(mqtt::MqttSink::new(sink, &mut mqtt_pools)?),
            SinkSettings::Stdout => Arc::new(stdout::StdoutSink),
        })
    };
    let built = settings.iter().map(|(name, sink)| match build_one(sink) {
        Ok(sink) => Ok((name.clone(), sink)),
        Err(invalid) => Err(invalid.under(&format!("sinks.{name}"))),
    });
    built.collect()
}
