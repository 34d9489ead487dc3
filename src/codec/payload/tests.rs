//! Tests of the JSON payloads: each form, declared types, and malformed messages.

use proptest::prelude::*;

use super::*;
use crate::codec::Template;
use crate::model::{Batches, Precision};
use crate::testing::{lines, seeded};

const ROW: &str = r#"{"device":"root.d","timestamp":1,"measurements":["a","b"],"values":[1.5,"x"]}"#;
const BATCH: &str =
    r#"{"device":"root.d","timestamps":[2,3],"measurements":["a","b"],"values":[[20,null],[20.5,true]]}"#;
const TEMPLATE: &str = r#"{"device":"root.`e-1`","measurement":"`a.b`","timestamp":4,"value":1.0}"#;

/// Decodes a payload, and renders each point as an object of the default template.
fn decoded(payload: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
    let mut decoded = Decoded::default();
    decode(payload.as_ref(), &mut decoded).map(|()| lines(decoded.batches()))
}

/// Decodes a payload, and renders it as a sink of the `changes` format would send it on.
fn passed_on(payload: &str) -> Result<String, String> {
    let mut decoded = Decoded::default();
    decode(payload.as_bytes(), &mut decoded)?;
    let objects = decoded.each(Precision::Ms).map(|(batch, precision)| {
        let mut one = Batches::default();
        one.push(&batch);
        let message = String::from_utf8(Template::of_changes(precision).message(&one)).unwrap();
        message[1..message.len() - 1].to_owned()
    });
    Ok(format!("[{}]", Vec::from_iter(objects).join(",")))
}

const CHANGES: [&str; 9] = [
    r#"{"device":"root.d","measurement":"a","timestamp":1,"value":0.1,"op":"insert","type":"FLOAT","precision":"ns"}"#,
    r#"{"device":"root.d","measurement":"a","timestamp":1,"value":"0xca","op":"insert","type":"BLOB","precision":"us"}"#,
    r#"{"device":"root.d","measurement":"b","timestamp":1,"value":"null","op":"insert","type":"TEXT","precision":"us"}"#,
    r#"{"device":"root.d","measurement":"a","timestamp":2,"value":18446744073709551616,"op":"insert","type":"WHOLE","precision":"ms"}"#,
    r#"{"device":"root.*.d*","measurement":"**","timestamp":1,"value":null,"op":"delete","type":null,"precision":"ms","range":{"from":1,"to":2}}"#,
    r#"{"device":"root.k.t.`1`","measurement":"l","timestamp":3,"value":[9007199254740993],"op":"insert","type":"JSON","precision":"ms","key":{"id":1},"write_time":3000,"elements":["x"]}"#,
    r#"{"device":"root.k.t.`1`","measurement":"m","timestamp":3,"value":2,"op":"insert","type":"INT32","precision":"ms","key":{"id":1},"write_time":3000,"ttl":5,"element":"]"}"#,
    r#"{"device":"root.k.t.`1`","measurement":"v","timestamp":3,"value":null,"op":"delete","type":null,"precision":"ms","key":{"id":1},"write_time":3000}"#,
    r#"{"device":"root.k.t.`2`","measurement":"*","timestamp":3,"value":null,"op":"insert","type":null,"precision":"ms","key":{"id":2},"marks_row":true}"#,
];

#[test]
fn changes_survive_a_hop_with_their_types_units_and_details() {
    let message = format!("[{}]", CHANGES.join(","));
    assert_eq!(passed_on(&message).unwrap(), message);
    assert_eq!(passed_on(&message.replace("{\"id\":", "{\r\n\"id\":")).unwrap(), message);
    assert_eq!(decoded(&message).unwrap().len(), 5, "only plain values are points");
}

