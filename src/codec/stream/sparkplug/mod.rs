//! Reads Sparkplug B, whose data can be understood only with the birth before it.
//!
//! [`EdgeNodes`] follows each edge node's births, deaths and sequence numbers, and does no I/O: its owner stores the
//! changes and publishes the requests. `protobuf` and `topic` read a message, `metrics` and `values` make its rows,
//! and `store` and `birth` keep the nodes' sessions and births.

mod birth;
mod metrics;
pub mod protobuf;
mod store;
mod topic;
mod values;

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message as _;

pub use store::KEY_PREFIX;
pub use topic::NAMESPACE;

use super::{Budget, Compression, Message, Row};
use crate::metrics::{PendingWarnings, Warning};
use crate::model::Micros;
use metrics::{MetricError, MetricReader};
use protobuf::{Metric, MetricValue, Payload};
use store::{NodeStore, Session};
use topic::{MessageType, Topic};

/// The measurement that births and deaths make.
const ONLINE: &str = "online";
/// The metric that ties a node's death to its birth.
const BD_SEQ: &str = "bdSeq";
/// The metric by which a node is asked to send its births again.
const REBIRTH: &str = "Node Control/Rebirth";
/// The `uuid` of a payload whose `body` is another payload, compressed.
const COMPRESSED: &str = "SPBV1.0_COMPRESSED";
/// Half of the 256 values of `seq`. A `seq` that is this far ahead is more likely to be behind.
const HALF_OF_SEQ: u8 = 128;
/// The least time between two requests for one node's rebirth.
const REBIRTH_INTERVAL: Micros = 10_000_000;

/// Whether a message may have been read before.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Delivery {
    #[default]
    First,
    /// The broker marks the message as a repeat.
    Repeated,
    /// The message is a dead letter that an operator sends again.
    Resent,
}

/// What a message holds.
pub enum Content {
    Rows(Vec<Row<'static>>),
    /// A command or a host's state, which is not a reading.
    NoData,
    /// The payload unpacks to more than the limit. Nothing was changed.
    TooLarge,
}

/// A message for the stream's source to publish.
pub struct Command {
    pub topic: String,
    pub payload: Vec<u8>,
}

/// The edge nodes whose messages a stream has read.
#[derive(Default)]
pub struct EdgeNodes {
    store: NodeStore,
    asks_for_rebirths: bool,
    commands: Vec<Command>,
}

impl EdgeNodes {
    /// Restores the nodes from the entries of [`Self::take_unsaved`].
    pub fn new<'a>(saved: impl Iterator<Item = (&'a str, &'a [u8])>, asks_for_rebirths: bool) -> Self {
        Self { store: NodeStore::restore(saved), asks_for_rebirths, commands: Vec::new() }
    }

    /// Returns the entries that must be stored with the rows so far. An empty value removes its key.
    pub fn take_unsaved(&mut self) -> BTreeMap<String, Vec<u8>> {
        self.store.take_unsaved()
    }

    /// Returns the requests for rebirths since the last call.
    pub fn take_commands(&mut self) -> Vec<Command> {
        std::mem::take(&mut self.commands)
    }

    /// Reads a message, whose payload is `bytes`. `warnings` counts even for a refused message.
    pub fn read(
        &mut self,
        message: &Message<'_>,
        bytes: &Bytes,
        delivery: Delivery,
        max_unpacked_len: usize,
        warnings: &mut PendingWarnings,
    ) -> Result<Content, String> {
        let Some(topic) = Topic::of(message)? else { return Ok(Content::NoData) };
        let mut budget = Budget::new();
        let Some(payload) = unpacked(bytes, max_unpacked_len, &mut budget)? else {
            return Ok(Content::TooLarge);
        };
        let id = topic.node_id();
        let mut reader =
            MessageReader { store: &mut self.store, topic, id: &id, budget, warnings, needs_birth: false };
        // Only Kafka's messages have keys, and Kafka does not mark its repeats.
        let may_be_repeat = delivery == Delivery::Repeated || message.key.is_some();
        let rows = reader.take(payload, delivery, may_be_repeat);
        if reader.needs_birth {
            self.ask_for_rebirth(&topic, &id, message.arrival);
        }
        rows.map(Content::Rows)
    }

