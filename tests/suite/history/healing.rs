//! Gaps in the WAL, and how a login heals them.

use std::collections::BTreeSet;
use std::os::unix::fs::FileExt;

use rustix::process::Signal;

use super::*;
use crate::live_iotdb::Workload;
use crate::status_page::browser::Browser;
use crate::support::*;

const COUNTING_SCRIPT: &str =
    "function fire(p) { state.n = (state.n ?? 0) + 1; emit({ ...p, value: state.n }) }";

fn wal_files(node: &DataNode) -> BTreeSet<std::path::PathBuf> {
    let folders = listed(&node.home.join("data/datanode/wal")).into_iter().filter(|path| path.is_dir());
    folders
        .flat_map(|folder| listed(&folder))
        .filter(|path| path.extension().is_some_and(|end| end == "wal"))
        .collect()
}

/// Flushes, and waits until IoTDB has deleted the WAL files that have a database's entries.
fn lose_log(node: &DataNode, database: &str) {
    let mut files = wal_files(node);
    files.retain(|file| file.to_string_lossy().contains(&format!("/{database}-")));
    assert!(!files.is_empty());
    node.sql("flush");
    wait_until("the WAL to go", || wal_files(node).is_disjoint(&files));
}

/// Writes these times in two WAL files, so that losing them is a gap wherever a reader stood.
fn write_and_lose(node: &DataNode, device: &str, times: Range<i64>) {
    let middle = times.start.midpoint(times.end);
    for part in [times.start..middle, middle..times.end] {
        write(node, device, part);
        lose_log(node, "root.ks");
    }
}

#[test]
fn flushes_during_a_stop_cost_no_point_and_logic_sees_each_point_once_and_in_order() {
    let iotdb = Iotdb::start(1, QUICK_DELETES);
    let node = &iotdb.nodes[0];
    let [all, sums, counted] = [(); 3].map(|()| Receiver::start());
    let logic = format!(
        "[sinks.sums]\n{}[sinks.counted]\n{}[triggers]
         sums = {{ path = 'root.ks', window.size = 10, select = 'sum(value)', sinks = ['sums'] }}
         counted = {{ path = 'root.ks', script = 'count.js', sinks = ['counted'] }}",
        sums.sink(),
        counted.sink()
    );
    let mut sidecar = Sidecar::new(&Sidecar::route(&node.healing_source(), &all.sink(), &logic));
    sidecar.add_script("count.js", COUNTING_SCRIPT);
    sidecar.start();
    write(node, "root.ks.d", 0..15);
    all.accepted.wait_for(15);
    sidecar.stop();

    Workload::create_schema(node);
    let mut workload = Workload::new(1_767_225_600_000);
    for round in 0..3 {
        workload.rows(node);
        workload.table_rows(node);
        workload.tablet(node, "root.fleet.`truck-7`", 30, true);
        write_and_lose(node, "root.ks.d", 15 + 30 * round..45 + 30 * round);
    }
    write(node, "root.ks.d", 105..120);
    sidecar.start();
    write(node, "root.ks.d", 120..130);

    let stored = node.stored_points();
    wait_for_same_points(|| all.accepted.upserted(), &stored);
    let windows = (0..13).map(|window| point("root.ks.d", "s", window * 10, window * 100 + 45));
    assert_eq!(sums.accepted.wait_for(13), Vec::from_iter(windows));
    let counts = counted
        .accepted
        .wait_for(130)
        .into_iter()
        .map(|point| (point.timestamp, point.value.parse().unwrap()));
    assert!(counts.eq((0..130).map(|time| (time, (time + 1) as f64))));
    sidecar.wait_for_metric("gaps_open", 0);
    assert_eq!(all.accepted.count(), stored.len(), "no point comes twice");
    assert!(!sidecar.log().contains("out of order"));
    sidecar.assert_metrics_add_up();

    sidecar.restart();
    let shown = gaps(&sidecar).into_iter().find(|gap| gap["devices"] == json!(["root.ks.d"])).unwrap();
    assert_eq!(
        ["state", "reason", "from", "to", "points"].map(|key| shown[key].clone()),
        [
            json!("healed"),
            json!("vanished"),
            json!("1970-01-01T00:00:00Z"),
            json!("1970-01-01T00:00:00.104Z"),
            json!(90)
        ]
    );
    assert!(sidecar.sql("SHOW GAPS").contains("vanished"));
}

