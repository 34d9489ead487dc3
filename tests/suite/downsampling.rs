//! Windows beside IoTDB's own `GROUP BY`, and triggers that are changed by a statement.

use std::collections::BTreeMap;

use serde_json::json;

use crate::history::write;
use crate::support::*;

/// Each of our aggregates, with IoTDB's name for it.
const AGGREGATES: [(&str, &str); 7] = [
    ("count", "count"),
    ("sum", "sum"),
    ("avg", "avg"),
    ("min", "min_value"),
    ("max", "max_value"),
    ("first", "first_value"),
    ("last", "last_value"),
];
/// The starts of four days in Berlin. The second has 25 hours.
const DAYS: [&str; 4] = [
    "2025-10-25T00:00:00+02:00",
    "2025-10-26T00:00:00+02:00",
    "2025-10-27T00:00:00+01:00",
    "2025-10-28T00:00:00+01:00",
];
const DEVICES: [&str; 4] = ["l0.d0", "l0.d1", "l1.d0", "l1.d1"];
const HOUR: i64 = 3_600_000;

fn millis(time: &str) -> i64 {
    time.parse::<jiff::Timestamp>().unwrap().as_millisecond()
}

fn config(node: &DataNode) -> String {
    let select = AGGREGATES.map(|(name, _)| format!("{name} = '{name}(value)'")).join(", ");
    let mut config =
        format!("{}[sinks.local]\n{}\n", node.healing_source(), DataNode::native_sink_at(node.rpc_port));
    for (length, window) in [("hours", "time = '1h'"), ("days", "time = '1d', timezone = 'Europe/Berlin'")] {
        for (kind, keys, device) in
            [("series", "", "{{.node2}}.{{.node3}}"), ("lines", "group_by = ['node(2)']", "{{.node2}}")]
        {
            config += &format!(
                "[triggers.{kind}_{length}]\npath = ['root.**']\nexclude = ['root.agg']\nsinks = ['local']\n{keys}
                 window = {{ {window}, align = true, timestamp = 'start', grace = '10s', correct_for = '5d' }}
                 select = {{ {select} }}\ninto = 'root.agg.{kind}_{length}.{device}.{{{{.name}}}}'\n"
            );
        }
    }
    config
}

/// Values by our output's series and time, with six decimals.
type Results = BTreeMap<(String, i64), String>;

/// Asks IoTDB for the results of all four triggers.
fn grouped_by_iotdb(node: &DataNode) -> Results {
    let select = AGGREGATES.map(|(_, name)| format!("{name}(v)")).join(", ");
    let series = DEVICES.map(|device| ("series", device, String::from(device), ""));
    let lines = ["l0", "l1"].map(|line| ("lines", line, format!("{line}.*"), ", level = 2"));
    let mut results = Results::new();
    for (kind, name, devices, level) in series.into_iter().chain(lines) {
        // IoTDB's own days have 24 hours, so each is asked for with its length.
        let days = DAYS.array_windows().map(|[from, to]| ("days", *from, *to, millis(to) - millis(from)));
        for (length, from, to, step) in days.chain([("hours", DAYS[0], DAYS[3], HOUR)]) {
            let query = format!(
                "select {select} from root.plant.{devices} group by ([{from}, {to}), {step}ms){level}"
            );
            for row in node.select(&query).rows.iter().filter(|row| row[1] != 0) {
                for ((aggregate, _), value) in AGGREGATES.iter().zip(&row[1..]) {
                    let key =
                        (format!("root.agg.{kind}_{length}.{name}.{aggregate}"), row[0].as_i64().unwrap());
                    results.insert(key, format!("{:.6}", value.as_f64().unwrap()));
                }
            }
        }
    }
    results
}

fn written_back(node: &DataNode) -> Results {
    let stored = node.select(&format!("select ** from root.agg where time < {}", DAYS[3]));
    let mut results = Results::new();
    for row in &stored.rows {
        for (series, value) in stored.names.iter().zip(row).skip(1).filter(|(_, value)| !value.is_null()) {
            results.insert(
                (series.clone(), row[0].as_i64().unwrap()),
                format!("{:.6}", value.as_f64().unwrap()),
            );
        }
    }
    results
}

