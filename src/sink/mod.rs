//! Sinks take messages out of the process.

pub mod alertmanager;
pub mod http;
mod iotdb;
mod message;
pub mod mqtt;
pub mod stdout;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

pub use message::Message;

use crate::metrics::Metrics;
use crate::model::{Format, Precision};
use crate::setting::Invalid;
use crate::store::Store;

const MAX_DETAIL_LEN: usize = 1024;

/// A receiver of messages.
///
/// Several sends may run at once, but never two with points of the same trigger and device. A
/// message can come again after a failure or a crash. A send may be cancelled at any moment.
pub trait Sink: Send + Sync {
    /// Comes before any send, within the async runtime, for a sink that has work of its own.
    fn start(&self, _name: &str, _store: &Arc<Store>, _metrics: &Metrics) -> anyhow::Result<()> {
        Ok(())
    }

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
    /// It may pass, or some point may be to blame. It counts as a refusal once it has lasted.
    Unsure { cause: String, detail: String },
}

impl Failure {
    pub fn retry(cause: impl ToString) -> Self {
        Self::Retry { cause: cause.to_string(), after: None }
    }

    pub fn refused(cause: String, detail: &str) -> Self {
        Self::Refused { cause, detail: format!("{detail:.MAX_DETAIL_LEN$}") }
    }

    pub fn unsure(self) -> Self {
        if let Self::Refused { cause, detail } = self { Self::Unsure { cause, detail } } else { self }
    }

    pub fn cause(&self) -> &str {
        match self {
            Self::Retry { cause, .. }
            | Self::Hold { cause }
            | Self::Refused { cause, .. }
            | Self::Unsure { cause, .. } => cause,
        }
    }
}

#[derive(Debug, Clone)]
pub struct SinkSettings {
    pub kind: SinkKind,
    pub format: Format,
    /// The unit of timestamps in the database that it writes to, if that is not its sources'.
    pub precision: Option<Precision>,
    /// The log sources that show its writes. `None` is all of them.
    pub feeds: Option<Vec<String>>,
}

#[derive(Debug, Clone)]
pub enum SinkKind {
    Http(http::Settings),
    Mqtt(mqtt::Settings),
    Stdout,
    Iotdb(http::Settings),
    Alertmanager(alertmanager::Settings),
}

impl SinkSettings {
    pub fn takes_alerts(&self) -> bool {
        self.format == Format::Alerts
    }

    pub fn writes_back(&self) -> bool {
        matches!(self.format, Format::Typed | Format::Iotdb)
    }

    fn http_servers(&self) -> &[http::Settings] {
        match &self.kind {
            SinkKind::Http(server) | SinkKind::Iotdb(server) => std::slice::from_ref(server),
            SinkKind::Alertmanager(settings) => &settings.instances,
            SinkKind::Mqtt(_) | SinkKind::Stdout => &[],
        }
    }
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
    settings.values().flat_map(SinkSettings::http_servers).for_each(|server| http_pool.expect_sink(server));
    let mut build_one = |sink: &SinkSettings| -> Result<Arc<dyn Sink>, Invalid> {
        Ok(match &sink.kind {
            SinkKind::Http(sink) => Arc::new(http::HttpSink(http::Client::new(sink, &mut http_pool)?)),
            SinkKind::Mqtt(sink) => Arc::new(mqtt::MqttSink::new(sink, &mut mqtt_pools)?),
            SinkKind::Stdout => Arc::new(stdout::StdoutSink),
            SinkKind::Iotdb(sink) => Arc::new(iotdb::IotdbSink(http::Client::new(sink, &mut http_pool)?)),
            SinkKind::Alertmanager(sink) => {
                Arc::new(alertmanager::AlertmanagerSink::new(sink, &mut http_pool)?)
            }
        })
    };
    let built = settings.iter().map(|(name, sink)| match build_one(sink) {
        Ok(sink) => Ok((name.clone(), sink)),
        Err(invalid) => Err(invalid.under(&format!("sinks.{name}"))),
    });
    built.collect()
}
