//! Addresses, TLS and the clients for IoTDB, MQTT, Kafka and Cassandra, which both sources and sinks use.

mod address;
#[cfg(feature = "cassandra")]
pub mod cql;
pub mod iotdb;
#[cfg(feature = "kafka")]
pub mod kafka;
mod mqtt;
mod mqtt5;
mod mqtt_connection;
mod secret_url;
mod subscription;
mod tcp;
mod tls;

use std::error::Error;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

pub use address::{Address, is_loopback};
pub use mqtt::{
    Broker, Dialer, MAX_PACKET_LEN, MqttError, MqttVersion, Qos, check_session, filter_matches,
    unshared_filter,
};
pub use mqtt_connection::{Connection, Received};
pub use mqtt5::{BrokerTerms, Reason};
pub use secret_url::SecretUrl;
pub use subscription::{Database, Subscription, check_instance_id, is_kafka_name};
pub use tls::{
    InlineTls, ServerTls, TlsAcceptor, TlsConnector, TlsSettings, TlsVersion, accepting_any_certificate,
    switch as tls_switch,
};

/// The longest message that counts as small. A longer one is read only once there is room for it, and is
/// decoded on a thread of its own.
pub const MAX_SMALL_LEN: usize = 256 << 10;
/// How many bytes of a message that is too long are still read, and kept as its dead letter.
pub const SAMPLE_LEN: usize = 64 << 10;

/// A connection that lasted this long starts the back-off anew.
pub const STABLE_AFTER: Duration = Duration::from_secs(5);

/// Returns the waits between retries, which double from 50 ms to 2.5 s. Jitter makes each up to twice as
/// long.
pub fn backoff() -> ExponentialBackoff {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(50))
        .with_max_delay(Duration::from_millis(2500))
        .with_jitter()
        .without_max_times()
        .build()
}

/// Returns an error's innermost cause, which is the one that tells an operator what to do.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    let cause = anyhow::Chain::new(error).next_back().unwrap_or(error).to_string();
    // OpenSSL's own words for this common mistake name only a line of its source.
    if cause.contains("wrong version number") {
        return "the server does not speak TLS at this port; use its TLS port, or turn TLS off".into();
    }
    cause
}