#[test]
fn a_gap_stays_open_until_there_is_a_login_that_may_read_and_a_server_that_answers() {
    let iotdb = Iotdb::start(1, QUICK_DELETES);
    let (node, receiver) = (&iotdb.nodes[0], Receiver::start());
    let config = |source: &str| Sidecar::route(source, &receiver.sink(), "");
    let mut sidecar = Sidecar::new(&config(&node.source())).started();
    write(node, "root.ks.d", 0..1);
    receiver.accepted.wait_for(1);
    sidecar.stop();
    write_and_lose(node, "root.ks.d", 1..10);
    sidecar.start();
    let says = |text: &'static str| {
        move |gap: &Value| gap["problem"].as_str().is_some_and(|said| said.contains(text))
    };
    let gap = wait_for_gap(&sidecar, says("with `username` and `password`"));
    assert_eq!([&gap["state"], &gap["devices"]], [&json!("open"), &json!(["root.ks.d"])]);
    assert_eq!(sidecar.metric("gaps_open"), 1.0);
    let page = Browser::showing(&sidecar);
    page.wait_for("#verdict", "Needs attention");
    page.wait_for("#gaps td", "root.ks.d");
    page.wait_for("#gaps td", "with `username` and `password`");

    let reader = source_of_new_user(node, "reader");
    sidecar.reload(&config(&reader));
    wait_for_gap(&sidecar, says("GRANT READ_DATA, READ_SCHEMA ON root.`ks`.** TO USER `reader`"));
    assert!(said(&sidecar.output(&["check", "--connect"])).contains("the login may read nothing"));
    write(node, "root.ks.d", 10..11);
    receiver.accepted.wait_for(2);

    node.sql("GRANT READ_DATA, READ_SCHEMA ON root.`ks`.** TO USER `reader`");
    let gate = Gate::to(node.rpc_port);
    *gate.breaks_at.lock() = Some("SELECT");
    sidecar.reload(&config(&format!("{reader}address = '127.0.0.1:{}'\nheal_timeout = '1s'", gate.port)));
    write(node, "root.ks.d", 11..12);
    sidecar.wait_for_log("live points go on, and the heal follows");
    receiver.accepted.wait_for(3);
    *gate.breaks_at.lock() = None;
    wait_for_gap(&sidecar, |gap| gap["state"] == "healed");
    receiver.accepted.wait_for(12);
    assert_eq!(receiver.accepted.times(), [0, 10, 11, 1, 2, 3, 4, 5, 6, 7, 8, 9]);
    page.wait_for("#gaps td", "healed, 9 points forwarded");
    assert!(sidecar.output(&["check", "--connect"]).status.success());
    assert!(!sidecar.log().contains(PASSWORD));
}

#[test]
fn a_slow_heal_resumes_after_a_kill_and_a_later_write_keeps_its_value() {
    let iotdb = Iotdb::start(1, QUICK_DELETES);
    let (node, receiver) = (&iotdb.nodes[0], Receiver::start());
    let source = node.healing_source() + "max_query_rate = 1000";
    let mut sidecar = Sidecar::new(&Sidecar::route(&source, &receiver.sink(), "")).started();
    write(node, "root.ks.d0", 0..1);
    receiver.accepted.wait_for(1);
    sidecar.stop();
    for device in 0..9 {
        write(node, &format!("root.ks.d{device}"), 1..1000);
    }
    write_and_lose(node, "root.ks.d9", 0..1000);
    sidecar.start();
    wait_for_gap(&sidecar, |gap| gap["points"].as_u64() > Some(1000));
    node.sql("insert into root.ks.d9(time, s) values (5, -1)");
    node.sql("insert into root.ks.d0(time, s) values (5, -1)");
    sidecar.kill();
    sidecar.start();
    let stored = node.stored_points();
    wait_for_same_points(|| receiver.accepted.upserted(), &stored);
    sidecar.wait_for_metric("gaps_open", 0);
    assert!((1..stored.len() - 900).contains(&(sidecar.metric("points_queried_total") as usize)));
    assert_eq!(receiver.accepted.upserted(), stored);
}

#[test]
fn a_load_that_follows_a_delete_is_forwarded_after_it_and_a_device_without_points_is_reported() {
    let iotdb = Iotdb::start(1, QUICK_DELETES);
    let (node, (receiver, changes)) = (&iotdb.nodes[0], Receiver::of_any_json());
    let sink = receiver.sink() + "format = 'changes'";
    let config = Sidecar::route(&node.healing_source(), &sink, "on = ['insert', 'delete']");
    let mut sidecar = Sidecar::new(&config);
    let tsfile = sidecar.path("1-1-0-0.tsfile");
    node.make_tsfile("ks", "insert into root.ks.d(time, corrected) values (5, 1.5)", &tsfile);
    sidecar.start();
    write(node, "root.ks.d", 0..1);
    wait_until("the first point", || !changes.lock().is_empty());
    sidecar.stop();

    write(node, "root.ks.erased", 0..1);
    write_and_lose(node, "root.ks.d", 1..10);
    // This point is not flushed, and so keeps the deletes in the log.
    write(node, "root.ks.d", 10..11);
    node.sql("delete from root.ks.erased.*");
    node.sql("delete from root.ks.d.* where time <= 5");
    node.sql(&format!("load '{}'", tsfile.display()));
    sidecar.start();
    wait_until("the loaded point after the deletes", || {
        let changes = changes.lock();
        let deletes = |change: &Value| change["op"] == "delete" && change["device"] == "root.ks.d";
        let mut later = changes.iter().skip_while(|change| !deletes(change));
        later.any(|change| change["measurement"] == "corrected" && change["op"] != "delete")
    });
    assert!(sidecar.log().lines().any(|line| line.contains("gap_not_found") && line.contains("ks.erased")));
}

