//! Changing the configuration of a running process.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::json;

use crate::support::*;

#[test]
fn a_hundred_reloads_and_create_drop_cycles_cost_untouched_triggers_nothing() {
    let mut broker = Mosquitto::start();
    let (subscription, dead) = (broker.subscribe("out"), Receiver::answering("503"));
    let names = ["plain", "window", "script", "requeued"];
    let receivers = names.map(|_| Receiver::with_ledger());
    let sinks = String::from_iter(
        names
            .iter()
            .zip(&receivers)
            .map(|(name, (receiver, _))| format!("[sinks.{name}]\n{}", receiver.sink())),
    );
    let logic = ["", "where = 'value > 5'", "script = 'other.js'", "window.size = 3\nselect = 'max(value)'"];
    let config = |round: usize| {
        let trigger = |name: &str, sink: &str, more: &str| {
            format!("[triggers.{name}]\npath = 'root.sg'\nsinks = ['{sink}']\n{more}\n")
        };
        [
            format!(
                "{}{}{sinks}[sinks.bus]\n{}[sinks.dead]\n{}",
                Sidecar::WAL_SOURCE,
                broker.source("in", ""),
                broker.sink("out"),
                dead.sink()
            ),
            trigger("plain", "plain", "queue_number = 1"),
            trigger("bus", "bus", "queue_number = 1\nbatch_size = 1000"),
            // The window's output lacks a point unless its state still has the point before.
            trigger("window", "window", "window = { size = 2, step = 1 }\nselect = 'max(value)'"),
            trigger("script", "script", "script = 'count.js'"),
            trigger("requeued", "requeued", &format!("queue_number = {}", round % 5 + 1)),
            trigger("changing", "dead", logic[round % 4]),
            trigger(&format!("passing{}", round % 3), "dead", logic[round % 3]),
        ]
        .concat()
    };
    let mut sidecar = Sidecar::new(&config(0));
    // A variable outside `state` lasts only as long as the script is not loaded anew.
    sidecar.add_script("count.js", "const seen = {}; function fire(p) { seen[p.device] ??= 0; emit({ ...p, timestamp: seen[p.device]++ }) }");
    sidecar.add_script("other.js", "function fire(p) { emit(p) }");
    sidecar.start();
    let (mut wal, is_done) = (sidecar.wal("root.sg-1"), AtomicBool::new(false));
    let rounds = std::thread::scope(|scope| {
        let load = scope.spawn(|| {
            let rounds = (0..).take_while(|_| !is_done.load(Relaxed)).inspect(|round| {
                for device in 0..4 {
                    wal.write(&format!("root.sg.d{device}"), round * 20..(round + 1) * 20);
                }
                receivers[0].1.wait_for((*round as usize + 1) * 80);
            });
            rounds.count()
        });
        let _ends_the_load = Ending(&is_done);
        for round in 1..=100 {
            sidecar.reload(&config(round));
            let rest = [
                "WITH ('sinks' = 'dead')",
                "WITH ('sinks' = 'dead', 'where' = 'value > 1')",
                "AS 'other.js' WITH ('sinks' = 'dead')",
            ][round % 3];
            sidecar.sql(&format!(
                "CREATE TRIGGER t{} AFTER INSERT ON root.sg.d1 {rest}; DROP TRIGGER t{0}",
                round % 7
            ));
        }
        is_done.store(true, Relaxed);
        load.join().unwrap()
    });
    assert!(rounds > 100, "{rounds}");
    for ((_, ledger), count) in receivers.iter().zip([0, 4, 0, 0].map(|open| rounds * 80 - open)) {
        ledger.wait_for(count);
        assert_eq!(ledger.duplicates(), 0);
    }
    assert_eq!(subscription.received.ledger(rounds * 80).duplicates(), 0);
    assert_eq!((receivers[0].0.connections.load(Relaxed), broker.count_in_log(" as afterwrite-")), (1, 2));
    wait_until("the dropped triggers' metrics to go", || !sidecar.get("/metrics").1.contains("trigger=\"t"));
    let threads = fs::read_dir(format!("/proc/{}/task", sidecar.process().id())).unwrap();
    let workers = threads.filter(|thread| {
        fs::read_to_string(thread.as_ref().unwrap().path().join("comm"))
            .is_ok_and(|name| name == "triggers\n")
    });
    assert!(workers.count() <= 5);
}