#[test]
fn shuffled_repeated_and_rewritten_points_give_what_group_by_does_through_kills_and_in_a_backfill() {
    let iotdb = Iotdb::start(1, "");
    let node = &iotdb.nodes[0];
    let mut sidecar = Sidecar::new(&config(node)).started();
    let mut rng = fastrand::Rng::with_seed(16);
    let insert = |device: &str, times: &[i64], values: &[f64]| {
        node.insert(&json!({
            "device": format!("root.plant.{device}"), "timestamps": times, "measurements": ["v"],
            "data_types": ["DOUBLE"], "values": [values],
        }));
    };
    for number in 1..=240 {
        let device = rng.usize(..DEVICES.len());
        // There are so few times that many come again. No two devices share one, which leaves no doubt about `first`.
        let mut times =
            Vec::from_iter((0..8).map(|_| millis(DAYS[0]) + rng.i64(0..73 * 5) * HOUR / 5 + device as i64));
        times.sort_unstable();
        times.dedup();
        let values = Vec::from_iter(times.iter().map(|_| f64::from(rng.i32(-400..400)) / 4.0));
        for _ in 0..rng.u8(1..3) {
            insert(DEVICES[device], &times, &values);
        }
        if number % 60 == 0 {
            // The second kill follows a checkpoint, and the others find work that none has saved.
            if number == 120 {
                wait_until("a checkpoint", || sidecar.metric("journal_backlog_bytes") == 0.0);
            }
            sidecar.kill();
            sidecar.start();
        }
    }
    for device in DEVICES {
        insert(device, &[millis(DAYS[3]) + 10_000], &[0.0]);
    }
    let expected = grouped_by_iotdb(node);
    assert!(expected.len() > 2500, "{}", expected.len());
    let wait_for_results = || {
        let difference = || {
            let ours = written_back(node);
            let mut keys = expected.keys().chain(ours.keys());
            keys.find(|key| expected.get(key) != ours.get(key))
                .map(|key| format!("{key:?} {:?}", (expected.get(key), ours.get(key))))
        };
        wait_until("IoTDB's results", || {
            difference().inspect(|difference| eprintln!("{difference}")).is_none()
        });
    };
    wait_for_results();
    assert_eq!(sidecar.metric("trigger_skipped_total reason=late"), 0.0);

    wait_until("all to be sent", || sidecar.metric("trigger_lag_bytes") + sidecar.metric("lag_bytes") == 0.0);
    node.sql("delete timeseries root.agg.**");
    assert!(
        sidecar.fails(&["backfill", "lines_days", "--path", "root.plant.l0.d0"]).contains("takes no `path`")
    );
    for trigger in ["series_hours", "series_days", "lines_hours", "lines_days"] {
        sidecar.succeeds(&["backfill", trigger]);
    }
    wait_for_results();
}

#[test]
fn a_backfill_has_the_latest_values_of_each_point_s_own_time() {
    let iotdb = Iotdb::start(1, "");
    let (node, receiver) = (&iotdb.nodes[0], Receiver::start());
    for device in ["a", "z"] {
        write(node, &format!("root.ks.{device}"), 10..14);
        node.sql(&format!("insert into root.ks.{device}(time, gain) values (9, 1), (12, 2)"));
    }
    node.sql("insert into root.ks.m(time, base) values (1, 100), (13, 200)");
    let logic = "select = 'value * latest.gain + latest(root.ks.m.base)'";
    let config = Sidecar::route(&node.healing_source(), &receiver.sink(), logic)
        .replace("path = 'root'", "path = 'root.ks.*.s'");
    let sidecar = Sidecar::new(&config).started();
    sidecar.succeeds(&["backfill", "all", "--from", "1970-01-01T00:00:00.011Z"]);
    let of_device =
        |device| [(11, 111.0), (12, 124.0), (13, 226.0)].map(|(time, value)| point(device, "s", time, value));
    assert_same_points(&receiver.accepted.wait_for(6), &["root.ks.a", "root.ks.z"].map(of_device).concat());
}