#[test]
fn the_keys_of_changes_mean_nothing_in_another_payload() {
    let foreign = TEMPLATE.replace('}', r#","type":"reading","key":[1],"op":7,"range":"far"}"#);
    assert_eq!(decoded(foreign).unwrap(), [TEMPLATE]);
}

#[test]
fn a_malformed_change_is_refused() {
    for (payload, expected) in [
        (CHANGES[0].replace("insert", "execute"), "`op` must be insert or delete"),
        (CHANGES[0].replace("ns", "s"), "`precision` must be ms, us or ns"),
        (CHANGES[0].replace("FLOAT", "REAL"), "its `type` is unknown"),
        (CHANGES[4].replace("delete", "insert"), "a wildcard cannot name"),
        (
            CHANGES[5].replace("[\"x\"]", &("[".repeat(99_999) + &"]".repeat(99_999))),
            "elements: nests at most 64",
        ),
    ] {
        let error = decoded(&payload).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

fn point(name: &str, time: i64, value: &str) -> String {
    format!(r#"{{"device":"root.d","measurement":"{name}","timestamp":{time},"value":{value}}}"#)
}

/// Decodes a row with one value, which may have a declared type.
fn one_value(data_type: Option<&str>, value: &str) -> Result<Vec<String>, String> {
    let types = data_type.map(|name| format!(r#","datatypes":["{name}"]"#)).unwrap_or_default();
    decoded(format!(r#"{{"device":"root.d","timestamp":1,"measurements":["a"],"values":[{value}]{types}}}"#))
}

#[test]
fn every_form_is_read_alone_and_in_a_list() {
    let row = [point("a", 1, "1.5"), point("b", 1, r#""x""#)];
    let batch = [point("a", 2, "20"), point("a", 3, "20.5"), point("b", 3, "true")];
    assert_eq!(decoded(ROW).unwrap(), row);
    assert_eq!(decoded(BATCH).unwrap(), batch);
    assert_eq!(decoded(TEMPLATE).unwrap(), [TEMPLATE]);
    let list = format!("\u{feff} [{ROW},\r\n{BATCH}, {TEMPLATE}, {TEMPLATE}]\n");
    assert_eq!(decoded(list).unwrap(), [&row[..], &batch, &[TEMPLATE.into(), TEMPLATE.into()]].concat());
    assert_eq!(decoded("[]").unwrap(), [""; 0]);
}

#[test]
fn an_undeclared_value_leaves_as_it_came() {
    for value in [
        "9007199254740993",
        "-9223372036854775808",
        "18446744073709551616",
        "-0",
        "0.1",
        r#""NaN""#,
        r#""12""#,
    ] {
        assert_eq!(one_value(None, value).unwrap(), [point("a", 1, value)]);
    }
}

#[test]
fn a_declared_type_decides() {
    for (data_type, value, expected) in [
        ("DOUBLE", "1", "1.0"),
        ("float", r#""0.1""#, "0.1"),
        ("FLOAT", r#""-Infinity""#, r#""-Infinity""#),
        ("INT64", r#""9223372036854775807""#, "9223372036854775807"),
        ("BOOLEAN", "0", "false"),
        ("TEXT", "12", r#""12""#),
        ("STRING", r#""'null'""#, r#""null""#),
        ("BLOB", r#""X'CAFE'""#, r#""0xcafe""#),
        ("DATE", r#""2026-01-31""#, r#""2026-01-31""#),
        ("BLOB", r#""0xCAFE""#, r#""0xcafe""#),
        ("TIMESTAMP", "1767225601000000000", "1767225601000000000"),
    ] {
        assert_eq!(one_value(Some(data_type), value).unwrap(), [point("a", 1, expected)]);
    }
    for (data_type, value) in [
        ("INT32", "2147483648"),
        ("INT64", "1.0"),
        ("FLOAT", "1e39"),
        ("DATE", r#""2026-02-30""#),
        ("BOOLEAN", "2"),
    ] {
        assert_eq!(
            one_value(Some(data_type), value),
            Err(format!("the value of a: does not fit the type {data_type}"))
        );
    }
}

#[test]
fn a_timestamp_s_fraction_is_cut_off_as_iotdb_does() {
    for stated in ["1586076045524.5", "1.5860760455249e12"] {
        assert_eq!(
            decoded(ROW.replace(":1,", &format!(":{stated},"))),
            decoded(ROW.replace(":1,", ":1586076045524,"))
        );
    }
    assert!(decoded(ROW.replace(":1,", ":1586076045524.5,")).is_ok());
}

#[test]
fn a_malformed_message_says_where_and_why() {
    for (payload, expected) in [
        ("hello".into(), "not one of the JSON payloads"),
        (ROW.replace("root.d", "sg.d"), "device: a path starts with `root`"),
        (ROW.replace(":1,", ":true,"), "a timestamp is a"),
        (ROW.replace("1.5,", ""), "2 measurements, but 1 values in a row"),
        (ROW.replace("1.5", "1e999"), "the value of a: the number is too large"),
        (BATCH.replace("[2,3]", "[2]"), "1 timestamps, but 2 rows of values"),
        (
            format!("[{ROW},{}]", ROW.replace("timestamp", "time")),
            "element 2: the object has its time under another key",
        ),
        (ROW.replace("1.5", &("[".repeat(100_000) + &"]".repeat(100_000))), "not a list or object"),
    ] {
        let error = decoded(&payload).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn whatever_a_cut_or_a_flipped_bit_leaves_is_refused_or_leaves_as_valid_json() {
    let whole = format!("[{ROW},{BATCH},{TEMPLATE},{},{}]", CHANGES[4], CHANGES[5]).into_bytes();
    for at in 0..whole.len() {
        assert!(decoded(&whole[..at]).is_err(), "cut at {at}");
        for bit in 0..8 {
            let mut flipped = whole.clone();
            flipped[at] ^= 1 << bit;
            for line in decoded(&flipped).unwrap_or_default() {
                assert!(serde_json::from_str::<serde_json::Value>(&line).is_ok(), "{line}");
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn the_template_survives_a_hop(text in ".{0,8}", whole in any::<i64>(), number in any::<f64>()) {
        let mut batches = Batches::default();
        let device = format!("root.{}", path::quote(&text));
        let mut writer = batches.begin(&device, ["a", "b", "c"], [whole].into_iter());
        for value in [Value::Text(text.into()), Value::Int64(whole), Value::Double(number)] {
            writer.values([Some(&value)].into_iter());
        }
        drop(writer);
        let sent = lines(&batches);
        prop_assert_eq!(decoded(format!("[{}]", sent.join(","))), Ok(sent));
    }
}