    fn ask_for_rebirth(&mut self, topic: &Topic<'_>, id: &str, now: Micros) {
        if !self.asks_for_rebirths {
            return;
        }
        let Ok(node) = self.store.change(id) else { return };
        if node.asked_at.is_some_and(|then| (then..then.saturating_add(REBIRTH_INTERVAL)).contains(&now)) {
            return;
        }
        node.asked_at = Some(now);
        let timestamp = u64::try_from(now / 1000).ok();
        // The type is optional in a command, but Eclipse Tahu's decoders need it.
        let value = Some(MetricValue::Boolean(true));
        let metric =
            Metric { name: REBIRTH.into(), timestamp, datatype: values::BOOLEAN, value, ..Metric::default() };
        let payload = Payload { timestamp, metrics: vec![metric], ..Payload::default() };
        self.commands.push(Command { topic: topic.for_commands(), payload: payload.encode_to_vec() });
    }
}

/// Decodes a payload, or the one inside it if it is compressed as Eclipse Tahu does it. Returns `None` if that is
/// longer than `max_len`.
fn unpacked(bytes: &Bytes, max_len: usize, budget: &mut Budget) -> Result<Option<Payload>, String> {
    let payload: Payload = protobuf::decode(bytes, budget)?;
    if payload.uuid != COMPRESSED {
        return Ok(Some(payload));
    }
    let names_gzip = |metric: &Metric| match &metric.value {
        Some(MetricValue::Text(name)) => name.eq_ignore_ascii_case("gzip"),
        _ => false,
    };
    let compression =
        if payload.metrics.iter().any(names_gzip) { Compression::Gzip } else { Compression::Zlib };
    let inner = compression.unpack(&payload.body, max_len)?;
    inner.map(|inner| protobuf::decode(&inner.into(), budget)).transpose()
}

/// Reads one message, and applies it to its edge node's session and births.
struct MessageReader<'a> {
    store: &'a mut NodeStore,
    topic: Topic<'a>,
    /// The edge node's key in `store`.
    id: &'a str,
    budget: Budget,
    warnings: &'a mut PendingWarnings,
    /// Whether a rebirth would bring something that was missed.
    needs_birth: bool,
}

