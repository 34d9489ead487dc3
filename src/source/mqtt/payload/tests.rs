use proptest::prelude::*;

use super::*;
use crate::testing::{lines, seeded};

const ROW: &str = r#"{"device":"root.d","timestamp":1,"measurements":["a","b"],"values":[1.5,"x"]}"#;
const BATCH: &str =
    r#"{"device":"root.d","timestamps":[2,3],"measurements":["a","b"],"values":[[20,null],[20.5,true]]}"#;
const TEMPLATE: &str = r#"{"device":"root.`e-1`","measurement":"`a.b`","timestamp":4,"value":1.0}"#;

fn decoded(payload: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
    let mut batches = Batches::default();
    decode(payload.as_ref(), &mut batches).map(|()| lines(&batches))
}

fn point(name: &str, time: i64, value: &str) -> String {
    format!(r#"{{"device":"root.d","measurement":"{name}","timestamp":{time},"value":{value}}}"#)
}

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
        ("STRING", r#""null""#, r#""null""#),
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
fn a_malformed_message_says_where_and_why() {
    for (payload, expected) in [
        ("hello".into(), "not one of the JSON payloads"),
        (ROW.replace("root.d", "sg.d"), "device: a path starts with `root`"),
        (ROW.replace(":1,", ":1.5,"), "a timestamp is a whole number"),
        (ROW.replace("1.5,", ""), "2 measurements, but 1 values in a row"),
        (ROW.replace("1.5", "1e999"), "the value of a: the number is too large"),
        (BATCH.replace("[2,3]", "[2]"), "1 timestamps, but 2 rows of values"),
        (format!("[{ROW},{}]", ROW.replace("timestamp", "time")), "element 2: expected `timestamp`"),
        (ROW.replace("1.5", &("[".repeat(100_000) + &"]".repeat(100_000))), "not a list or object"),
    ] {
        let error = decoded(&payload).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn whatever_a_cut_or_a_flipped_bit_leaves_is_refused_or_leaves_as_valid_json() {
    let whole = format!("[{ROW},{BATCH},{TEMPLATE}]").into_bytes();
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
