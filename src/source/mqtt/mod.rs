//! Subscribes to an MQTT broker, in a persistent session.

mod settings;
mod subscriber;

pub use settings::Settings;
pub use subscriber::Subscriber;
