//! Deletes, and the format that carries them.

use serde_json::{Value, json};

use crate::support::*;

const ROW: &str = r#"[
{"device":"root.k.t.a","measurement":"x","timestamp":1,"value":1,"op":"insert","type":"INT32","precision":"us","key":{"id":"a"},"write_time":1},
{"device":"root.k.t.a","measurement":"y","timestamp":1,"value":9,"op":"insert","type":"INT32","precision":"us","key":{"id":"a"},"write_time":1},
{"device":"root.k.t.a","measurement":"m","timestamp":1,"value":[9007199254740993],"op":"insert","type":"JSON","precision":"us","key":{"id":"a"},"element":"e"},
{"device":"root.k.t.a","measurement":"z","timestamp":1,"value":null,"op":"delete","type":null,"precision":"us","key":{"id":"a"},"write_time":1}]"#;

fn row() -> Vec<Value> {
    serde_json::from_str(ROW).unwrap()
}

#[test]
fn iotdbs_deletes_reach_the_triggers_that_ask_for_them_and_whose_path_they_touch() {
    let (receiver, changes) = Receiver::of_any_json();
    let source = format!(
        "[sources.db]\ntype = 'iotdb_wal'\ndirs = ['{}']\nstart = 'beginning'",
        fixture("2.0.10", "wal").display()
    );
    let run = |trigger: &str| {
        let config = format!(
            "{source}\n[sinks.out]\n{}format = 'changes'\n[triggers.t]\nsinks = ['out']\n{trigger}",
            receiver.sink()
        );
        assert!(Sidecar::new(&config).output(&["run", "--once"]).status.success());
        let mut all = std::mem::take(&mut *changes.lock());
        all.dedup();
        all
    };
    let expected = json!({
        "device": "root.plant.d1", "measurement": "int32_v", "timestamp": 1_767_225_601_000i64, "value": null, "op": "delete", "type": null,
        "precision": "ms", "range": {"from": 1_767_225_601_000i64, "to": 1_767_235_601_000i64},
    });
    assert_eq!(run("path = 'root.plant.d1'\non = ['DELETE']"), [expected]);
    let touched = run("path = 'root.*.a1.no_such_series'\non = ['insert', 'delete']");
    assert_eq!(
        Vec::from_iter(touched.iter().map(|change| json!([change["device"], change["measurement"]]))),
        [json!(["root.plant.a1", "*"])]
    );
    let inserts = run("path = 'root.plant'");
    assert!(!inserts.is_empty() && inserts.iter().all(|change| change["op"] == "insert"));
}

#[test]
fn a_filter_a_script_and_a_store_pass_changes_on_with_their_details() {
    let broker = Mosquitto::start();
    let sinks = ["filter", "script", "store", "plain"].map(|name| (name, Receiver::of_any_json()));
    let tables = sinks.iter().map(|(name, (receiver, _))| {
        format!(
            "[sinks.{name}]\n{}format = '{}'\n",
            receiver.sink(),
            if *name == "plain" { "points" } else { "changes" }
        )
    });
    let triggers =
        "[triggers.f]\npath = 'root'\nwhere = 'value > 5'\non = ['insert', 'delete']\nsinks = ['filter']
[triggers.s]\npath = 'root'\nscript = 's.js'\nsinks = ['script']
[triggers.p]\npath = 'root'\nsinks = ['plain']
[triggers.b]\npath = 'root.k.t.a.x'\nevent = 'before'\nselect = 'value + 1'\nsources = ['stored']";
    let stored = broker.source("in", "store = 'store'").replace("sources.in", "sources.stored");
    let sidecar = Sidecar::new(&format!(
        "{}{stored}{}{}",
        broker.source("in", ""),
        String::from_iter(tables),
        triggers.replace("'root'\n", "'root'\nsources = ['in']\n")
    ));
    let script = "function fireRow(row) {
      row.changes.forEach((change) => emit(change));
      emit({ device: row.device, measurement: 'seen', timestamp: row.timestamp, value: [row.key, row.values] });
    }";
    sidecar.add_script("s.js", script);
    let _sidecar = sidecar.started();
    broker.publish("in", ROW);
    let got = |number: usize, count: usize| {
        let changes = &sinks[number].1.1;
        wait_until("the changes", || changes.lock().len() >= count);
        changes.lock().clone()
    };
    assert_eq!(got(0, 3), row()[1..]);
    assert_eq!(got(1, 5)[..4], row());
    assert_eq!(got(1, 5)[4]["value"], json!([{"id": "a"}, {"x": 1, "y": 9}]));
    assert_eq!(got(2, 4)[..2], row()[2..]);
    assert_eq!(got(2, 4)[2]["value"], 2);
    assert_eq!(Vec::from_iter(got(3, 2).iter().map(|point| point.as_object().unwrap().len())), [4, 4]);
}

#[test]
fn a_row_that_a_script_fails_on_is_dead_lettered_and_sent_again_whole() {
    let (broker, (receiver, changes)) = (Mosquitto::start(), Receiver::of_any_json());
    let config = Sidecar::route(
        &broker.source("in", ""),
        &(receiver.sink() + "format = 'changes'"),
        "script = 's.js'",
    );
    let mut sidecar = Sidecar::new(&config);
    sidecar.add_script("s.js", "function fireRow() { throw new Error('not yet') }");
    sidecar.start();
    broker.publish("in", ROW);
    sidecar.wait_for_metric("dead_letters", 1);
    sidecar.add_script("s.js", "function fireRow(row) { row.changes.forEach((change) => emit(change)) }");
    sidecar.reload(&config);
    sidecar.succeeds(&["dead-letters", "resend", "--all"]);
    wait_until("the row", || changes.lock().len() >= 4);
    assert_eq!(*changes.lock(), row());
}

#[test]
fn a_message_ends_with_a_row() {
    let receiver = Receiver::unrecorded();
    let sizes = std::sync::Arc::new(parking_lot::Mutex::new(Vec::new()));
    let shared = sizes.clone();
    receiver.answer(move |request| {
        shared.lock().push(serde_json::from_slice::<Vec<Value>>(&request.body).unwrap().len());
        "200"
    });
    let sidecar =
        Sidecar::forwarding(&(receiver.sink() + "format = 'changes'"), "batch_size = 10\nqueue_size = 16")
            .started();
    let mut wal = sidecar.wal("root.sg-1");
    for (rows, width, total) in [(100, 3, 300), (2, 25, 350)] {
        let columns =
            Vec::from_iter((0..width).map(|number| (format!("s{number}"), 1, vec![0; 4 * rows as usize])));
        wal.tablet("root.d", 0..rows, &columns);
        sidecar.wait_for_metric("points_delivered_total", total);
        let sizes = std::mem::take(&mut *sizes.lock());
        assert!(sizes.iter().all(|size| size % width == 0 && *size <= width.max(10)), "{sizes:?}");
    }
}
