//! Whatever skips, merges or guesses tells the operator.

use serde_json::{Value, json};

use crate::support::*;

const STDOUT: &str = "type = 'stdout'";

fn stream(broker: &Mosquitto, more: &str) -> String {
    format!("[streams.tank]\n{}datasource = 'tank'\n{more}\n", broker.url())
}

#[test]
fn readings_that_waited_at_the_broker_all_count_and_their_spike_fires() {
    let (broker, (pager, alerts)) = (Mosquitto::start(), Receiver::of_any_json());
    let alarm = format!(
        "[sinks.pager]\n{}format = 'alerts'\n[triggers.alarm]\npath = 'root.tank'\nalert.when = 'value > 90'\nsinks = ['pager']",
        pager.sink()
    );
    let trigger = format!("window.size = 200\nselect = 'sum(value)'\n{alarm}");
    let mut sidecar = Sidecar::new(&Sidecar::route(&stream(&broker, ""), STDOUT, &trigger)).started();
    sidecar.stop();
    let reading = |number| ("tank".into(), json!({ "level": if number == 5 { 97 } else { 1 } }).to_string());
    Publisher::connect(broker.port).unwrap().publish(&Vec::from_iter((0..200).map(reading))).unwrap();
    sidecar.start();
    assert_eq!(sidecar.stdout.wait_for(1)[0], point("root.tank", "level", sidecar.stdout.times()[0], 296));
    wait_until("the alert to resolve", || alerts.lock().len() == 2);
    assert_eq!(
        Vec::from_iter(alerts.lock().iter().map(|alert| alert["status"].clone())),
        ["firing", "resolved"]
    );
}

#[test]
fn a_late_point_is_counted_logged_once_and_shown_with_its_series_and_advice() {
    let mut sidecar = Sidecar::forwarding(STDOUT, "window.size = 10\nselect = 'sum(value)'").started();
    let mut wal = sidecar.wal("root.sg-1");
    for time in [9, 3, 2, 1] {
        wal.write("root.sg.pump", time..time + 1);
    }
    let line = sidecar.wait_for_log("is skipped");
    assert!(line["example"].as_str().unwrap().contains("root.sg.pump.s"), "{line}");
    sidecar.wait_for_metric("trigger_warnings_total reason=late trigger=all", 3);
    assert_eq!(sidecar.log().matches("is skipped").count(), 1);
    let status = sidecar.api("status", &[], &Value::Null).1;
    assert!(
        status.contains("root.sg.pump.s") && status.contains(line["advice"].as_str().unwrap()),
        "{status}"
    );
}

#[test]
fn a_missing_key_and_a_time_in_another_unit_are_told() {
    let broker = Mosquitto::start();
    let source = stream(&broker, "key = 'id'\ntimestamp = 'at'");
    let mut sidecar = Sidecar::new(&Sidecar::route(&source, STDOUT, "")).started();
    for at in [1_767_225_600_i64, 1_767_225_600_000_000_000, 1_767_225_600_000] {
        broker.publish("tank", &json!({ "at": at, "level": 1 }).to_string());
    }
    sidecar.stdout.wait_for(3);
    assert!(sidecar.wait_for_log("another unit")["advice"].as_str().unwrap().contains("`precision`"));
    assert_eq!(sidecar.metric("source_warnings_total reason=time_unit"), 2.0);
    assert_eq!(sidecar.metric("source_warnings_total reason=missing_key"), 3.0);
}

