//! Writing to a running IoTDB.

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

fn example(path: &str) -> String {
    std::fs::read_to_string(project("config/examples").join(path)).unwrap()
}

#[test]
fn the_window_example_gives_one_row_as_toml_and_as_a_script() {
    let mqtt_port = free_port();
    let iotdb =
        Iotdb::with_rest(&format!("enable_mqtt_service=true\nmqtt_host=127.0.0.1\nmqtt_port={mqtt_port}"));
    let node = &iotdb.nodes[0];
    let as_script = example("window-script.toml")
        .replace("data_dir =", "#")
        .replace("/iotdb", node.home.to_str().unwrap())
        .replace(":18080", &format!(":{}", node.rest_port))
        .replace(":1883", &format!(":{mqtt_port}"));
    let triggers = ["local", "remote"].map(|sink| {
        format!(
            "[triggers.{sink}]\npath = 'root.sg1.d1.s1'\nwith = {{ lo = '0', hi = '10' }}\nwindow = {{ size = 5, step = 5 }}\n\
             having = 'avg(value) < lo or avg(value) > hi'\nselect = 'avg(value)'\ninto = 'root.alerting.{sink}'\nsinks = ['{sink}']\n"
        )
    });
    let as_toml = as_script.split("[triggers").next().unwrap().to_owned() + &triggers.concat();
    node.sql("create timeseries root.sg1.d1.s1 with datatype=DOUBLE");
    // IoTDB's MQTT service confirms no write, so none should race with the making of the database and its region.
    node.sql("insert into root.alerting(time, first) values (6, 0)");
    node.sql("delete timeseries root.alerting.first");
    for config in [as_toml, as_script] {
        let mut sidecar = Sidecar::new(&config);
        sidecar.add_script("alert_listener.js", &example("triggers/alert_listener.js"));
        assert!(sidecar.output(&["check", "--connect"]).status.success());
        sidecar.start();
        for time in 1..=10 {
            node.sql(&format!("insert into root.sg1.d1(time, s1) values ({time}, {})", 2 * time - 2));
        }
        sidecar.wait_for_metric("points_delivered_total", 2);
        let expected = json!({ "Time": [6], "root.alerting.local": [14.0], "root.alerting.remote": [14.0] });
        wait_until("the row", || node.query("select * from root.alerting") == expected);
        sidecar.stop();
        node.sql("delete timeseries root.alerting.*");
    }
}

#[test]
fn a_store_fits_the_series_that_exist_and_sets_aside_only_what_iotdb_refuses() {
    let (iotdb, broker) = (Iotdb::with_rest(""), Mosquitto::start());
    let node = &iotdb.nodes[0];
    node.sql("create aligned timeseries root.sg.aligned(a INT32)");
    node.sql("create timeseries root.sg.d.count with datatype=INT32");
    node.sql("create timeseries root.sg.d.on with datatype=BOOLEAN");
    let source = broker.source("in", "store = 'local'");
    let mut sidecar =
        Sidecar::new(&format!("forward.queue_number = 1\n{source}[sinks.local]\n{}", node.sink())).started();
    let rows = [
        ("root.sg.d", "level", 1, json!(20)),
        ("root.sg.d", "level", 2, json!(20.5)),
        ("root.sg.d", "count", 1, json!(7)),
        ("root.sg.d", "on", 1, json!("maybe")),
        ("root.sg.d", "on", 2, json!(true)),
        ("root.sg.d", "big", 1, json!(9_007_199_254_740_993_i64)),
        ("root.sg.d.level", "below_a_series", 1, json!(1)),
        ("root.sg.aligned", "b", 1, json!(1.5)),
        ("root.sg.`a.b``'); --`", "select", 1, json!("'); delete database root.sg; --")),
    ];
    let points = rows.map(|(device, measurement, timestamp, value)| {
        json!({ "device": device, "measurement": measurement, "timestamp": timestamp, "value": value })
    });
    broker.publish("in", &json!(points).to_string());
    let special = json!({
        "device": "root.sg.aligned", "timestamp": 2, "measurements": ["nan", "raw"],
        "values": ["NaN", "0x6869"], "datatypes": ["FLOAT", "BLOB"],
    });
    broker.publish("in", &special.to_string());
    sidecar.wait_for_metric("points_delivered_total", 9);
    sidecar.wait_for_metric("points_dead_lettered_total", 2);
    assert_eq!(
        node.query("select ** from root.sg"),
        json!({
            "Time": [1, 2],
            "root.sg.d.level": [20.0, 20.5],
            "root.sg.d.count": [7, null],
            "root.sg.d.on": [null, true],
            "root.sg.d.big": [9_007_199_254_740_993_i64, null],
            "root.sg.aligned.a": [null, null],
            "root.sg.aligned.nan": [null, "NaN"],
            "root.sg.aligned.raw": [null, "hi"],
            "root.sg.aligned.b": [1.5, null],
            "root.sg.`a.b``'); --`.select": ["'); delete database root.sg; --", null],
        })
    );
    sidecar.stop();
    let letters = sidecar.dead_letters();
    assert!(
        letters[0].2.contains("maybe") && letters[0].1["reason"].as_str().unwrap().contains("code 507"),
        "{letters:?}"
    );
    assert!(letters[1].2.contains("below_a_series"), "{letters:?}");
}

