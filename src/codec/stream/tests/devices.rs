//! Tests of what devices send: names from topics and fields, clocks, lists, bare values, lines and packed payloads.

use std::io::Write;

use proptest::prelude::*;

use super::*;
use crate::model::path;
use crate::testing::seeded;

/// Asserts the points that one message gives, without their `root.s.`.
#[track_caller]
fn assert_gives(rig: &mut Rig, topic: &str, payload: &str, expected: &[&str]) {
    let expected = Vec::from_iter(expected.iter().map(|point| format!("root.s.{point}")));
    assert_eq!(rig.take(topic, payload), Ok(expected), "{payload}");
}

#[track_caller]
fn assert_refuses(rig: &mut Rig, payload: impl AsRef<[u8]>, expected: &str) {
    let reason = rig.take("t", payload).unwrap_err();
    assert!(reason.contains(expected), "{reason}");
}

#[test]
fn a_key_is_a_list_of_expressions_over_fields_and_the_topic() {
    let payload = r#"{"ids": {"dev": "Pump 1"}, "list": [5, 6], "v": 1}"#;
    let [in_ids, list] = [".ids.dev@7=Pump 1", ".list@7=[5,6]"];
    for (key, device, others) in [
        ("topic(2), topic(-1)", "b.c", vec![list, ".v@7=1", in_ids]),
        ("meta(topic)", "`a/b/c`", vec![list, ".v@7=1", in_ids]),
        ("topic(2, -1)", "`b/c`", vec![list, ".v@7=1", in_ids]),
        ("ids.dev", "`Pump 1`", vec![list, ".v@7=1"]),
        ("IDS->dev, list[-1]", "`Pump 1`.`6`", vec![".list@7=[5,null]", ".v@7=1"]),
        ("''site'', lower(ids.dev)", "site.`pump 1`", vec![list, ".v@7=1", in_ids]),
    ] {
        let expected = Vec::from_iter(others.iter().map(|point| format!("root.s.{device}{point}")));
        assert_eq!(Rig::created("", &format!("KEY = '{key}'")).take("a/b/c", payload), Ok(expected), "{key}");
    }
}

#[test]
fn a_top_level_field_with_the_very_name_wins() {
    for name in ["a.b", "a-b", "a,b", "a b", "@id", "topic(1)", "end", "42"] {
        let payload = json!({ name: "own", "a": { "b": null }, "v": 1 }).to_string();
        assert_gives(&mut Rig::created("", &format!("KEY = '{name}'")), "t", &payload, &["own.v@7=1"]);
        let mut typed = Rig::created(&format!("`{name}` string, v bigint"), &format!("KEY = '{name}'"));
        assert_gives(&mut typed, "t", &payload, &["own.v@7=1"]);
    }
}