#[test]
fn a_point_without_a_time_gets_that_of_its_arrival() {
    let broker = Mosquitto::start();
    let sidecar = Sidecar::new(&Sidecar::route(&broker.source("in", ""), STDOUT, "")).started();
    let before = jiff::Timestamp::now().as_millisecond();
    broker.publish("in", r#"{"device": "root.d", "measurements": ["lux"], "values": [310]}"#);
    broker.publish("in", r#"{"device": "root.d", "measurement": "lux", "value": 311}"#);
    sidecar.stdout.wait_for(2);
    let times = sidecar.stdout.times();
    assert!(
        before <= times[0] && times[0] < times[1] && times[1] <= jiff::Timestamp::now().as_millisecond() + 1
    );
}

#[test]
fn a_delete_that_the_store_cannot_apply_is_counted_as_dropped() {
    let broker = Mosquitto::start();
    let config = format!("{}[sinks.out]\n{STDOUT}", broker.source("in", "store = 'out'"));
    let mut sidecar = Sidecar::new(&config).started();
    broker.publish("in", r#"{"op":"delete","device":"root.d","measurement":"*","timestamp":0,"value":null,"type":null,"precision":"ms","range":{"from":0,"to":9}}"#);
    sidecar.wait_for_log("a delete is dropped");
    assert_eq!(sidecar.metric("deletes_dropped_total reason=store_cannot_delete"), 1.0);
}

#[test]
fn a_replay_from_before_the_journal_began_says_so() {
    let sidecar = Sidecar::forwarding(STDOUT, "").started();
    sidecar.wal("root.sg-1").write("root.d", 0..1);
    sidecar.stdout.wait_for(1);
    let said = sidecar.succeeds(&["replay", "all", "--from", "30d"]);
    assert!(said.contains("the journal"), "{said}");
}

#[test]
fn a_single_run_without_a_source_says_so() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("empty.toml"), "").unwrap();
    let output =
        afterwrite().args(["run", "--once", "--config", "empty.toml"]).current_dir(&dir).output().unwrap();
    assert!(!output.status.success() && said(&output).contains("no source"), "{}", said(&output));
}

#[test]
fn a_text_that_is_read_as_iotdb_reads_it_is_told() {
    let broker = Mosquitto::start();
    let sidecar = Sidecar::new(&Sidecar::route(&broker.source("in", ""), STDOUT, "")).started();
    let values = ["null", "'on'", "'null'", "off"];
    let row =
        json!({ "device": "root.d", "timestamp": 1, "measurements": ["a", "b", "c", "d"], "values": values });
    broker.publish("in", &row.to_string());
    let texts = Vec::from_iter(sidecar.stdout.wait_for(3).into_iter().map(|point| point.value));
    assert_eq!(texts, [r#""on""#, r#""null""#, r#""off""#]);
    assert_eq!(sidecar.metric("source_warnings_total reason=text_changed"), 2.0);
}

#[test]
fn a_local_time_that_is_taken_as_utc_is_told() {
    let broker = Mosquitto::start();
    let mut sidecar =
        Sidecar::new(&Sidecar::route(&stream(&broker, "timestamp = 'at'"), STDOUT, "")).started();
    for minutes in [0, -20, -5 * 60, 9 * 60 + 30, -30 * 60] {
        let local = jiff::Timestamp::now() + jiff::SignedDuration::from_mins(minutes);
        broker.publish("tank", &json!({ "at": local.strftime("%FT%T").to_string(), "level": 1 }).to_string());
    }
    sidecar.stdout.wait_for(5);
    assert!(sidecar.wait_for_log("of another zone")["example"].as_str().unwrap().contains("-5.0 h"));
    assert_eq!(sidecar.metric("source_warnings_total reason=time_zone"), 2.0);
}

#[test]
fn a_row_without_a_time_that_the_broker_repeats_is_told() {
    // With a long linger, the source also holds back the acknowledgements of the messages that it gathers.
    for more in ["", "[forward]\nlinger = '1s'"] {
        let broker = Mosquitto::start();
        let mut sidecar = Sidecar::new(&Sidecar::route(&stream(&broker, ""), STDOUT, more)).started();
        sidecar.process().signal(rustix::process::Signal::STOP);
        for level in 0..3 {
            broker.publish("tank", &json!({ "level": level }).to_string());
        }
        sidecar.kill();
        sidecar.start();
        sidecar.stdout.wait_for(3);
        assert_eq!(sidecar.metric("source_warnings_total reason=redelivered"), 3.0);
    }
}

/// Forwards changes from an IoTDB home with these settings. Region 1 has a replica, and region 2 has none.
fn mirroring(properties: &str) -> Sidecar {
    let source = "[sources.db]\ntype = 'iotdb_wal'\nhome = '.'\ndirs = ['wal']\nstart = 'beginning'";
    let sink = Receiver::unrecorded().sink() + "format = 'changes'";
    let config = Sidecar::route(source, &sink, "on = ['insert', 'delete']");
    let (sidecar, regions) = (Sidecar::new(&config), "data/datanode/consensus/data_region");
    for dir in ["conf", &format!("{regions}/1_1"), &format!("{regions}/1_2")] {
        std::fs::create_dir_all(sidecar.path(dir)).unwrap();
    }
    std::fs::write(sidecar.path("conf/iotdb-system.properties"), properties).unwrap();
    std::fs::write(sidecar.path(&format!("{regions}/1_1/4-17")), "").unwrap();
    sidecar
}

#[test]
fn a_delete_that_came_by_pipe_is_forwarded_without_replicas_and_told_with_them() {
    let mut sidecar = mirroring("").started();
    for (node, device) in [("root.a-1", "root.a.d"), ("root.b-2", "root.b.d")] {
        let mut wal = sidecar.wal(node);
        wal.write(device, 0..1);
        wal.delete(&format!("{device}.s"), true);
        wal.write(device, 1..2);
    }
    sidecar.wait_for_metric("points_delivered_total", 5);
    assert_eq!(sidecar.wait_for_log("by pipe")["example"], "root.a.d");
    assert_eq!(sidecar.metric("source_warnings_total"), 1.0);
}

#[test]
fn a_delete_whose_other_copies_cannot_be_seen_is_told() {
    let mut clustered = mirroring("dn_internal_address=10.0.0.7").started();
    let mut wal = clustered.wal("root.a-2");
    wal.delete("root.a.d.s", false);
    wal.delete("root.a.**", false);
    assert_eq!(clustered.wait_for_log("may erase newer rows")["example"], "root.a.**");

    let mut alone = mirroring("").started();
    let mut regions = ["root.a-2", "root.a-3"].map(|node| alone.wal(node));
    for wal in &mut regions {
        wal.write("root.a.d", 0..1);
    }
    alone.wait_for_metric("points_delivered_total", 2);
    regions[0].delete("root.a.**", false);
    alone.wait_for_metric("points_delivered_total", 3);
    alone.stop();
    assert!(!alone.log().contains("may erase newer rows"));
    regions[1].delete("root.a.**", false);
    alone.start();
    alone.wait_for_log("may erase newer rows");
}

#[test]
fn rows_of_alternating_devices_that_a_coarser_unit_merges_are_told() {
    let source = format!("{}precision = 'us'", Sidecar::WAL_SOURCE);
    let sink = format!(
        "type = 'iotdb'\nendpoint = 'http://127.0.0.1:{}'\nusername = 'u'\npassword = 'p'\nprecision = 'ms'\nfeeds = []",
        free_port()
    );
    let mut sidecar = Sidecar::new(&Sidecar::route(&source, &sink, "queue_number = 1")).started();
    let mut wal = sidecar.wal("root.sg-1");
    for time in [1000, 1001, 2000] {
        for device in ["root.a", "root.b"] {
            wal.write(device, time..time + 1);
        }
    }
    sidecar.wait_for_metric("queue_depth", 6);
    sidecar.wait_for_log("get one timestamp");
    assert_eq!(sidecar.metric("sink_warnings_total reason=same_timestamp"), 2.0);
}

#[test]
fn the_lag_counts_what_waits_for_a_slow_script() {
    let sidecar = Sidecar::forwarding(STDOUT, "script = 'slow.js'\nscript_timeout = '1h'");
    sidecar.add_script("slow.js", "function fire() { for (;;) {} }");
    let sidecar = sidecar.started();
    sidecar.wal("root.sg-1").write("root.d", 0..1);
    sidecar.wait_for_some("lag_seconds");
}
