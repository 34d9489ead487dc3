//! Subscribes to an MQTT broker, in a persistent session.

mod inbox;
mod payload;
mod settings;
mod subscriber;

pub use payload::decode_typed;
pub use settings::Settings;
pub use subscriber::{Connected, Subscriber};
