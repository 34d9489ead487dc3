//! Posts each message to an HTTP endpoint. The sinks for IoTDB and Alertmanager use its `client` too.

mod client;
mod compression;
mod oauth2;
mod pool;
mod settings;
mod signature;
mod sink;
mod sink_settings;
mod target;
mod transport;

pub use client::Client;
pub use pool::HttpPool;
pub use settings::Settings;

use super::{MessageFormat, SinkType};
use sink_settings::HttpSinkSettings;

pub const TYPE: SinkType = SinkType {
    name: "http",
    read: |table, format| Ok(Box::new(HttpSinkSettings::read(table, format)?)),
    keys: HttpSinkSettings::keys,
    formats: MessageFormat::JSON,
    database: None,
};
