//! Says where a source listens and a sink writes, so that a loop from one to the other can be found.

use super::address::is_same_host;
use crate::setting::Invalid;

/// A kind of database whose log a source reads, and which a sink can write to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Database {
    Iotdb,
    Cassandra,
}

/// The brokers and topics that a source reads.
pub struct Subscription<'a> {
    /// The name of the source's type, which the type of the sinks that can publish to it has too.
    pub protocol: &'static str,
    /// The brokers, each as `host:port`.
    pub servers: Vec<String>,
    pub topics: &'a [String],
    /// The id of the source's session at an MQTT broker, if the settings give one.
    pub client_id: Option<&'a str>,
}

impl Subscription<'_> {
    /// Whether the source reads from this `host:port` by this protocol, as far as the names tell.
    pub fn listens_at(&self, protocol: &str, server: &str) -> bool {
        let Some((host, port)) = server.rsplit_once(':') else { return false };
        let mut own = self.servers.iter().filter_map(|own| own.rsplit_once(':'));
        self.protocol == protocol
            && own.any(|(own_host, own_port)| own_port == port && is_same_host(own_host, host))
    }
}

/// Whether Kafka allows this as the name of a topic, or of a group's static member.
pub fn is_kafka_name(name: &str) -> bool {
    let is_legal = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    (1..=249).contains(&name.len()) && name.chars().all(is_legal) && !matches!(name, "." | "..")
}

pub fn check_instance_id(id: &str) -> Result<(), Invalid> {
    if is_kafka_name(id) {
        Ok(())
    } else {
        Err(Invalid::new("instance_id", "has up to 249 letters, digits, . _ and -"))
    }
}
