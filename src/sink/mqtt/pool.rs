//! Publishing connections, shared by the sinks that have the same broker, login and session settings.

use std::sync::Once;
use std::time::Duration;

use deadpool::managed::{self, Metrics, RecycleError, RecycleResult};
use tracing::warn;

use super::publisher::Publisher;
use crate::net::{Broker, Dialer, MqttError, MqttVersion};
use crate::setting::Invalid;

pub(super) type Pool = managed::Pool<Publishers>;
pub(super) type Pooled = managed::Object<Publishers>;
pub(super) type Error = managed::PoolError<MqttError>;

/// The settings that decide how a connection is made. Sinks with equal keys share a pool.
#[derive(Clone, PartialEq)]
pub(super) struct PoolKey {
    pub broker: Broker,
    pub version: MqttVersion,
    /// The configured client id. Without one, each connection draws an id of its own.
    pub client_id: Option<String>,
    pub keep_alive: Duration,
}

/// The pools of one configuration.
pub struct Pools {
    default_size: usize,
    /// Each pool with the largest size that one of its sinks asks for. The size is zero for a former pool
    /// that no sink uses.
    pools: Vec<(Pool, usize)>,
}

impl Pools {
    pub fn new(default_size: usize, former: Option<&Self>) -> Self {
        let pools = former.iter().flat_map(|former| &former.pools).map(|(pool, _)| (pool.clone(), 0));
        Self { default_size, pools: pools.collect() }
    }

    /// Returns the pool for a key, and makes one if there is none.
    pub(super) fn get(&mut self, key: PoolKey, size: Option<usize>) -> Result<Pool, Invalid> {
        // A broker closes a connection when another comes with its client id.
        let size = if key.client_id.is_some() { 1 } else { size.unwrap_or(self.default_size) };
        let is_rival = |other: &PoolKey| {
            *other != key
                && other.client_id == key.client_id
                && other.broker.to_string() == key.broker.to_string()
        };
        if key.client_id.is_some()
            && self.pools.iter().any(|(pool, size)| *size > 0 && is_rival(&pool.manager().key))
        {
            let problem = "another sink has it too, with other settings for the connection, so each would shut the other out; give each sink its own";
            return Err(Invalid::new("client_id", problem));
        }
        if let Some((pool, wanted)) = self.pools.iter_mut().find(|(pool, _)| pool.manager().key == key) {
            *wanted = size.max(*wanted);
            return Ok(pool.clone());
        }
        let publishers =
            Publishers { dialer: key.broker.dialer(key.version)?, key, old_version_warning: Once::new() };
        let pool =
            Pool::builder(publishers).max_size(size).build().map_err(|cause| Invalid::new("", cause))?;
        self.pools.push((pool.clone(), size));
        Ok(pool)
    }

    /// Drops the former pools that no sink uses, and resizes the others.
    pub fn release_former(&mut self) {
        self.pools.retain(|(_, size)| *size > 0);
        for (pool, size) in &self.pools {
            if pool.status().max_size != *size {
                pool.resize(*size);
            }
        }
    }
}

/// Makes a pool's connections, and checks them before they are used again.
pub(super) struct Publishers {
    pub key: PoolKey,
    pub dialer: Dialer,
    old_version_warning: Once,
}

impl managed::Manager for Publishers {
    type Type = Publisher;
    type Error = MqttError;

    async fn create(&self) -> Result<Publisher, MqttError> {
        let drawn = getrandom::u64().map_err(|cause| MqttError::Broken(cause.to_string()))?;
        // 23 characters, the most that every broker must take.
        let drawn = format!("afterwrite-{:012x}", drawn >> 16);
        let PoolKey { broker, version, client_id, keep_alive } = &self.key;
        let connection =
            self.dialer.connect(client_id.as_ref().unwrap_or(&drawn), false, *keep_alive).await?;
        if *version == MqttVersion::Auto && !connection.is_v5 {
            self.old_version_warning.call_once(|| {
                warn!(%broker, "the broker has no MQTT 5, so a publish that it denies counts as delivered; protocol_version = \"3.1.1\" accepts that");
            });
        }
        Ok(Publisher::new(connection, *keep_alive))
    }

    async fn recycle(&self, publisher: &mut Publisher, _: &Metrics) -> RecycleResult<MqttError> {
        if publisher.is_open().await { Ok(()) } else { Err(RecycleError::message("the connection is spent")) }
    }
}