#[test]
fn damage_a_load_and_a_crash_before_the_log_is_written_are_healed() {
    // Under ASYNC with this delay, a write can be flushed and never logged.
    let mut iotdb = Iotdb::start(1, "wal_mode=ASYNC\nwal_async_mode_fsync_delay_in_ms=3");
    let (node, receiver) = (&mut iotdb.nodes[0], Receiver::start());
    let mut sidecar = Sidecar::new(&Sidecar::route(&node.healing_source(), &receiver.sink(), ""));
    let tsfile = sidecar.path("1-1-0-0.tsfile");
    node.make_tsfile("imported", "insert into root.imported.d(time, s) values (1, 1.5), (2, 2.5)", &tsfile);
    sidecar.start();
    write(node, "root.ks.d", 0..1);
    receiver.accepted.wait_for(1);

    sidecar.stop();
    let file = wal_files(node).into_iter().rfind(|file| file.to_string_lossy().contains("root.ks")).unwrap();
    let len = || file.metadata().unwrap().len();
    let mut starts = Vec::new();
    for time in 1..4 {
        starts.push(len());
        write(node, "root.ks.d", time..time + 1);
        wait_until("the entry", || Some(&len()) > starts.last());
    }
    // The byte after a segment's header is the type of its first entry.
    std::fs::OpenOptions::new().write(true).open(&file).unwrap().write_all_at(&[99], starts[0] + 5).unwrap();
    sidecar.start();
    assert_eq!(wait_for_gap(&sidecar, |gap| gap["state"] == "healed")["reason"], "damaged");
    receiver.accepted.wait_for(4);
    assert_eq!(receiver.accepted.times(), [0, 1, 2, 3]);

    node.sql(&format!("load '{}'", tsfile.display()));
    assert_eq!(
        receiver.accepted.wait_for(6)[4..],
        [point("root.imported.d", "s", 1, 1.5), point("root.imported.d", "s", 2, 2.5)]
    );

    // The log loses its end, as it does when IoTDB is killed between a flush and the log's next write.
    sidecar.stop();
    let file = wal_files(node).into_iter().rfind(|file| file.to_string_lossy().contains("root.ks")).unwrap();
    let intact_len = file.metadata().unwrap().len();
    write(node, "root.ks.d", 4..8);
    let sealed = node.data_files(".resource").len();
    let saved = sidecar.path("saved.wal");
    std::fs::copy(&file, &saved).unwrap();
    node.sql("flush");
    wait_until("a sealed file", || node.data_files(".resource").len() > sealed);
    node.stop(Signal::KILL);
    for later in wal_files(node).into_iter().filter(|later| later.parent() == file.parent()) {
        std::fs::remove_file(later).unwrap();
    }
    std::fs::write(&file, &std::fs::read(saved).unwrap()[..intact_len as usize]).unwrap();
    sidecar.start();
    node.start_again();
    write(node, "root.ks.d", 8..9);
    receiver.accepted.wait_for(11);
    assert_eq!(receiver.accepted.times()[6..], [4, 5, 6, 7, 8]);
    let reasons = Vec::from_iter(gaps(&sidecar).into_iter().map(|gap| gap["reason"].clone()));
    assert_eq!(reasons, ["damaged", "loaded", "restarted"]);
}

#[test]
fn under_simple_consensus_a_heal_passes_over_the_files_that_were_forwarded() {
    let protocol = "data_region_consensus_protocol_class=org.apache.iotdb.consensus.simple.SimpleConsensus";
    let mut iotdb =
        Iotdb::start(1, &format!("{protocol}\ntimestamp_precision=ns\ndn_data_dirs=data/datanode/data,more"));
    let (node, receiver) = (&mut iotdb.nodes[0], Receiver::start());
    write(node, "root.ks.old", 0..100);
    node.sql("flush");
    let mut sidecar = Sidecar::new(&Sidecar::route(&node.healing_source(), &receiver.sink(), "")).started();
    write(node, "root.ks.d", 0..10);
    receiver.accepted.wait_for(10);
    sidecar.stop();
    write(node, "root.ks.d", 10..20);
    node.table_sql("", "create database site");
    node.table_sql("site", "create table t (id string tag, v int32 field)");
    node.table_sql("site", "insert into t(time, id, v) values (1, 'a', 1)");
    node.restart(Signal::TERM);
    sidecar.start();
    let mut expected = node.stored_points();
    expected.retain(|point| point.device != "root.ks.old");
    wait_for_same_points(|| receiver.accepted.upserted(), &expected);
    sidecar.wait_for_metric("gaps_open", 0);
    assert_eq!(receiver.accepted.count(), expected.len());
}
