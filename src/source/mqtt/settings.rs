//! The `mqtt` source's settings.

use secrecy::SecretString;
use serde::Deserialize;

use crate::model::Precision;
use crate::net::{Broker, MAX_PACKET_LEN, Qos, SecretUrl, TlsSettings};
use crate::setting::{self, Invalid, Period, Size};

const MAX_TEXT_LEN: usize = u16::MAX as usize;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    url: SecretUrl,
    username: Option<String>,
    password: Option<SecretString>,
    #[serde(default)]
    tls: TlsSettings,
    #[serde(deserialize_with = "setting::list")]
    pub(super) topics: Vec<String>,
    #[serde(default = "at_least_once", deserialize_with = "setting::any_case")]
    pub(super) qos: Qos,
    pub(super) client_id: Option<String>,
    #[serde(default)]
    pub(super) retained: bool,
    #[serde(default, deserialize_with = "setting::any_case")]
    pub precision: Precision,
    pub store: Option<String>,
    #[serde(default = "Period::seconds::<30>")]
    pub(super) keep_alive: Period,
    #[serde(default = "Size::bytes::<{ 16 << 20 }>")]
    pub(super) max_message_size: Size,
}

fn at_least_once() -> Qos {
    Qos::One
}

impl Settings {
    pub fn validate(&self) -> Result<(), Invalid> {
        if self.topics.is_empty() {
            return Err(Invalid::new("topics", "needs at least one topic filter"));
        }
        for (topic, filter) in self.topics.iter().zip(self.filters()) {
            if !rumqttc::valid_filter(filter)
                || topic.len() > MAX_TEXT_LEN
                || topic.contains(char::is_control)
            {
                let rule = "+ stands for one whole level, # for the last ones, and $share/GROUP/ comes first";
                return Err(Invalid::new("topics", format!("{topic:?} is not a topic filter: {rule}")));
            }
        }
        if self.client_id.as_ref().is_some_and(|id| !(1..=MAX_TEXT_LEN).contains(&id.len())) {
            return Err(Invalid::new("client_id", format!("has from 1 to {MAX_TEXT_LEN} bytes")));
        }
        if !(1..=u16::MAX.into()).contains(&self.keep_alive.0.as_secs()) {
            return Err(Invalid::new("keep_alive", "must be from 1s to 18h"));
        }
        self.max_message_size.within("max_message_size", 128, MAX_PACKET_LEN as u64 + 1)?;
        self.broker().map(drop)
    }

    pub fn broker(&self) -> Result<Broker, Invalid> {
        Broker::new(&self.url, self.username.as_deref(), self.password.as_ref(), &self.tls)
    }

    /// The topic filters, less the group of a shared subscription.
    pub fn filters(&self) -> impl Iterator<Item = &str> {
        self.topics.iter().map(|topic| match topic.strip_prefix("$share/") {
            Some(shared) => shared.split_once('/').map_or("", |(_group, filter)| filter),
            None => topic,
        })
    }
}
