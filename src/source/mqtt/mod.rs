//! Subscribes to an MQTT broker, in a persistent session.

mod inbox;
mod payload;
mod settings;
mod subscriber;

pub use settings::Settings;
pub use subscriber::Subscriber;
