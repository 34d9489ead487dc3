//! Subscribes to an MQTT broker, in a persistent session.

mod pace;
mod settings;
mod subscriber;

pub use settings::Settings;
pub use subscriber::Subscriber;