struct Ending<'a>(&'a AtomicBool);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn an_invalid_file_leaves_the_old_configuration_running_and_says_so() {
    let valid = Sidecar::route(Sidecar::WAL_SOURCE, "type = 'stdout'", "");
    let mut sidecar = Sidecar::new(&valid).started();
    let mut wal = sidecar.wal("root.sg-1");
    for (time, (more, expected)) in (0..).zip([
        ("wher = 'x'", "afterwrite.toml:14: triggers.all.wher: unknown key"),
        ("script = 'missing.js'", "cannot read"),
        ("[sinks.b]\ntype = 'http'\nendpoint = 'https://h'\ntls.ca_file = 'missing.pem'", "missing.pem"),
    ]) {
        assert!(!sidecar.try_reload(&format!("{valid}{more}")));
        assert_eq!(sidecar.wait_for_log(expected)["level"], "ERROR");
        wal.write("root.d", time..time + 1);
        sidecar.stdout.wait_for(time as usize + 1);
    }
    fs::write(sidecar.path("afterwrite.toml"), "").unwrap();
    sidecar.wait_for_log("data_dir: changes only with a restart");
    sidecar.reload(&valid);
}

#[test]
fn a_corrected_address_receives_the_backlog_though_the_old_one_hangs() {
    let (right, wrong) = (Receiver::start(), Gate::to(Receiver::start().port));
    wrong.valve.shut();
    let mut sidecar =
        Sidecar::forwarding(&format!("{}timeout = '1h'", Receiver::sink_at(wrong.port)), "").started();
    sidecar.wal("root.sg-1").write("root.d", 0..10_000);
    sidecar.wait_for_metric("queue_depth", 2000);
    sidecar.reload(&Sidecar::route(Sidecar::WAL_SOURCE, &right.sink(), ""));
    assert_eq!(right.accepted.ledger(10_000).duplicates(), 0);
    sidecar.assert_metrics_add_up();
}

#[test]
fn a_swapped_link_to_a_script_is_noticed_and_its_state_is_kept() {
    let sidecar = Sidecar::forwarding("type = 'stdout'", "script = 'count.js'");
    let folder = sidecar.path("triggers");
    // As Kubernetes updates a mounted ConfigMap.
    let publish = |step: i64| {
        fs::create_dir_all(folder.join(format!("..{step}"))).unwrap();
        let script = format!(
            "function fire(p) {{ state.n = (state.n ?? 0) + {step}; emit({{ ...p, value: state.n }}) }}"
        );
        fs::write(folder.join(format!("..{step}/count.js")), script).unwrap();
        symlink(format!("..{step}"), folder.join("..data_tmp")).unwrap();
        fs::rename(folder.join("..data_tmp"), folder.join("..data")).unwrap();
    };
    publish(1);
    symlink("..data/count.js", folder.join("count.js")).unwrap();
    let sidecar = sidecar.started();
    let mut wal = sidecar.wal("root.sg-1");
    wal.write("root.d", 0..1);
    sidecar.stdout.wait_for(1);
    publish(100);
    sidecar.wait_for_metric("reloads_total result=success", 1);
    wal.write("root.d", 1..2);
    assert_eq!(sidecar.stdout.wait_for(2)[1], point("root.d", "s", 1, 101.0));
}

#[test]
fn a_renewed_certificate_is_noticed_and_the_backlog_goes_through() {
    let (own, wanted) = (Certificates::make(), Certificates::make());
    let receiver = Receiver::with_tls(wanted.acceptor());
    let sink = format!("{}{}", receiver.sink().replace("http:", "https:"), own.client_settings());
    let sidecar = Sidecar::forwarding(&sink, "").started();
    sidecar.wal("root.sg-1").write("root.d", 0..1);
    sidecar.wait_for_metric("sink_up", 0);
    for name in ["ca.pem", "client.pem", "client.key"] {
        fs::copy(wanted.path(name), own.path(name)).unwrap();
    }
    receiver.accepted.wait_for(1);
}

