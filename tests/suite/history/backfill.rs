//! `start = "history"` and `afterwrite backfill`.

use std::collections::BTreeMap;

use super::*;
use crate::live_iotdb::Workload;
use crate::status_page::browser::Browser;
use crate::support::*;

#[track_caller]
fn assert_each_series_ascends(points: &[Point]) {
    let mut latest = BTreeMap::new();
    for point in points {
        let before = latest.insert((&point.device, &point.measurement), point.timestamp);
        assert!(before < Some(point.timestamp), "{point:?}");
    }
}

/// Fills both data models with every type, and with many small devices whose types clash.
fn fill(node: &DataNode) {
    Workload::create_schema(node);
    let mut workload = Workload::new(1_767_225_600_000);
    workload.round(node);
    node.sql("flush");
    workload.round(node);
    for device in 0..40 {
        let (data_type, value) = [("INT32", json!(1)), ("INT64", json!(1i64 << 60)), ("DOUBLE", json!(0.1))]
            [device % 11 % 3]
            .clone();
        let data_type = if device < 20 { data_type } else { "DOUBLE" };
        node.insert(&json!({
            "device": format!("root.small.d{device:02}"), "timestamps": [-5, device], "measurements": ["v"],
            "data_types": [data_type], "values": [[value, value]],
        }));
    }
    node.sql("insert into root.small(time, `select`) values (1, true)");
    node.table_sql("site", "create table plain (v int32 field)");
    node.table_sql("site", "insert into plain(time, v) values (1, 1), (2, 2)");
}

#[test]
fn history_is_all_that_the_database_holds_with_each_series_in_order_and_no_alert() {
    let iotdb = Iotdb::start(1, "");
    let node = &iotdb.nodes[0];
    fill(node);
    let (all, paged) = (Receiver::start(), Receiver::start());
    let alerts = format!(
        "[sinks.paged]\n{}[triggers]
         high = {{ path = 'root.small.*.v', alert.when = 'value > 0', sinks = ['paged'] }}
         scripted = {{ path = 'root.small.*.v', script = 'page.js', sinks = ['paged'] }}",
        paged.sink()
    );
    let source = node.healing_source() + "start = 'history'";
    let config = format!("journal.max_size = '1MiB'\n{}", Sidecar::route(&source, &all.sink(), &alerts));
    let mut sidecar = Sidecar::new(&config);
    sidecar.add_script("page.js", "function fire(p) { raise(p) }");
    sidecar.start();
    let stored = node.stored_points();
    wait_for_same_points(|| all.accepted.upserted(), &stored);
    assert_each_series_ascends(&all.accepted.points());
    sidecar.wait_for_metric("backfills", 0);
    assert_eq!((paged.accepted.count(), sidecar.metric("dead_letters")), (0, 0.0));
    assert!(sidecar.fails(&["backfill", "high"]).contains("history raises no alerts"));

    sidecar.restart();
    node.sql("insert into root.small.d30(time, v) values (99, 1.0)");
    paged.accepted.wait_for(2);
    assert_eq!(
        all.accepted.wait_for(stored.len() + 1).len(),
        stored.len() + 1,
        "only the first run has history"
    );

    let once = Sidecar::new(&Sidecar::route(&source, "type = 'stdout'", "")).output(&["run", "--once"]);
    assert!(once.status.success(), "{}", said(&once));
    assert_eq!(String::from_utf8_lossy(&once.stdout).matches("\"device\"").count(), stored.len() + 1);
}