#[test]
fn a_replaced_trigger_keeps_its_backlog_its_windows_and_its_pause() {
    let receiver = Receiver::answering("503");
    let mut sidecar =
        Sidecar::new(&format!("{}[sinks.out]\n{}", Sidecar::WAL_SOURCE, receiver.sink())).started();
    let statement = |factor: i32| {
        format!(
            "CREATE OR REPLACE TRIGGER t AFTER INSERT ON root.a, root.b EXCLUDE root.a.x WITH ('sinks' = 'out',
             'window.time' = '10ms', 'window.grace' = '1ms', 'select.n' = 'count() * {factor}')"
        )
    };
    assert!(sidecar.sql(&statement(1)).contains("is created"));
    let mut wal = sidecar.wal("root.sg-1");
    wal.write("root.a.x", 0..50);
    wal.write("root.b", 0..15);
    sidecar.wait_for_metric("trigger_points_out_total", 1);
    assert!(sidecar.fails(&["sql", &statement(1).replace("count", "cuont")]).contains("did you mean"));
    assert!(sidecar.sql(&statement(100)).contains("is replaced"));
    sidecar.restart();
    wal.write("root.b", 15..22);
    receiver.answer(|_| "200");
    let values = Vec::from_iter(receiver.accepted.wait_for(2).into_iter().map(|point| point.value));
    assert_eq!(values, ["10", "1000"]);
    sidecar.sql("STOP TRIGGER t");
    assert!(sidecar.sql(&statement(2)).contains("stays stopped"));
    assert_eq!(sidecar.trigger("t")["state"], "stopped");
}

#[test]
fn a_shown_statement_makes_the_same_trigger_and_has_no_secret() {
    let triggers = r#"
        [triggers.'line-1']
        path = ['root.a.*.t', 'root.`b, c`.*.t']
        exclude = 'root.a.x'
        group_by = ['node(1)', "replace(lower(node(2)), 'a', 'b')"]
        window = { time = '1m', align = true, grace = '5s' }
        select = { Hi = 'max(value) * k', n = 'count()' }
        into = 'root.out.{{.node1}}.{{.name}}'
        with.k = 2
        overrides.'root.a.big'.label = "it's"
        sinks = ['out']
        [triggers.scripted]
        path = 'root.a'
        script = 's.js'
        with = { sinks = 'mine', api_token = 'hunter2', where = 'hunter2${PATH}' }
        endpoint = 'http://127.0.0.1:1/hunter2'"#;
    let mut sidecar =
        Sidecar::new(&format!("{}[sinks.out]\ntype = 'stdout'\n{triggers}", Sidecar::WAL_SOURCE));
    sidecar.add_script("s.js", "function fire() {}");
    sidecar.start();
    for name in ["`line-1`", "scripted"] {
        let shown = sidecar.sql(&format!("SHOW CREATE TRIGGER {name}"));
        assert!(!shown.contains("hunter2"), "{shown}");
        if name == "scripted" {
            assert!(sidecar.fails(&["sql", &shown]).contains("is masked"));
        }
        let filled = shown.replace("'******'", "'x'").replace("/******", "/x");
        let replacement = filled.replace("CREATE", "CREATE OR REPLACE");
        assert!(sidecar.fails(&["sql", &replacement]).contains("is changed only there"));
        sidecar.sql(&filled.replacen(name, "copy", 1));
        let shown = shown.replace("where' = '******'", "where' = 'x'");
        assert_eq!(sidecar.sql("SHOW CREATE TRIGGER copy"), shown.replacen(name, "copy", 1));
        sidecar.sql("DROP TRIGGER copy");
    }
    let shown = sidecar.sql("SHOW CREATE TRIGGER `line-1`");
    for part in ["ON root.a.*.t, root.`b, c`.*.t EXCLUDE root.a.x WITH", "'select.Hi' = ", "'it''s'"] {
        assert!(shown.contains(part), "{shown}");
    }
}
