//! Streams for what devices send, with real brokers and outside clients.

mod decoder;
mod formats;
mod sparkplug;
mod suggest;

use std::collections::BTreeMap;
use std::fs;

use base64::Engine;
use serde_json::json;

use crate::support::*;

/// Makes a sidecar whose streams use this broker, and which prints every point.
fn printing(broker: &Mosquitto) -> Sidecar {
    let sidecar = Sidecar::new(&Sidecar::route("", "type = 'stdout'", ""));
    fs::write(sidecar.path("mqtt_source.yaml"), format!("server: tcp://127.0.0.1:{}", broker.port)).unwrap();
    sidecar
}

/// Waits for this many points, and returns each as `series=value`, sorted.
#[track_caller]
fn readings(sidecar: &Sidecar, count: usize) -> Vec<String> {
    let points = sidecar.stdout.wait_for(count);
    let mut all = Vec::from_iter(
        points.iter().map(|point| format!("{}.{}={}", point.device, point.measurement, point.value)),
    );
    all.sort();
    all
}

#[test]
fn the_shapes_that_devices_send_give_the_right_results() {
    let sidecar = Sidecar::new(
        "sources.in = { type = 'mqtt', url = 'mqtt://unused', topics = ['in/#'] }
         sinks.hook.type = 'stdout'
         sinks.al = { type = 'stdout', format = 'alerts' }",
    );
    let output = sidecar.output(&["test", project("tests/suite/devices/shapes.test.toml").to_str().unwrap()]);
    assert!(output.status.success(), "{}", said(&output));
}

