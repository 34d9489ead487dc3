//! Subscribes to an MQTT broker, in a persistent session.
//!
//! `subscriber` keeps the connection, `kuiper` reads the file in which Kuiper names a stream's broker, and `filter`
//! compares topic filters with a stream. `pace` decides when to read, and `gathering` when to sync.

mod filter;
mod gathering;
mod kuiper;
mod pace;
mod settings;
mod subscriber;

use async_trait::async_trait;

use super::{Capabilities, Source, SourceContext, SourceType};
use crate::setting::Keys;
use settings::Settings;
use subscriber::Subscriber;

/// The `mqtt` type of source.
pub const TYPE: SourceType = SourceType {
    name: "mqtt",
    read: |table| Ok(Box::new(Settings::read(table)?)),
    keys: Keys::of::<Settings>,
    capabilities: Capabilities {
        read_for_stream: Some(|request| Ok(Box::new(Settings::read_for_stream(request)?))),
        can_publish: true,
        ..Capabilities::NONE
    },
};

/// An `mqtt` source that is ready to run.
struct MqttSource(Settings);

#[async_trait]
impl Source for MqttSource {
    async fn run(self: Box<Self>, context: SourceContext) -> anyhow::Result<()> {
        let stop = context.stop.clone();
        Subscriber::new(&self.0, context)?.run(stop).await;
        Ok(())
    }

    async fn probe(&self) -> Result<(), String> {
        for dialer in self.0.dialers().map_err(|invalid| invalid.to_string())? {
            dialer.probe().await.map_err(|cause| cause.to_string())?;
        }
        Ok(())
    }

    async fn end_session(&self, mut context: SourceContext) {
        super::message::forget_births(&mut context);
        if let Ok(subscriber) = Subscriber::new(&self.0, context) {
            subscriber.end_session().await;
        }
    }
}
