//! Tests of Sparkplug's sessions and limits. The suite checks its bytes against an outside encoder.

use std::time::Duration;

use prost::Message as _;

use super::devices::packed;
use super::*;
use crate::codec::stream::sparkplug::protobuf::{Metric, MetricValue, Payload, Template};

const INT32: u32 = 3;

fn declared(name: &str, alias: u64, number: u32) -> Metric {
    Metric { name: name.into(), datatype: INT32, ..aliased(alias, number) }
}

fn aliased(alias: u64, number: u32) -> Metric {
    Metric { alias: Some(alias), value: Some(MetricValue::Int(number)), ..Metric::default() }
}

fn bd_seq(number: u64) -> Metric {
    Metric { name: "bdSeq".into(), datatype: 4, value: Some(MetricValue::Long(number)), ..Metric::default() }
}

fn template(name: &str, metrics: Vec<Metric>) -> Metric {
    let value =
        Some(MetricValue::Template(Template { metrics, is_definition: false }.encode_to_vec().into()));
    Metric { name: name.into(), datatype: 19, value, ..Metric::default() }
}

/// Encodes a payload, whose time is 100 more than its `seq`.
fn payload(seq: u64, metrics: Vec<Metric>) -> Vec<u8> {
    Payload { timestamp: Some(100 + seq), seq: Some(seq % 256), metrics, ..Payload::default() }
        .encode_to_vec()
}

impl Rig {
    /// Sends a message of the edge node `n` in the group `g`, and returns its points without their `root.s.g.n`.
    fn send(&mut self, kind_and_device: &str, seq: u64, metrics: Vec<Metric>) -> Result<String, String> {
        let (kind, device) =
            kind_and_device.split_at(kind_and_device.find('/').unwrap_or(kind_and_device.len()));
        let points = self.take(&format!("spBv1.0/g/{kind}/n{device}"), payload(seq, metrics))?;
        Ok(points.join(" ").replace("root.s.g.n.", ""))
    }
}

fn born() -> Rig {
    let mut rig = Rig::created("", "FORMAT = 'sparkplug', REBIRTH = true");
    assert_eq!(
        rig.send("NBIRTH", 0, vec![bd_seq(4), declared("a/b/c", 1, 5)]).unwrap(),
        "online@7=true a.b.c@100=5"
    );
    assert_eq!(rig.send("DBIRTH/d", 1, vec![declared("t", 2, 6)]).unwrap(), "d.online@7=true d.t@101=6");
    rig
}

#[test]
fn a_death_counts_only_with_the_bd_seq_of_its_birth_and_takes_the_devices_along() {
    let mut rig = born();
    assert_eq!(rig.send("NDEATH", 0, vec![bd_seq(3)]).unwrap(), "");
    assert_eq!(rig.count(Warning::UnmatchedDeath), 1);
    assert_eq!(rig.send("DDATA/d", 2, vec![aliased(2, 7)]).unwrap(), "d.t@102=7");
    assert_eq!(rig.send("NDEATH", 0, vec![bd_seq(4)]).unwrap(), "online@8=false d.online@8=false");
    assert!(rig.send("DDATA/d", 3, vec![aliased(2, 7)]).unwrap_err().contains("the alias 2 is unknown"));
    assert_eq!(born().send("DDEATH/d", 2, vec![]).unwrap(), "d.online@8=false");
}

#[test]
fn a_birth_voids_the_old_aliases_and_only_a_new_connection_ends_the_devices() {
    for (number, deaths) in [(4, ""), (5, "d.online@8=false ")] {
        let mut rig = born();
        let points = rig.send("NBIRTH", 256, vec![bd_seq(number), declared("other", 1, 0)]).unwrap();
        assert_eq!(points, format!("{deaths}online@8=true other@356=0"));
        assert_eq!(rig.send("NDATA", 257, vec![aliased(1, 9)]).unwrap(), "other@357=9");
        assert!(rig.send("DDATA/d", 258, vec![aliased(2, 7)]).is_err());
        // A broker repeats this after a crash, when the alias meant another metric.
        rig.delivery = Delivery::Repeated;
        assert!(rig.send("NDATA", 9, vec![aliased(1, 9)]).unwrap_err().contains("older than the birth"));
    }
}