#[test]
fn a_wrong_login_or_a_read_only_database_holds_the_points() {
    let iotdb = Iotdb::with_rest("");
    let node = &iotdb.nodes[0];
    node.sql("insert into root.sg.d(time, other) values (0, 0)");
    let sink = node.sink() + "feeds = []\nprecision = 'us'";
    let mut sidecar =
        Sidecar::forwarding(&sink.replace("password = 'root'", "password = 'hunter2'"), "").started();
    assert_eq!(sidecar.output(&["check", "--connect"]).status.code(), Some(1));
    sidecar.wal("root.sg-1").write("root.sg.d", 1..3);
    sidecar.wait_for_some("points_retried_total");
    assert!(!sidecar.log().contains("hunter2"));
    sidecar.kill();

    node.sql("set system to readonly");
    sidecar.configure(&Sidecar::route(Sidecar::WAL_SOURCE, &sink, ""));
    sidecar.start();
    sidecar.wait_for_some("points_retried_total");
    node.sql("set system to running");
    sidecar.wait_for_metric("points_delivered_total", 2);
    assert_eq!(node.query("select s from root.sg.d"), json!({ "Time": [1000, 2000], "root.sg.d.s": [1, 2] }));
}

#[test]
fn before_triggers_clean_what_is_stored_and_after_triggers_see_it_once() {
    let (iotdb, broker) = (Iotdb::with_rest(""), Mosquitto::start());
    let node = &iotdb.nodes[0];
    let config = example("cleaning.toml")
        .replace("data_dir =", "#")
        .replace(":18080", &format!(":{}", node.rest_port))
        .replace(":1883", &format!(":{}", broker.port));
    let mut sidecar = Sidecar::new(&(config + &Sidecar::route(&node.source(), "type = 'stdout'", "")));
    sidecar.add_script("counter.js", &example("triggers/counter.js"));
    sidecar.start();
    let publish = |time: i64, temperature: i64, energy: i64| {
        let row = json!({
            "device": "root.plant.imported.dryer", "timestamp": time,
            "measurements": ["temperature", "energy"], "values": [temperature, energy],
        });
        broker.publish("ingest/dryer", &row.to_string());
    };
    publish(1, 212, 100);
    sidecar.stdout.wait_for(3);
    sidecar.restart();
    publish(2, 9999, 5);
    sidecar.stdout.wait_for(5);
    let stored = node.query("select temperature, energy, used from root.plant.imported.dryer");
    let column = |name: &str| &stored[format!("root.plant.imported.dryer.{name}")];
    assert_eq!(
        ["temperature", "energy", "used"].map(column),
        [&json!([100.0, null]), &json!([100.0, 105.0]), &json!([0.0, 5.0])]
    );
    sidecar.stop();
    assert_eq!(sidecar.stdout.count(), 5);
}

