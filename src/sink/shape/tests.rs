use proptest::prelude::*;
use serde_json::{Value as Json, json};

use super::*;
use crate::codec::Template;
use crate::model::{Alert, Batches, Value, path};
use crate::testing::seeded;

fn shape(format: MessageFormat, keys: &[(&str, &str)]) -> Result<Shape, String> {
    let table = keys.iter().map(|(key, text)| ((*key).into(), (*text).into())).collect();
    Shape::read_with(table, format, |shape, _| Ok(shape)).map_err(|invalid| invalid.to_string())
}

/// Returns the payloads for an array of objects, and the example of a missing value.
fn payloads(shape: &Shape, objects: &[u8], max_len: usize) -> (Vec<String>, Option<String>) {
    let message = Message::from_dead_letter(objects, Encoder::default()).unwrap();
    let mut payloads = Payloads::new(shape, &message, [].into_iter());
    for object in message.encoded_points() {
        payloads.push((), &Item::new(object), max_len);
    }
    let texts = payloads.finish().into_iter().map(|((), payload)| String::from_utf8(payload.into()).unwrap());
    (texts.collect(), message.notes.lock().missing.take().map(|(_, example)| example))
}

/// Text with all that could end a string, or be taken for a placeholder.
const HOSTILE: &str = "(?s)(.|[\"\\\\\n\0`.]|\\{\\{\\.value\\}\\}|\\{\\{\\.items\\}\\}){1,10}";

fn values() -> impl Strategy<Value = Value<'static>> {
    prop_oneof![
        HOSTILE.prop_map(|text| Value::Text(text.into())),
        any::<i64>().prop_map(Value::Int64),
        any::<u64>().prop_map(|bits| Value::Double(f64::from_bits(bits))),
        Just(Value::Double(f64::NAN)),
        any::<bool>().prop_map(Value::Boolean),
        any::<Vec<u8>>().prop_map(|bytes| Value::Blob(bytes.into())),
        HOSTILE.prop_map(|text| Value::Json(json!({ "a": [text] }).to_string().into())),
    ]
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn each_body_is_json_that_gives_the_names_and_values_back(
        points in prop::collection::vec((HOSTILE, HOSTILE, any::<i64>(), values()), 1..8),
        max_len in 1..2000usize,
    ) {
        let body = r#"{"{{.node2}}": {"at": "{{.timestamp}}", "v": "{{.value}}", "text": "<{{.series}}=\"{{.value}}>"}}"#;
        let envelope = r#"{"site": "{{.node1}}", "records": "{{.items}}"}"#;
        let shape = shape(MessageFormat::Points, &[("body", body), ("envelope", envelope)]).unwrap();
        let mut batches = Batches::default();
        for (site, name, time, value) in &points {
            let device = format!("root.{}", path::quote(site));
            batches.begin(&device, [path::quote(name)], [*time].into_iter()).values([Some(value)].into_iter());
        }
        let fixed = Template::default().message(&batches);
        let mut expected = Vec::new();
        for ((site, name, time, _), object) in points.iter().zip(serde_json::from_slice::<Vec<Json>>(&fixed).unwrap()) {
            let value = &object["value"];
            let text = value.as_str().map_or_else(|| value.to_string(), String::from);
            let text = format!("<root.{}.{}=\"{text}>", path::quote(site), path::quote(name));
            expected.push((site.clone(), json!({ name: { "at": time, "v": value, "text": text } })));
        }
        let mut got = Vec::new();
        for payload in payloads(&shape, &fixed, max_len).0 {
            let json: Json = payload.parse().unwrap();
            let records = json["records"].as_array().unwrap();
            prop_assert!(payload.len() <= max_len || records.len() == 1);
            got.extend(records.iter().map(|record| (json["site"].as_str().unwrap().to_owned(), record.clone())));
        }
        // The sort is stable, so each site's order is compared too.
        for list in [&mut got, &mut expected] {
            list.sort_by_key(|(site, _)| site.clone());
        }
        prop_assert_eq!(got, expected);
    }
}

#[test]
fn an_array_ends_at_its_limit() {
    assert_eq!(payloads(&Shape::default(), b"[11,22,33]", 7).0, ["[11,22]", "[33]"]);
}