#[test]
fn a_devices_later_birth_does_not_explain_a_repeat_and_is_reported_for_a_resend() {
    let mut rig = born();
    rig.send("DDATA/d", 2, vec![aliased(2, 7)]).unwrap();
    rig.send("DBIRTH/d", 3, vec![declared("other", 2, 0)]).unwrap();
    assert!(rig.send("DDATA/d", 2, vec![aliased(2, 7)]).unwrap_err().contains("older than the birth"));
    rig.delivery = Delivery::Resent;
    assert_eq!(rig.send("DDATA/d", 4, vec![aliased(2, 7)]).unwrap(), "d.other@104=7");
    assert_eq!(rig.count(Warning::LaterBirth), 0);
    assert_eq!(rig.send("DDATA/d", 2, vec![aliased(2, 7)]).unwrap(), "d.other@102=7");
    assert_eq!(rig.count(Warning::LaterBirth), 1);
}

#[test]
fn a_clock_that_steps_back_hides_no_hole_and_costs_no_data() {
    let mut rig = born();
    for seq in [5, 6] {
        let early = Payload {
            timestamp: Some(seq),
            seq: Some(seq),
            metrics: vec![aliased(1, 0)],
            ..Payload::default()
        };
        assert_eq!(rig.take("spBv1.0/g/NDATA/n", early.encode_to_vec()).unwrap().len(), 1);
    }
    assert_eq!(rig.warnings.get(Warning::SequenceGap), Some((1, "3 messages before seq 5")));
}

#[test]
fn a_folder_with_a_devices_name_is_reported() {
    let mut rig = born();
    assert_eq!(rig.count(Warning::MergedSeries), 0);
    assert_eq!(rig.send("NDATA", 2, vec![declared("d/t", 9, 0)]).unwrap(), "d.t@102=0");
    assert_eq!(rig.count(Warning::MergedSeries), 1);
}

#[test]
fn nodes_without_a_birth_make_room_for_births() {
    let mut rig = born();
    for number in 0..5000 {
        let topic = format!("spBv1.0/g/NDATA/{number:0>4000}");
        assert!(rig.take(&topic, payload(1, vec![aliased(1, 0)])).unwrap_err().contains("is unknown"));
    }
    rig.send("DBIRTH/e", 2, (0..9).map(|alias| declared(&format!("{alias:0>2000}"), alias, 0)).collect())
        .unwrap();
    assert_eq!(rig.send("DDATA/d", 3, vec![aliased(2, 7)]).unwrap(), "d.t@103=7");
}

#[test]
fn a_hole_in_seq_is_a_gap_and_neither_a_wrap_nor_a_repeat_is() {
    let mut rig = born();
    for seq in (2..300).chain(290..301) {
        rig.send("NDATA", seq, vec![aliased(1, 0)]).unwrap();
    }
    assert_eq!((rig.count(Warning::SequenceGap), rig.decoder.take_commands().len()), (0, 0));
    rig.send("NDATA", 304, vec![aliased(1, 0)]).unwrap();
    assert_eq!(rig.warnings.get(Warning::SequenceGap), Some((1, "3 messages before seq 48")));
    assert_eq!(rig.decoder.take_commands().len(), 1);
}

#[test]
fn a_node_is_asked_for_a_rebirth_at_a_limited_rate_and_only_if_that_is_set() {
    for (option, expected) in [("true", 2), ("false", 0)] {
        let mut rig = Rig::created("", &format!("FORMAT = 'sparkplug', REBIRTH = {option}"));
        for second in 0..15 {
            rig.arrival = second * 1_000_000;
            rig.take("site/spBv1.0/g/NDATA/n", payload(second as u64, vec![aliased(1, 0)])).unwrap_err();
        }
        let topics = Vec::from_iter(rig.decoder.take_commands().into_iter().map(|command| command.topic));
        assert_eq!(topics, vec!["site/spBv1.0/g/NCMD/n"; expected]);
    }
}