#[test]
fn a_new_downsampling_trigger_gives_what_group_by_does() {
    let iotdb = Iotdb::start(1, "");
    let (node, receiver) = (&iotdb.nodes[0], Receiver::start());
    for device in ["a", "b", "c"] {
        write(node, &format!("root.ks.{device}"), 0..10_000);
    }
    let reader = source_of_new_user(node, "reader");
    let logic = "window = { time = '1s', align = true }\nselect = 'avg(value)'";
    let config =
        Sidecar::route(&reader, &receiver.sink(), logic).replace("path = 'root'", "path = 'root.ks'");
    let mut sidecar = Sidecar::new(&config).started();
    assert!(sidecar.fails(&["backfill", "all"]).contains("GRANT READ_DATA, READ_SCHEMA ON root.`ks`.**"));
    node.sql("grant read_data, read_schema on root.ks.** to user reader");
    for (arguments, error) in [
        (&["backfill", "al"][..], "did you mean"),
        (&["backfill", "all", "--path", "root.other"], "no series of the trigger's"),
        (&["backfill", "all", "--from", "1h", "--to", "2h"], "before `to`"),
        (&["backfill", "all", "--cancel"], "has no backfill"),
    ] {
        assert!(sidecar.fails(arguments).contains(error), "{arguments:?}");
    }

    // The span begins and ends within a window, and each of those is sent whole.
    let span = ["--from", "1970-01-01T00:00:02.5Z", "--to", "1970-01-01T00:00:04.5Z", "--path", "root.ks.b"];
    for (window, length) in [("time = '3s', step = '1s'", 3000.0), ("time = '1s'", 1000.0)] {
        sidecar.reload(&config.replace("time = '1s'", window));
        let shown = sidecar.succeeds(&[&["backfill", "all", "--dry-run"], &span[..]].concat());
        let rows = shown.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let rows = Vec::from_iter(rows.map(|row| json!([row["device"], row["timestamp"], row["value"]])));
        let average = |start| f64::from(start) + (length - 1.0) / 2.0;
        assert_eq!(rows, [2000, 3000, 4000].map(|start| json!(["root.ks.b", start, average(start)])));
    }
    assert_eq!(receiver.accepted.count(), 0);

    assert!(sidecar.succeeds(&["backfill", "all"]).contains("Points sent: 30."));
    let grouped = node.select("select avg(s) from root.ks.* group by ([0, 10000), 1s) align by device").rows;
    let expected = grouped.iter().map(|row| {
        point(
            row[1].as_str().unwrap(),
            "s",
            row[0].as_i64().unwrap(),
            (row[2].as_f64().unwrap() * 2.0).round() / 2.0,
        )
    });
    assert_same_points(&receiver.accepted.points(), &Vec::from_iter(expected));
}

#[test]
fn a_backfill_far_larger_than_the_journal_waits_for_its_sink_resumes_and_lets_live_points_pass() {
    const POINTS: usize = 600_000;
    let iotdb = Iotdb::start(1, "");
    let node = &iotdb.nodes[0];
    for device in 0..6 {
        write(node, &format!("root.ks.d{device}"), 0..POINTS as i64 / 6);
    }
    let ((receiver, ledger), live) = (Receiver::with_ledger(), Receiver::start());
    let gate = Gate::to(receiver.port);
    let more = format!(
        "batch_size = 2000\n[sinks.live]\n{}[triggers.live]\npath = 'root.live'\nsinks = ['live']",
        live.sink()
    );
    let config = Sidecar::route(&node.healing_source(), &Receiver::sink_at(gate.port), &more);
    let config =
        format!("journal.max_size = '1MiB'\n{}", config.replace("path = 'root'", "path = 'root.ks'"));
    let mut sidecar = Sidecar::new(&config).started();
    let _asking = Process::start(&mut sidecar.command(&["backfill", "all"]));
    wait_until("a third", || ledger.distinct() > POINTS / 3);
    gate.go_down();
    sidecar.wait_for_log("a send failed");
    write(node, "root.live.d", 0..1);
    live.accepted.wait_for(1);
    assert!(sidecar.fails(&["backfill", "all", "--from", "1h"]).contains("has a backfill already"));
    assert_eq!(sidecar.metric("points_dropped_total"), 0.0);

    sidecar.kill();
    gate.come_up();
    sidecar.start();
    ledger.wait_for(POINTS);
    sidecar.wait_for_metric("backfills", 0);
    assert!(ledger.duplicates() < POINTS / 3, "{}", ledger.duplicates());
    assert_eq!(sidecar.metric("points_dropped_total"), 0.0);

    gate.go_down();
    let _asking = Process::start(&mut sidecar.command(&["backfill", "all"]));
    sidecar.wait_for_metric("backfills", 1);
    let page = Browser::showing(&sidecar);
    page.wait_for("#triggers .backfill", "A backfill has read");
    assert!(sidecar.succeeds(&["backfill", "all", "--cancel"]).contains("Cancelled."));
    wait_until("the page to drop the backfill", || page.texts("#triggers .backfill").concat().is_empty());
    sidecar.restart();
    assert!(sidecar.fails(&["backfill", "all", "--cancel"]).contains("has no backfill"));
}

#[test]
fn the_oldest_release_with_tables_gives_its_history_too() {
    let iotdb = Iotdb::with_rest("");
    let (node, receiver) = (&iotdb.nodes[0], Receiver::start());
    let mut written = Vec::new();
    for device in 0..10 {
        let device = format!("root.ks.d{device}");
        write(node, &device, 0..3);
        written.extend((0..3).map(|time| point(&device, "s", time, time)));
    }
    node.table_sql("", "create database site");
    node.table_sql("site", "create table t (id string tag, v int32 field)");
    node.table_sql("site", "insert into t(time, id, v) values (1, 'a', 1)");
    written.push(point("root.site.t.a", "v", 1, 1));
    let source = node.healing_source() + "start = 'history'";
    let _sidecar = Sidecar::new(&Sidecar::route(&source, &receiver.sink(), "")).started();
    wait_for_same_points(|| receiver.accepted.upserted(), &written);
}