#[test]
fn a_missing_privilege_or_a_stopped_config_node_blames_no_point() {
    let mut iotdb = Iotdb::with_rest("");
    let node = &iotdb.nodes[0];
    node.sql("insert into root.sg.d(time, other) values (0, 0)");
    node.sql("create user writer 'secret'");
    node.sql("grant WRITE_DATA on root.** to user writer");
    let sink = node
        .sink()
        .replace("username = 'root'\npassword = 'root'", "username = 'writer'\npassword = 'secret'");
    let mut sidecar = Sidecar::forwarding(&(sink + "feeds = []\ntimeout = '2m'"), "").started();
    let mut wal = sidecar.wal("root.sg-1");
    wal.write("root.sg.d", 1..2);
    sidecar.wait_for_log("the sink's user lacks");
    node.sql("grant WRITE_SCHEMA, MANAGE_DATABASE on root.** to user writer");
    sidecar.wait_for_metric("points_delivered_total", 1);

    let retried = sidecar.metric("points_retried_total");
    iotdb.config_node.end(Signal::KILL);
    wal.write("root.new.d", 1..2);
    wait_until("a failed send", || {
        sidecar.metric("points_retried_total") + sidecar.metric("points_dead_lettered_total") > retried
    });
    assert_eq!(sidecar.metric("points_dead_lettered_total"), 0.0);
}

#[test]
fn iotdb_s_mqtt_service_stores_blobs_and_awkward_texts_as_they_were() {
    let (port, broker) = (free_port(), Mosquitto::start());
    let iotdb = Iotdb::with_rest(&format!("enable_mqtt_service=true\nmqtt_host=127.0.0.1\nmqtt_port={port}"));
    let sink = format!(
        "type = 'mqtt'\nurl = 'mqtt://127.0.0.1:{port}'\ntopic = 'in'\nformat = 'iotdb'\nqos = 1\nusername = 'root'\npassword = 'root'"
    );
    let _sidecar = Sidecar::new(&Sidecar::route(&broker.source("in", ""), &sink, "")).started();
    let series = [("raw", "BLOB", "0x6869"), ("a", "TEXT", "null"), ("b", "TEXT", "'quoted'")];
    let points = series.map(|(name, kind, value)| {
        iotdb.nodes[0].sql(&format!("create timeseries root.sg.d.{name} with datatype={kind}"));
        json!({ "device": "root.sg.d", "measurement": name, "timestamp": 1, "value": value, "op": "insert", "type": kind, "precision": "ms" })
    });
    // The REST service shows a BLOB's bytes as text.
    let expected =
        json!({ "Time": [1], "root.sg.d.raw": ["hi"], "root.sg.d.a": ["null"], "root.sg.d.b": ["'quoted'"] });
    let stored = || iotdb.nodes[0].query("select raw, a, b from root.sg.d");
    // The service acknowledges a write that it then drops, as it can just after a login or without a region.
    wait_until("three values", || {
        broker.publish("in", &json!(points).to_string());
        ["raw", "a", "b"].iter().all(|name| stored()[format!("root.sg.d.{name}")][0].is_string())
    });
    assert_eq!(stored(), expected);
}

#[test]
fn silence_does_not_count_while_iotdb_is_stopped() {
    let mut iotdb = Iotdb::with_rest("");
    let node = &mut iotdb.nodes[0];
    let sidecar =
        Sidecar::new(&Sidecar::route(&node.source(), "type = 'stdout'", "alert.silent_for = '3s'")).started();
    let control = Sidecar::forwarding("type = 'stdout'", "alert.silent_for = '5s'").started();
    node.sql("insert into root.sg.d(time, s) values (1, 1)");
    sidecar.wait_for_metric("trigger_state_entries", 1);
    node.stop(Signal::KILL);
    control.wal("root.sg-1").write("root.sg.d", 1..2);
    control.stdout.wait_for(1);
    assert_eq!(sidecar.stdout.count(), 0);
    node.start_again();
    assert_eq!(sidecar.stdout.wait_for(1)[0].value, "true");
}

#[test]
fn code_400_in_a_reply_s_body_holds_the_points() {
    let receiver = Receiver::unrecorded();
    receiver.answer(|_| "200\r\n\r\n{\"code\":400,\"message\":\"no\"}");
    let sink = receiver.sink().replace("'http'", "'iotdb'").replace("/in", "");
    let mut sidecar =
        Sidecar::forwarding(&format!("{sink}username = 'u'\npassword = 'p'\nfeeds = []"), "").started();
    sidecar.wal("root.sg-1").write("root.d", 0..1);
    sidecar.wait_for_log("check the login and its privileges");
    assert_eq!(sidecar.metric("points_delivered_total") + sidecar.metric("points_dead_lettered_total"), 0.0);
}