#[test]
fn what_is_stored_follows_what_changed_and_restores_the_session() {
    let mut rig = born();
    let mut stored = rig.decoder.take_unsaved();
    rig.send("NDATA", 2, vec![aliased(1, 0)]).unwrap();
    let changed = rig.decoder.take_unsaved();
    assert_eq!(Vec::from_iter(changed.keys()), ["/sparkplug-1/g/n"]);
    stored.extend(changed);
    // These bytes are a stored format.
    assert_eq!(stored["/sparkplug-1/g/n"], [1, 4, 1, 2, 102, 100]);
    assert_eq!(stored["/sparkplug-1/g/n/d"], [101, 1, 1, b't', 1, 2, 3]);
    let stream = StreamDefinition {
        stream: Stream { encoding: Encoding::Sparkplug, ..stream("", false) },
        ..StreamDefinition::default()
    };
    let settings = DecoderSettings { precision: Precision::Ms, stream: Some(stream.into()), max_len: 1000 };
    let saved = Vec::from_iter(stored.iter().map(|(key, value)| (key.as_str(), value.as_slice())));
    let mut rig = Rig::new(Decoder::resume(settings, Duration::ZERO, &saved));
    assert_eq!(rig.send("DDATA/d", 4, vec![aliased(2, u32::MAX)]).unwrap(), "d.t@104=-1");
    assert_eq!(rig.count(Warning::SequenceGap), 1);
    rig.send("NDEATH", 0, vec![bd_seq(4)]).unwrap();
    assert_eq!(rig.decoder.take_unsaved(), stored.into_keys().map(|key| (key, Vec::new())).collect());
}

#[test]
fn an_alias_that_is_in_doubt_is_not_guessed_at() {
    let mut rig = born();
    let as_float = Metric { value: Some(MetricValue::Float(1.0)), ..aliased(1, 0) };
    assert!(rig.send("NDATA", 2, vec![as_float]).unwrap_err().contains("another type than its birth"));
    assert!(rig.send("NDATA", 3, vec![aliased(2, 0)]).is_err(), "that alias is the device's");
    rig.send("DBIRTH/d", 4, vec![declared("x", 0, 0), declared("y", 0, 0)]).unwrap();
    assert!(rig.send("DDATA/d", 5, vec![aliased(0, 1)]).is_err());
}

#[test]
fn commands_and_states_make_no_points_and_other_topics_are_refused() {
    let mut rig = born();
    for topic in ["spBv1.0/g/NCMD/n", "spBv1.0/g/DCMD/n/d", "spBv1.0/STATE/scada", "STATE/scada"] {
        assert_eq!(rig.take(topic, "{\"online\": true}"), Ok(Vec::new()));
    }
    for topic in
        ["other", "spBv1.0/g/NDATA/n/d", "spBv1.0/g/DDATA/n", "spBv1.0/g/DDATA/n/d/e", "spBv1.0/g/NEWS/n"]
    {
        assert!(rig.take(topic, payload(2, vec![])).unwrap_err().contains("is not of the form"), "{topic}");
    }
}

#[test]
fn nesting_and_size_are_limited() {
    let mut rig = born();
    let nested = (0..40).fold(declared("x", 9, 0), |inner, _| template("t", vec![inner]));
    assert!(rig.send("NDATA", 2, vec![nested]).unwrap_err().contains("nests at most 32 deep"));
    assert!(
        rig.take("spBv1.0/g/NDATA/n", b"\x12\x00".repeat(4 << 20))
            .unwrap_err()
            .contains("at most 100000 fields")
    );
    let bits = [&u32::MAX.to_le_bytes()[..], &[0; 8]].concat();
    let truths = Metric {
        name: "b".into(),
        datatype: 32,
        value: Some(MetricValue::Bytes(bits.into())),
        ..Metric::default()
    };
    assert!(rig.send("NDATA", 3, vec![truths]).unwrap_err().contains("at most 1000000 values"));
    // One long name, which a short alias calls up many times.
    rig.send("DBIRTH/d", 4, vec![declared(&"x".repeat(4000), 2, 0)]).unwrap();
    let many = (0..50_000).map(|_| aliased(2, 0)).collect();
    assert!(rig.send("DDATA/d", 5, many).unwrap_err().contains("at most 1000000 values"));
    let body = packed("zlib", &vec![0; 17 << 20]).into();
    let bomb = Payload { uuid: "SPBV1.0_COMPRESSED".into(), body, ..Payload::default() }.encode_to_vec();
    assert!(rig.take("spBv1.0/g/NDATA/n", bomb).unwrap_err().contains("unpacks to more than"));
    let large = || (0..1000).map(|alias| declared(&format!("{alias:0>2000}"), alias, 0)).collect();
    let refusal = (6..20).find_map(|seq| rig.send(&format!("DBIRTH/d{seq}"), seq, large()).err());
    assert!(refusal.unwrap().contains("births take 16 MiB"));
}