#[test]
fn a_case_fails_on_a_dead_letter_a_warning_or_another_point_and_names_a_topic_that_nothing_reads() {
    let sidecar = Sidecar::new("streams.s = { url = 'mqtt://unused', datasource = 'a/+', key = 'id' }");
    for (topic, payload, check, code, expected) in [
        ("a/b", "[5]", "expect = []", 1, r#"+ { source = "s", dead_letter = "expected an object"#),
        ("a/b", r#"{"v": 1}"#, "expect = []", 1, r#"+ { source = "s", warning = "missing_key" }"#),
        (
            "a/b",
            r#"{"id": "d", "v": 1}"#,
            "decoded = [{ value = 2 }]",
            1,
            r#"series = "root.s.d.v", timestamp = 0, value = 1 }"#,
        ),
        ("b/b", "{}", "decoded = []", 2, "no source or stream reads the topic b/b"),
    ] {
        let case = format!(
            "[[case]]\nname = 'c'\n[[case.step]]\nmessages = [{{ topic = '{topic}', payload = '{payload}' }}]\n{check}"
        );
        fs::write(sidecar.path("afterwrite.test.toml"), case).unwrap();
        let output = sidecar.output(&["test"]);
        assert!(output.status.code() == Some(code) && said(&output).contains(expected), "{}", said(&output));
    }
}

#[test]
fn explain_shows_the_last_message_and_what_became_of_it() {
    let broker = Mosquitto::start();
    let sidecar = printing(&broker).started();
    sidecar.sql(r#"CREATE STREAM s () WITH (DATASOURCE = "tele/+", KEY = "topic(2)", TIMESTAMP = "t", TIMESTAMP_UNIT = "s")"#);
    let fact = |name| sidecar.row("EXPLAIN STREAM s", name)["value"].clone();
    let watching = sidecar.watch("SELECT topic(-1) AS plug, w FROM s");
    broker.publish("tele/a-1", r#"{"t": 5, "w": 2, "s": "x"}"#);
    assert_eq!(watching.wait_for(1), [json!({ "plug": "a-1", "w": 2 })]);
    let points = "root.s.`a-1`.w @5000 = 2\nroot.s.`a-1`.s @5000 = \"x\"";
    assert_eq!(
        ["last_topic", "last_payload", "last_points"].map(fact),
        ["tele/a-1", r#"{"t": 5, "w": 2, "s": "x"}"#, points]
    );
    broker.publish("tele/b", &json!({ "long": "é".repeat(9000) }).to_string());
    sidecar.wait_for_metric("dead_letters", 1);
    assert_eq!(fact("last_dead_letter"), "field t: the row's time is missing or unreadable");
    assert!(fact("last_payload").as_str().unwrap().ends_with("éé… (18011 bytes)"));
}

#[test]
fn ekuiper_s_certificates_in_base64_reach_a_broker_that_demands_them() {
    let certificates = Certificates::make();
    let (broker, port) = Mosquitto::guarded(&certificates);
    let [ca, cert, key] = ["ca.pem", "client.pem", "client.key"]
        .map(|name| base64::prelude::BASE64_STANDARD.encode(fs::read(certificates.path(name)).unwrap()));
    let mut sidecar = printing(&broker);
    let yaml = format!(
        "default:\n  server: tcp://127.0.0.1:1\n  username: app\n  rootCARaw: {ca}\n  certificationRaw: {cert}\n  privateKeyRaw: {key}\n  tlsMinVersion: tls1.3"
    );
    fs::write(sidecar.path("mqtt_source.yaml"), yaml).unwrap();
    sidecar.variables = vec![
        ("MQTT_SOURCE__DEFAULT__SERVER", format!("ssl://127.0.0.1:{port}").into()),
        ("MQTT_SOURCE__DEFAULT__PASSWORD", Mosquitto::PASSWORD.into()),
    ];
    sidecar.start();
    sidecar.sql(r#"CREATE STREAM s () WITH (DATASOURCE = "x")"#);
    broker.publish("x", r#"{"v": 1}"#);
    assert_eq!(readings(&sidecar, 1), ["root.s.v=1"]);
}

#[test]
fn ten_thousand_devices_without_names_or_clocks_reach_iotdb_in_bursts_and_over_restarts() {
    const DEVICES: usize = 10_000;
    const BURST: usize = 3;
    let (broker, iotdb) = (Mosquitto::with("max_inflight_messages 2000"), Iotdb::start(1, ""));
    let node = &iotdb.nodes[0];
    let mut sidecar = printing(&broker);
    sidecar.configure(&format!(
        "forward.batch_size = 1000\n[sinks.db]\n{}",
        DataNode::native_sink_at(node.rpc_port)
    ));
    sidecar.start();
    sidecar
        .sql(r#"CREATE STREAM fleet () WITH (DATASOURCE = "tele/+/SENSOR", KEY = "topic(2)", STORE = "db")"#);
    let mut publisher = Publisher::connect(broker.port).unwrap();
    // Each device sends its rows back to back, so they arrive within one millisecond.
    let mut burst = |round: usize| {
        let rows = (0..DEVICES)
            .flat_map(|device| (round * BURST..(round + 1) * BURST).map(move |row| (device, row)));
        let messages =
            rows.map(|(device, row)| (format!("tele/plug-{device}/SENSOR"), format!(r#"{{"n": {row}}}"#)));
        publisher.publish(&Vec::from_iter(messages)).unwrap();
    };
    burst(0);
    sidecar.stop();
    burst(1);
    sidecar.start();
    sidecar.wait_for_some("points_in_total");
    sidecar.kill();
    sidecar.start();
    burst(2);

    // After the kill the broker repeats some rows, which get new times. So each row is there at least once.
    wait_until("every row to be stored", || {
        if sidecar.metric("points_delivered_total")
            < sidecar.metric("points_in_total").max((DEVICES * BURST) as f64)
        {
            return false;
        }
        let mut rows = BTreeMap::<String, Vec<i64>>::new();
        for row in node.select("select n from root.fleet.* align by device").rows {
            rows.entry(row[1].as_str().unwrap().into()).or_default().push(row[2].as_f64().unwrap() as i64);
        }
        let is_whole = |stored: &&Vec<i64>| (0..3 * BURST as i64).all(|row| stored.contains(&row));
        rows.values().filter(is_whole).count() == DEVICES
    });
    assert_eq!(sidecar.metric("dead_letters"), 0.0);
    sidecar.sql("DROP STREAM fleet");
    assert!(!sidecar.sql("SHOW TRIGGERS").contains("started"));
}