impl MessageReader<'_> {
    /// Updates the node's session by the message, and returns the message's rows.
    fn take(
        &mut self,
        payload: Payload,
        delivery: Delivery,
        may_be_repeat: bool,
    ) -> Result<Vec<Row<'static>>, String> {
        let Topic { kind, device, .. } = self.topic;
        let bd_seq =
            payload.metrics.iter().find(|metric| metric.name == BD_SEQ).and_then(Metric::whole_number);
        let mut rows = match (kind, device) {
            (MessageType::Death, "") => return Ok(self.node_death(bd_seq)),
            (MessageType::Birth, "") => self.node_birth(&payload, bd_seq)?,
            _ if delivery == Delivery::Resent => {
                if payload.timestamp.is_some_and(|sent_at| self.is_before_birth(sent_at)) {
                    self.warnings.add(Warning::LaterBirth, 1, || format!("the edge node {}", self.id));
                }
                Vec::new()
            }
            _ => {
                self.follow_sequence(&payload, delivery, may_be_repeat)?;
                Vec::new()
            }
        };
        match kind {
            MessageType::Birth => {
                // The old aliases must not outlive a birth that turns out unreadable.
                self.store.remove_birth(self.id, device);
                rows.push(self.topic.online_row(device, true));
            }
            MessageType::Death => {
                self.store.remove_birth(self.id, device);
                return Ok(vec![self.topic.online_row(device, false)]);
            }
            MessageType::Data => {}
        }
        rows.extend(self.metrics(payload)?);
        Ok(rows)
    }

    /// Reads the message's metrics into rows. If the message is a birth, stores what it declares.
    fn metrics(&mut self, payload: Payload) -> Result<Vec<Row<'static>>, String> {
        let mut reader = if self.topic.kind == MessageType::Birth {
            MetricReader::for_birth(self.topic, &mut self.budget)
        } else {
            let birth = self.store.get(self.id).and_then(|node| node.births.get(self.topic.device));
            self.needs_birth |= birth.is_none();
            MetricReader::for_data(self.topic, birth, &mut self.budget)
        };
        match reader.read(payload.metrics, "", payload.timestamp.filter(|time| *time != 0), 0) {
            Ok(()) => {}
            Err(MetricError::Malformed(problem)) => return Err(problem),
            Err(MetricError::NeedsBirth(problem)) => {
                self.needs_birth = true;
                return Err(format!(
                    "{problem}; resend it after the node's next birth, which REBIRTH asks for"
                ));
            }
        }
        let MetricReader { declared, rows, warnings, .. } = reader;
        if let Some(declared) = declared {
            self.store.set_birth(
                self.id,
                self.topic.device,
                payload.timestamp.unwrap_or_default(),
                declared,
            )?;
        }
        self.warnings.merge(warnings);
        Ok(rows)
    }

    /// Begins a node's session, which voids its devices' aliases. Returns the deaths of those devices, unless this
    /// is a rebirth within the same connection.
    fn node_birth(&mut self, payload: &Payload, bd_seq: Option<u64>) -> Result<Vec<Row<'static>>, String> {
        let born_at = payload.timestamp.unwrap_or_default();
        let session = Session { bd_seq, seq: payload.seq.map(|seq| seq as u8), sent_at: born_at, born_at };
        let former = std::mem::replace(&mut self.store.change(self.id)?.session, session);
        let is_new_connection = former.bd_seq.is_some() && former.bd_seq != bd_seq;
        let mut deaths = Vec::new();
        for device in self.store.devices(self.id) {
            if is_new_connection {
                self.store.remove_birth(self.id, &device);
                deaths.push(self.topic.online_row(&device, false));
            } else {
                self.store.set_birth(self.id, &device, born_at, Vec::new())?;
            }
        }
        Ok(deaths)
    }

    /// Ends a node's session, and returns the deaths of the node and its devices. The death of another connection,
    /// which a broker can publish after the next birth, changes nothing.
    fn node_death(&mut self, bd_seq: Option<u64>) -> Vec<Row<'static>> {
        let of_birth = self.store.get(self.id).and_then(|node| node.session.bd_seq);
        if let (Some(of_birth), Some(of_death)) = (of_birth, bd_seq)
            && of_birth != of_death
        {
            self.warnings.add(Warning::UnmatchedDeath, 1, || {
                format!("bdSeq {of_death}, after a birth with {of_birth}")
            });
            return Vec::new();
        }
        let devices = self.store.devices(self.id);
        self.store.remove(self.id);
        let names = [""].into_iter().chain(devices.iter().map(String::as_str));
        names.map(|device| self.topic.online_row(device, false)).collect()
    }

    /// Whether a message of this time is older than its node's birth or, if it is data, than its device's.
    fn is_before_birth(&self, sent_at: u64) -> bool {
        let Some(node) = self.store.get(self.id) else { return false };
        let birth = node.births.get(self.topic.device).filter(|_| self.topic.kind == MessageType::Data);
        sent_at < node.session.born_at || birth.is_some_and(|birth| sent_at < birth.sent_at)
    }

    /// Reports a hole before the message's `seq`. Refuses a repeat from before the present birth, whose aliases may
    /// have meant other metrics.
    fn follow_sequence(
        &mut self,
        payload: &Payload,
        delivery: Delivery,
        may_be_repeat: bool,
    ) -> Result<(), String> {
        let Some(seq) = payload.seq.map(|seq| seq as u8) else { return Ok(()) };
        let last = self.store.change(self.id)?.session;
        let sent_at = payload.timestamp.unwrap_or(last.sent_at);
        let missed = last.seq.map_or(0, |last| seq.wrapping_sub(last).wrapping_sub(1));
        if missed > 0 {
            // After a crash, a broker repeats messages that were read already. An earlier time alone does not show
            // that, since a node's clock can step back.
            let was_read = if missed >= HALF_OF_SEQ {
                sent_at <= last.sent_at || delivery == Delivery::Repeated
            } else {
                sent_at < last.sent_at && may_be_repeat
            };
            if was_read && self.is_before_birth(sent_at) {
                self.needs_birth = true;
                return Err(
                    "the message is out of sequence, and older than the birth that would explain it".into()
                );
            }
            if was_read {
                return Ok(());
            }
            self.warnings.add(Warning::SequenceGap, 1, || format!("{missed} messages before seq {seq}"));
            self.needs_birth = true;
        }
        self.store.change(self.id)?.session = Session { seq: Some(seq), sent_at, ..last };
        Ok(())
    }
}