#[test]
fn a_missing_member_of_the_key_is_reported_and_shifts_no_other() {
    let mut rig = Rig::created("", "KEY = 'site, id, topic(9)'");
    assert_gives(&mut rig, "t", r#"{"id": "x", "v": 1}"#, &["null.x.v@7=1"]);
    assert_gives(&mut rig, "t", r#"{"site": "x", "v": 1}"#, &["x.v@7=1"]);
    assert_eq!(rig.count(Warning::MissingKey), 2);
    let mut typed =
        Rig::created("rows array(struct(ids struct(n bigint), v float))", "UNNEST = 'rows', KEY = 'ids.n'");
    assert_refuses(
        &mut typed,
        r#"{"rows": [{"ids": {"n": "x"}, "v": 1}]}"#,
        "field rows.0.ids.n: a text that does not fit",
    );
}

#[test]
fn a_kafka_record_is_named_by_its_key_and_the_dotted_parts_of_its_topic() {
    let mut rig = Rig::created("", "TYPE = 'kafka', KEY = 'topic(-1), meta(key)'");
    for (key, node) in [(&b"m-1"[..], "`m-1`"), (b"\x00\xff", "0x00ff")] {
        let message =
            Message { topic: "plant.hall2", key: Some(key), arrival: 7000, payload: br#"{"v": 1}"# };
        assert_eq!(rig.take_message(&message).unwrap(), [format!("root.s.hall2.{node}.v@7=1")]);
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn whatever_a_device_sends_stays_one_node(id in "[a1.`*/, é\"\n]{0,6}", name in "[a1.`*/ é]{1,6}") {
        let mut rig = Rig::created("", "KEY = 'id', MEASUREMENT = 'name', VALUE = 'v'");
        let points = rig.take("t", json!({ "id": id, "name": name, "v": 1 }).to_string()).unwrap();
        let nodes = Vec::from_iter(path::split(points[0].strip_suffix("@7=1").unwrap()).map(path::unquote));
        prop_assert_eq!(nodes, ["root", "s", &id, &name]);
    }
}

#[test]
fn each_element_of_a_list_is_a_row_that_sees_the_fields_around_it() {
    let payload =
        r#"{"gw": "g", "t": 1, "data": {"tags": [{"id": "a.b", "v": 1.5, "t": 5}, {"id": "c", "v": "x"}]}}"#;
    let typed = "gw string, t datetime, data struct(tags array(struct(id string, v string, t datetime)))";
    for (fields, name) in [("", "id"), ("", "data.tags.id"), (typed, "id")] {
        let options =
            format!("UNNEST = 'data.tags', KEY = 'gw', MEASUREMENT = '{name}', VALUE = 'v', TIMESTAMP = 't'");
        assert_gives(&mut Rig::created(fields, &options), "t", payload, &["g.`a.b`@5=1.5", "g.c@1=x"]);
    }
    let mut rig = Rig::created("", "UNNEST = 'rows', TIMESTAMP = 't'");
    assert_gives(
        &mut rig,
        "t",
        r#"{"bat": 3, "rows": [{"t": 1, "v": 2}, {"t": 2, "bat": 4}]}"#,
        &["v@1=2", "bat@1=3", "bat@2=4"],
    );
    assert_gives(&mut rig, "t", r#"{"rows": {"t": 1, "v": 2}}"#, &["v@1=2"]);
    assert_gives(&mut rig, "t", r#"{"rows": []}"#, &[]);
    assert_refuses(&mut rig, r#"{"t": 1}"#, "field rows: UNNEST finds no list");
    assert_refuses(
        &mut rig,
        r#"{"rows": [{"t": 1}, {}]}"#,
        "element 2 of rows: field t: the row's time is missing",
    );
    assert_gives(&mut Rig::created("", "UNNEST = 'mm'"), "t", r#"{"mm": [3, 4]}"#, &["mm@7=3", "mm@8=4"]);
    let around = Vec::from_iter((0..2000).map(|number| format!("\"f{number}\": 0"))).join(",");
    assert_refuses(
        &mut rig,
        format!(r#"{{"t": 1, {around}, "rows": [{}{{}}]}}"#, "{},".repeat(1000)),
        "at most 1000000 values",
    );
}

#[test]
fn value_makes_one_point_or_those_of_an_object() {
    let mut rig = Rig::created("", "UNNEST = 'tags', MEASUREMENT = 'name', VALUE = 'value'");
    let payload = r#"{"tags": [{"name": "a", "value": 1}, {"name": "b", "error": 3}, {"name": "c", "value": {"x": 2}}, {"name": "a", "value": 4}]}"#;
    assert_gives(&mut rig, "t", payload, &["a@7=1", "c.x@7=2", "a@8=4"]);
    assert_eq!(rig.warnings.get(Warning::MissingValue), Some((1, "root.s.b")));
    assert_refuses(&mut rig, r#"{"tags": [{"value": 1}]}"#, "the MEASUREMENT, name, is missing");
    let mut inner = Rig::created("", "VALUE = 'data', TIMESTAMP = 'data.ts'");
    assert_gives(&mut inner, "t", r#"{"rssi": 1, "data": {"ts": 5, "level": 2}}"#, &["level@5=2"]);
    let mut computed = Rig::created("", "VALUE = 'CASE WHEN q THEN v / 10 END'");
    assert_gives(&mut computed, "t", r#"[{"q": true, "v": 25}, {"q": false, "v": 0}]"#, &["value@7=2.5"]);
    assert_refuses(&mut computed, r#"{"q": true, "v": "high"}"#, "expected a number");
    assert_eq!(computed.count(Warning::MissingValue), 0);
}

#[test]
fn a_computed_value_that_lacks_a_field_is_reported_unless_coalesce_expects_that() {
    for (value, reports) in [("tmp / 10", 1), ("CASE WHEN q THEN temp END", 1), ("coalesce(tmp, NULL)", 0)] {
        let mut rig = Rig::created("", &format!("VALUE = '{value}'"));
        assert_gives(&mut rig, "t", r#"{"temp": 215}"#, &[]);
        assert_eq!(rig.count(Warning::MissingValue), reports, "{value}");
    }
}

#[test]
fn elements_that_overwrite_each_other_are_reported() {
    let mut rig = Rig::created("", "UNNEST = 'list', TIMESTAMP = 't'");
    rig.take("t", r#"{"t": 1, "around": 1, "list": [{"a": 1}, {"b": 2}, {"a": 3, "t": 2}]}"#).unwrap();
    assert_eq!(rig.count(Warning::MergedSeries), 0);
    rig.take("t", r#"{"t": 3, "list": [1, 2, 3]}"#).unwrap();
    assert_eq!(rig.warnings.get(Warning::MergedSeries), Some((2, "root.s.list")));
}

#[test]
fn a_long_name_around_a_list_counts_for_each_element() {
    let payload = json!({ "k".repeat(100_000): 1, "list": vec![json!({}); 1000] }).to_string();
    assert_refuses(&mut Rig::created("", "UNNEST = 'list', VALUE = 'v'"), payload, "at most 1000000 values");
}

#[test]
fn an_object_without_a_name_costs_no_other_value() {
    let mut rig = Rig::created("", "FORMAT = 'json'");
    assert_gives(&mut rig, "t", r#"{"": {"v": 1, "w": 3}, "v": 2}"#, &["v@7=2", "w@7=3"]);
    assert_eq!(rig.count(Warning::Misfit), 1);
}

#[test]
fn a_key_with_a_hyphen_is_a_name_and_no_difference() {
    let mut rig = Rig::created("", "KEY = 'device-id', VALUE = 'v'");
    assert_gives(&mut rig, "t", r#"{"device": 5, "id": 2, "v": 1}"#, &["value@7=1"]);
    assert_eq!(rig.count(Warning::MissingKey), 1);
}

#[test]
fn a_number_is_read_in_its_unit_with_its_fraction() {
    for (options, sent, expected) in [
        ("TIMESTAMP_UNIT = 's'", "1767225600", 1_767_225_600_000_i64),
        ("TIMESTAMP_UNIT = 'S'", "\"1767225630\"", 1_767_225_630_000),
        ("TIMESTAMP_UNIT = 's'", "1767225600.29", 1_767_225_600_290),
        ("TIMESTAMP_UNIT = 's'", "1.76722560025e9", 1_767_225_600_250),
        ("TIMESTAMP_UNIT = 's'", "-1.5", -1500),
        ("TIMESTAMP_UNIT = 'ns'", "1767225600123456789", 1_767_225_600_123),
        ("TIMESTAMP_UNIT = 'ms', PRECISION = 'us'", "1767225600000.5", 1_767_225_600_000_500),
        ("TIMESTAMP_UNIT = 's', PRECISION = 'ns'", "1767225600.123456789", 1_767_225_600_123_456_789),
    ] {
        for fields in ["", "p struct(ts datetime), v bigint"] {
            let mut rig = Rig::created(fields, &format!("TIMESTAMP = 'p.ts', {options}"));
            assert_gives(
                &mut rig,
                "t",
                &format!(r#"{{"p": {{"ts": {sent}}}, "v": 1}}"#),
                &[&format!("v@{expected}=1")],
            );
        }
    }
    let mut rig = Rig::created("", "TIMESTAMP = 't', TIMESTAMP_UNIT = 's', PRECISION = 'ns'");
    assert_refuses(&mut rig, r#"{"t": 1767225600000}"#, "too large for a timestamp");
}

#[test]
fn rows_that_the_precision_cannot_tell_apart_are_reported() {
    let mut rig = Rig::created("", "FORMAT = 'line'");
    rig.take("t", "a v=1 1767225600000000000\nb v=1 1767225600000100000\na v=1 1767225600000000000").unwrap();
    assert_eq!(rig.count(Warning::RoundedTime), 0);
    rig.take("t", "a v=2 1767225600000200000").unwrap();
    assert_eq!(rig.count(Warning::RoundedTime), 1);
}

#[test]
fn a_local_time_follows_its_zone_through_daylight_saving() {
    let at = |text: &str| text.parse::<jiff::Timestamp>().unwrap();
    for (zone, sent, arrival, expected, is_guessed) in [
        ("America/Chicago", "2025-12-31T18:00:00", "2026-01-01T00:00:00Z", "2026-01-01T00:00:00Z", false),
        ("europe/berlin", "2026-07-01 12:00:00", "2026-07-01T10:00:00Z", "2026-07-01T10:00:00Z", false),
        ("Europe/Berlin", "2026-07-01T12:00:00-01:00", "2026-07-01T13:00:00Z", "2026-07-01T13:00:00Z", false),
        ("+05:30", "2026-07-01T12:00:00", "2026-07-01T06:30:00Z", "2026-07-01T06:30:00Z", false),
        // Half past two comes twice in that night, and not at all in the last.
        ("Europe/Berlin", "2026-10-25T02:30:00", "2026-10-25T00:30:02Z", "2026-10-25T00:30:00Z", false),
        ("Europe/Berlin", "2026-10-25T02:30:00", "2026-10-25T01:30:02Z", "2026-10-25T01:30:00Z", false),
        ("Europe/Berlin", "2026-10-25T02:30:00", "2026-10-25T09:00:00Z", "2026-10-25T01:30:00Z", true),
        ("Europe/Berlin", "2026-03-29T02:30:00", "2026-03-29T09:00:00Z", "2026-03-29T01:30:00Z", true),
    ] {
        let mut rig = Rig::created("", &format!("TIMESTAMP = 't', TIMEZONE = '{zone}'"));
        rig.arrival = at(arrival).as_microsecond();
        let point = format!("v@{}=1", at(expected).as_millisecond());
        assert_gives(&mut rig, "t", &json!({ "t": sent, "v": 1 }).to_string(), &[&point]);
        assert_eq!(rig.count(Warning::AmbiguousTime), u64::from(is_guessed), "{sent} at {arrival}");
        assert_eq!(rig.count(Warning::UnsetClock), 0);
    }
    let mut rig = Rig::created("", "TIMESTAMP = 't', TIMEZONE = 'Europe/Berlin'");
    assert_gives(&mut rig, "t", r#"{"t": "1970-01-01T00:05:11", "v": 1}"#, &["v@-3289000=1"]);
    assert_eq!(rig.count(Warning::UnsetClock), 1);
    let mut rig = Rig::created(
        "",
        r#"TIMESTAMP = 't', TIMEZONE = 'Asia/Tokyo', TIMESTAMP_FORMAT = "yyyy-MM-dd'T'HH:mm'Z'""#,
    );
    assert_gives(&mut rig, "t", r#"{"t": "2026-01-01T00:00Z", "v": 1}"#, &["v@1767225600000=1"]);
    assert!(parse_zone("Berlin").unwrap_err().contains("such as Europe/Berlin"));
    assert!(parse_zone("America/Chicaco").unwrap_err().contains("such as America/Chicago"));
}

#[test]
fn a_bare_value_is_a_number_a_truth_or_a_text() {
    for (sent, expected) in [
        ("229.4", Some("229.4")),
        ("\u{feff} -12\r\n\0", Some("-12")),
        ("+05.5", Some("5.5")),
        ("007", Some("007")),
        ("ON", Some("true")),
        ("no", Some("false")),
        ("\"on\"", Some("on")),
        ("21,5", Some("21,5")),
        ("nan", None),
        ("null", None),
    ] {
        let mut rig = Rig::created("", "FORMAT = 'value', KEY = 'topic(2)', MEASUREMENT = 'topic(-1)'");
        let expected = Vec::from_iter(expected.map(|value| format!("root.s.hall.volts@7={value}")));
        assert_eq!(rig.take("grid/hall/volts", sent).unwrap(), expected, "{sent}");
        assert_eq!(rig.count(Warning::BareNotANumber), u64::from(sent == "nan"));
    }
    assert_gives(&mut Rig::created("", "FORMAT = 'value'"), "t", "5", &["value@7=5"]);
    assert_gives(&mut Rig::created("state string", "FORMAT = 'value'"), "t", "on", &["state@7=on"]);
    assert_gives(
        &mut Rig::created("n float", "FORMAT = 'value', MEASUREMENT = 'topic(1)'"),
        "t",
        "5",
        &["t@7=5.0"],
    );
    assert_refuses(&mut Rig::created("", "KEY = 'id'"), "229.4", "FORMAT = \"value\" takes a bare value");
}

#[test]
fn values_or_lines_that_fall_into_one_series_are_reported() {
    let mut values = Rig::created("", "FORMAT = 'value', KEY = 'topic(2)', MEASUREMENT = 'topic(-1)'");
    let mut lines = Rig::created("", "FORMAT = 'line'");
    for (topic, line, merges) in
        [("a/b/0/w", "m,a=x v=1", 0), ("a/b/0/w", "m,a=x v=1", 0), ("a/b/1/w", "m,b=x v=1", 1)]
    {
        values.take(topic, "1").unwrap();
        lines.take(topic, line).unwrap();
        assert_eq!([values.count(Warning::MergedSeries), lines.count(Warning::MergedSeries)], [merges; 2]);
    }
}

#[test]
fn a_line_s_device_is_its_name_and_its_tags_in_the_order_of_their_keys() {
    let mut rig = Rig::created("", "FORMAT = 'line'");
    let lines = "\u{feff}# a comment\r\nair,site=a.b,hall=2 t=1,n=2i,u=18446744073709551615u,ok=F,s=\"x \\\"y\\\"\" 5000000\r\n\r\nair t=3 \r\n";
    let tagged = ["t@5=1.0", "n@5=2", "u@5=18446744073709551615", "ok@5=false", "s@5=x \"y\""]
        .map(|point| format!("air.`2`.`a.b`.{point}"));
    assert_gives(
        &mut rig,
        "t",
        lines,
        &Vec::from_iter(tagged.iter().map(String::as_str).chain(["air.t@7=3.0"])),
    );
    assert_refuses(&mut rig, "air t=1\nair t=", "line 2: not line protocol");
    assert_refuses(&mut rig, "air,a=1,a=2 t=1", "the tag a is there twice");
    assert_refuses(&mut rig, format!("air s=\"{}\"", "\\\\".repeat(1 << 20)), "a line has at most 1 MiB");
    assert_eq!(rig.count(Warning::TimeUnit), 0);
    rig.take("t", "air t=1 1767225600").unwrap();
    assert_eq!(rig.count(Warning::TimeUnit), 1);
    let mut in_seconds = Rig::created("", "FORMAT = 'line', TIMESTAMP_UNIT = 's', KEY = 'topic(1)'");
    assert_gives(&mut in_seconds, "site", "air t=1 1767225600", &["site.air.t@1767225600000=1.0"]);
}

pub(super) fn packed(compression: &str, bytes: &[u8]) -> Vec<u8> {
    let level = flate2::Compression::fast();
    let mut out = Vec::new();
    match compression {
        "gzip" => flate2::write::GzEncoder::new(&mut out, level).write_all(bytes).unwrap(),
        "zlib" => flate2::write::ZlibEncoder::new(&mut out, level).write_all(bytes).unwrap(),
        _ => out = zstd::encode_all(bytes, 1).unwrap(),
    }
    out
}

#[test]
fn a_packed_payload_is_read_up_to_max_message_size() {
    for name in ["gzip", "zlib", "zstd"] {
        let mut rig = Rig::created("", &format!("DECOMPRESSION = '{name}'"));
        let payload = packed(name, br#"{"t": 1.5}"#);
        assert_eq!(rig.take("t", &payload).unwrap(), ["root.s.t@7=1.5"]);
        assert_refuses(&mut rig, &payload[..payload.len() - 3], &format!("not {name}"));
        assert_refuses(&mut rig, "{}", &format!("not {name}"));
        assert_refuses(
            &mut rig,
            packed(name, &vec![b' '; 17 << 20]),
            "unpacks to more than max_message_size",
        );
        assert_refuses(
            &mut Rig::created("", "KEY = 'id'"),
            payload,
            &format!("set DECOMPRESSION = \"{name}\""),
        );
    }
}

#[test]
fn confluent_s_framing_is_read_where_it_is_named() {
    let mut rig = Rig::created("n bigint", "FORMAT = 'avro', FRAMING = 'confluent'");
    assert_eq!(rig.take("t", [0, 0, 0, 1, 44, 6]).unwrap(), ["root.s.n@7=3"]);
    assert_eq!(rig.take("t", [0, 0, 0, 1, 45, 6]).unwrap(), ["root.s.n@8=3"]);
    assert_eq!(rig.warnings.get(Warning::OtherSchema), Some((1, "the ids 300 and 301")));
    assert_refuses(&mut rig, [6], "not in Confluent's framing");
    assert_refuses(
        &mut Rig::created("n bigint", "FORMAT = 'avro'"),
        [0, 0, 0, 1, 44, 6],
        "FRAMING = \"confluent\"",
    );
}