#[test]
fn sources_change_without_a_gap_or_a_duplicate() {
    let broker = Mosquitto::start();
    let config = |round: usize| {
        let sources = format!(
            "{}max_held = '{round}GiB'\n{}",
            Sidecar::WAL_SOURCE,
            broker.source("in", &format!("keep_alive = '{round}m'"))
        );
        Sidecar::route(&sources, "type = 'stdout'", "")
    };
    let mut sidecar = Sidecar::new(&Sidecar::route("", "type = 'stdout'", "")).started();
    let mut wal = sidecar.wal("root.sg-1");
    for round in 0..10 {
        sidecar.reload(&config(round as usize + 1));
        wal.write("root.log", round * 5000..(round + 1) * 5000);
        let lines = (round * 200..(round + 1) * 200).map(|time| {
            json!({ "device": "root.bus", "measurement": "s", "timestamp": time, "value": 1 }).to_string()
                + "\n"
        });
        broker.publish_with("in", &["-l"], &String::from_iter(lines));
    }
    assert_eq!(sidecar.stdout.ledger(52_000).duplicates(), 0);
    assert_eq!(sidecar.metric("gaps_total"), 0.0);
    sidecar.assert_metrics_add_up();
    sidecar.reload(&Sidecar::route("", "type = 'stdout'", ""));
    assert!(!sidecar.get("/metrics").1.contains("source="));
}

#[test]
fn the_address_the_log_and_the_journal_s_size_change_too() {
    let mut sidecar = Sidecar::forwarding("type = 'stdout'", "").started();
    let (file, taken) = (sidecar.path("afterwrite.toml"), Receiver::start());
    let listening = |port: u16| {
        format!("data_dir = 'data'\nadmin.listen = '127.0.0.1:{port}'\njournal.max_size = '1MiB'\n")
    };
    fs::write(&file, listening(taken.port)).unwrap();
    sidecar.wait_for_log("cannot listen on");
    assert_eq!(sidecar.metric("journal_max_size_bytes"), f64::from(1 << 30) * 10.0);
    let port = free_port();
    fs::write(&file, listening(port)).unwrap();
    assert!(!sidecar.process().wait_for_log("the configuration is reloaded").starts_with('{'));
    sidecar.address = format!("127.0.0.1:{port}");
    assert_eq!(sidecar.metric("journal_max_size_bytes"), f64::from(1 << 20));
}

#[test]
fn an_alert_goes_on_firing_at_an_alertmanager_that_is_added() {
    let managers = [Alertmanager::start(), Alertmanager::start()];
    let config = |count: usize| {
        let endpoints = Vec::from_iter(
            managers[..count].iter().map(|manager| format!("http://127.0.0.1:{}", manager.port)),
        );
        Sidecar::route(
            Sidecar::WAL_SOURCE,
            &format!("type = 'alertmanager'\nendpoints = {endpoints:?}"),
            "alert.when = 'value = 1'",
        )
    };
    let mut sidecar = Sidecar::new(&config(1)).started();
    let mut wal = sidecar.wal("root.sg-1");
    wal.write("root.d", 1..2);
    managers[0].wait_for(1);
    sidecar.reload(&config(2));
    managers[1].wait_for(1);
    wal.write("root.d", 2..3);
    for manager in &managers {
        manager.wait_for(0);
    }
}

#[test]
fn a_change_to_blocking_drops_nothing_from_a_journal_that_is_nearly_full() {
    let receiver = Receiver::answering("503");
    let config = |rule: &str| {
        let more = format!(
            "[triggers.logic]\npath = 'root.x'\nsinks = ['out']\nwhere = 'true'\n[journal]\nmax_size = '1MiB'\nwhen_full = '{rule}'"
        );
        Sidecar::route(Sidecar::WAL_SOURCE, &receiver.sink(), &more)
    };
    let mut sidecar = Sidecar::new(&config("drop_oldest")).started();
    let mut wal = sidecar.wal("root.sg-1");
    for round in 0..17 {
        wal.write_text("root.d", round * 50..(round + 1) * 50, &"x".repeat(1000));
        sidecar.wait_for_metric("points_in_total", (round as usize + 1) * 50);
    }
    sidecar.reload(&config("block"));
    receiver.answer(|_| "200");
    assert_eq!(
        (receiver.accepted.ledger(850).duplicates(), sidecar.metric("points_dropped_total")),
        (0, 0.0)
    );
}

#[test]
fn files_that_are_swapped_for_the_same_bytes_cause_no_reload() {
    let config =
        |size: usize| Sidecar::route(Sidecar::WAL_SOURCE, "type = 'stdout'", &format!("batch_size = {size}"));
    let mut sidecar = Sidecar::new(&config(1)).started();
    sidecar.configure(&config(1));
    // The first sample is taken after 15 checks of the files.
    wait_until("a sample", || {
        !sidecar.api("history", &[], &serde_json::Value::Null).1.contains(r#""uptime_seconds":[]"#)
    });
    assert_eq!(sidecar.metric("reloads_total"), 0.0);
    sidecar.configure(&config(2));
    sidecar.wait_for_log("the configuration is reloaded");
}
