//! The fuzz target for Sparkplug B. An input is a session: messages, each a byte for its topic, one for its length,
//! and its payload.

use std::sync::LazyLock;
use std::time::Duration;

use prost::Message;

use super::Target;
use super::payloads::{decode, stream_with};
use crate::codec::stream::sparkplug::protobuf::{Metric, MetricValue, Payload, Template};
use crate::journal::Checkpoints;
use crate::source::{Decoder, DecoderSettings};

pub const TARGET: Target = Target { name: "sparkplug", run, seeds };

const TOPICS: [&str; 6] = ["NBIRTH/n", "DBIRTH/n/d", "NDATA/n", "DDATA/n/d", "DDEATH/n/d", "NDEATH/n"];

static STREAM: LazyLock<DecoderSettings> =
    LazyLock::new(|| stream_with("format = 'sparkplug', rebirth = true"));

/// Decodes a session, and restarts the decoder from its checkpoints after each message, as a crash would.
fn run(mut input: &[u8]) {
    let mut stored = Checkpoints::new();
    while let [topic, len, rest @ ..] = input {
        let (payload, after) = rest.split_at(rest.len().min(usize::from(*len)));
        let saved = Vec::from_iter(stored.iter().map(|(key, value)| (key.as_str(), value.as_slice())));
        let mut decoder = Decoder::resume(STREAM.clone(), Duration::ZERO, &saved);
        let topic = TOPICS.get(usize::from(*topic) % TOPICS.len()).unwrap();
        decode(&mut decoder, &format!("spBv1.0/g/{topic}"), payload);
        stored.extend(decoder.take_unsaved());
        stored.retain(|_, value| !value.is_empty());
        input = after;
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let metrics = |is_birth: bool| {
        let metric = |name: &str, datatype: u32, value| Metric {
            name: if is_birth { name.into() } else { String::new() },
            alias: Some(datatype.into()),
            datatype: if is_birth { datatype } else { 0 },
            value: Some(value),
            ..Metric::default()
        };
        let members =
            Template { metrics: vec![metric("rpm", 2, MetricValue::Int(0xfffb))], is_definition: false };
        vec![
            metric("bdSeq", 4, MetricValue::Long(1)),
            metric("a/b", 9, MetricValue::Float(1.5)),
            metric("text", 12, MetricValue::Text("x".into())),
            metric("bits", 32, MetricValue::Bytes(b"\x03\0\0\0\xa0"[..].into())),
            metric("words", 33, MetricValue::Bytes(b"a\0b\0"[..].into())),
            metric("times", 34, MetricValue::Bytes(b"\x01\0\0\0\0\0\0\0"[..].into())),
            metric("motor", 19, MetricValue::Template(members.encode_to_vec().into())),
        ]
    };
    let mut session = Vec::new();
    for number in 0..TOPICS.len() as u8 {
        let seq = Some(number.into());
        let payload = Payload { timestamp: seq, seq, metrics: metrics(number < 2), ..Payload::default() }
            .encode_to_vec();
        session.extend([number, u8::try_from(payload.len()).unwrap()]);
        session.extend(payload);
    }
    vec![session]
}