#[test]
fn a_series_keeps_its_order_across_envelopes() {
    let keys = [("body", r#""{{.timestamp}}""#), ("envelope", r#"["{{.value}}", "{{.items}}"]"#)];
    let point =
        |(time, value)| json!({ "device": "root.d", "measurement": "s", "timestamp": time, "value": value });
    let points = Json::from_iter([(1, "on"), (2, "on"), (3, "off"), (4, "on")].map(point)).to_string();
    let (sent, _) = payloads(&shape(MessageFormat::Points, &keys).unwrap(), points.as_bytes(), usize::MAX);
    assert_eq!(sent, [r#"["on",[1,2]]"#, r#"["off",[3]]"#, r#"["on",[4]]"#]);
}

#[test]
fn an_alert_gives_its_texts_and_the_parts_of_its_series() {
    let body = r#"["{{.action}}", "{{.alertname}}", "{{.summary}}", "{{.node2}}", "{{.labels}}", "{{.endsAt}}", "{{.team}}!"]"#;
    let texts =
        |pairs: &[(&str, &str)]| pairs.iter().map(|(name, text)| ((*name).into(), (*text).into())).collect();
    let labels = texts(&[("alertname", "hot"), ("series", "root.a.`b-1`.t")]);
    let mut alert = Alert::firing(labels, texts(&[("summary", "\"x\"")]), 0);
    let render = |body: &str, alert: &Alert| {
        let shape = shape(MessageFormat::Alerts, &[("body", body)]).unwrap();
        payloads(&shape, format!("[{}]", alert.to_json()).as_bytes(), usize::MAX)
    };
    let (firing, missing) = render(body, &alert);
    assert_eq!(
        firing,
        [r#"["trigger","hot","\"x\"","b-1",{"alertname":"hot","series":"root.a.`b-1`.t"},null,"!"]"#]
    );
    assert_eq!(missing.unwrap(), "{{.team}} of hot");

    let fingerprint = |alert: &Alert| render(r#""{{.fingerprint}}""#, alert).0;
    let while_firing = fingerprint(&alert);
    alert.resolve(1);
    assert!(render(body, &alert).0[0].starts_with(r#"["resolve""#));
    assert_eq!(fingerprint(&alert), while_firing);
    alert.labels.insert("series".into(), "root.a.c.t".into());
    assert_ne!(fingerprint(&alert), while_firing);
}

#[test]
fn a_mistake_in_a_template_is_named_without_quoting_it() {
    for (key, text, expected) in [
        ("body", r#"{"k": "hunter2", "v": {{.value}}}"#, "within quotes"),
        ("body", r#"{"k": "hunter2",}"#, "is not JSON"),
        ("body", r#"{"v": "{{value}}"}"#, "with a dot"),
        ("body", r#"{"v": "{{ .labels.team }}"}"#, "one name"),
        ("body", r#"{"v": "{{.valeu}}"}"#, "did you mean `value`"),
        ("body", r#"{"v": "{{.alertname}}"}"#, "format = \"alerts\""),
        ("body", r#"{"v": "{{.op}}"}"#, "format = \"changes\""),
        ("body", r#"{"v": "{{.items}}"}"#, "belongs in `envelope`"),
        ("envelope", r#"{"v": "all {{.items}}"}"#, "exactly once"),
        ("envelope", r#"["{{.items}}", "{{.items}}"]"#, "exactly once"),
        ("envelope", "{}", "exactly once"),
    ] {
        let error = shape(MessageFormat::Points, &[(key, text)]).unwrap_err();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{text}: {error}");
    }
}

#[test]
fn no_point_overtakes_a_delete_that_goes_to_another_target() {
    let shape = shape(MessageFormat::Changes, &[]).unwrap();
    let change = |device: &str, op: &str| json!({"device": device, "measurement": "s", "timestamp": 1, "value": 1, "op": op, "type": "INT64"});
    for (op, count) in [("insert", 2), ("delete", 3)] {
        let changes = [change("root.a", "insert"), change("root.*", op), change("root.a", "insert")];
        let texts = changes.each_ref().map(ToString::to_string);
        let lens = texts.iter().map(|text| text.len() as u32 + 1).collect();
        let array = format!("[{}]", texts.join(","));
        let message =
            Message::new(Encoder::Json(crate::codec::Format::Changes), array.into(), lens, Vec::new());
        let mut payloads = Payloads::new(&shape, &message, ["device"].into_iter());
        for (change, object) in changes.iter().zip(message.encoded_points()) {
            payloads.push(change["device"].to_string(), &Item::new(object), usize::MAX);
        }
        assert_eq!(payloads.finish().len(), count, "{op}");
    }
}
