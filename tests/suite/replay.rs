//! Sending a trigger's past again.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::support::*;

const SUMS: &str = "window.size = 3\nselect = 'sum(value)'";

/// The rows, and what else it said.
fn dry_run(sidecar: &Sidecar, more: &[&str]) -> (Vec<Value>, String) {
    let output = sidecar.command(&[&["replay", "all", "--dry-run"], more].concat()).output().unwrap();
    assert!(output.status.success(), "{}", said(&output));
    let rows =
        str::from_utf8(&output.stdout).unwrap().lines().map(|line| serde_json::from_str(line).unwrap());
    (rows.collect(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn the_points_between_two_times_are_sent_again_in_order_also_those_of_a_stop() {
    let receiver = Receiver::start();
    let sidecar = Sidecar::forwarding(&receiver.sink(), "queue_size = 100").started();
    let mut wal = sidecar.wal("root.sg-1");
    wal.write("root.before", 0..10);
    receiver.accepted.wait_for(10);
    sidecar.sql("STOP TRIGGER all");
    let from = Timestamp::now().to_string();
    for device in 0..4 {
        wal.write(&format!("root.d{device}"), 0..2500);
    }
    sidecar.wait_for_metric("points_in_total", 10_010);
    sidecar.sql("START TRIGGER all");
    let to = Timestamp::now().to_string();
    wal.write("root.after", 0..10);
    receiver.accepted.wait_for(20);
    let failures = std::sync::atomic::AtomicUsize::new(0);
    receiver.answer(move |_| {
        if failures.fetch_add(1, std::sync::atomic::Ordering::Relaxed).is_multiple_of(50) {
            "503"
        } else {
            "200"
        }
    });
    assert_eq!(
        sidecar.succeeds(&["replay", "all", "--from", &from, "--to", &to]),
        "Points sent again: 10000. Refused or failed on: 0.\n"
    );
    assert_eq!((receiver.accepted.count(), receiver.accepted.ledger(10_020).duplicates()), (10_020, 0));
    assert_eq!(sidecar.metric("points_replayed_total"), 10_000.0);
    sidecar.assert_metrics_add_up();
}

#[test]
fn unchanged_logic_gives_the_results_of_the_live_run_though_the_replay_begins_within_a_window() {
    let sidecar = Sidecar::forwarding("type = 'stdout'", SUMS).started();
    let mut wal = sidecar.wal("root.sg-1");
    wal.write("root.d", 0..4);
    sidecar.stdout.wait_for(1);
    let from = Timestamp::now().to_string();
    wal.write("root.d", 4..9);
    let live = sidecar.stdout.wait_for(3);
    sidecar.succeeds(&["replay", "all", "--from", &from]);
    assert_eq!(sidecar.stdout.wait_for(5)[3..], live[1..]);
    assert!(sidecar.succeeds(&["replay", "all", "--from", "1h"]).contains("runs anew"));
    assert_eq!(sidecar.stdout.wait_for(8)[5..], live);
}

#[test]
fn a_dry_run_shows_what_an_edited_trigger_would_have_done_and_what_the_journal_lacks() {
    let config = Sidecar::route(Sidecar::WAL_SOURCE, "type = 'stdout'", SUMS).replace("'root'", "'root.d'");
    let mut sidecar = Sidecar::new(&config).started();
    let mut wal = sidecar.wal("root.sg-1");
    for device in ["root.other", "root.d"] {
        wal.write(device, 0..4);
    }
    sidecar.stdout.wait_for(1);
    let (file, edited) =
        (sidecar.path("edited.toml"), config.replace("size = 3", "size = 2").replace("'root.d'", "'root'"));
    std::fs::write(&file, format!("password = '${{UNSET}}'\n{edited}")).unwrap();
    let (rows, said) = dry_run(&sidecar, &["--from", "1h", "--edited", file.to_str().unwrap()]);
    let row = |time, sum| json!({ "sink": "out", "device": "root.d", "measurement": "s", "timestamp": time, "value": sum });
    assert_eq!(rows, [row(0, 1), row(2, 5)]);
    assert!(
        said.contains("the source db has journalled only those series of root that a trigger needed"),
        "{said}"
    );
    assert_eq!(dry_run(&sidecar, &["--from", "1h"]).0, [row(0, 3)]);
    assert_eq!(sidecar.stdout.count(), 1);

    sidecar.reload(&edited);
    assert!(
        sidecar.succeeds(&["replay", "all", "--from", "1h"]).contains("has journalled only those series")
    );
    assert_eq!(sidecar.stdout.wait_for(3)[1..], [point("root.d", "s", 0, 1), point("root.d", "s", 2, 5)]);
}

#[test]
fn alerts_show_in_a_dry_run_with_their_timers_and_are_never_sent_again() {
    let (receiver, alerts) = Receiver::of_any_json();
    let sidecar =
        Sidecar::forwarding(&format!("{}format = 'alerts'", receiver.sink()), "alert.silent_for = '100ms'")
            .started();
    sidecar.wal("root.sg-1").write("root.d", 0..1);
    wait_until("the alert", || alerts.lock().len() == 1);
    let (rows, _) = dry_run(&sidecar, &["--from", "1h"]);
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["labels"])), [&alerts.lock()[0]["labels"]]);
    assert!(sidecar.succeeds(&["replay", "all", "--from", "1h"]).contains("out is left out"));
    assert_eq!(alerts.lock().len(), 1);
}

#[test]
fn a_replay_to_a_sink_that_is_down_says_why_it_waits_and_ends_when_its_caller_goes() {
    let receiver = Receiver::start();
    let sidecar = Sidecar::forwarding(&receiver.sink(), "").started();
    sidecar.wal("root.sg-1").write("root.d", 0..5000);
    receiver.accepted.wait_for(5000);
    receiver.answer(|_| "503");
    let (sender, lines) = std::sync::mpsc::channel();
    let replay = Process::start_reading(
        &mut sidecar.command(&["replay", "all", "--from", "1h", "--json"]),
        move |line| drop(sender.send(line.to_owned())),
    );
    wait_until("the error to show", || lines.try_iter().any(|line| line.contains("503")));
    assert_eq!(sidecar.metric("sink_up"), 0.0);
    drop(replay);
    sidecar.wait_for_metric("sink_up", 1);
}

#[test]
fn a_replay_that_the_journal_s_trimming_overtakes_fails() {
    let receiver = Receiver::start();
    let more = "queue_size = 10\n[journal]\nmax_size = '1MiB'\nkeep = ['root']";
    let sidecar = Sidecar::new(
        &Sidecar::route(Sidecar::WAL_SOURCE, &receiver.sink(), more).replacen("'root'", "'root.d'", 1),
    )
    .started();
    let mut wal = sidecar.wal("root.sg-1");
    let mut write = |device: &str, rounds: std::ops::Range<i64>| {
        for round in rounds {
            wal.write_text(device, round * 50..(round + 1) * 50, &"x".repeat(1000));
            sidecar.wait_for_metric("points_in_total", (round as usize + 1) * 50);
        }
    };
    write("root.d", 0..12);
    sidecar.wait_for_metric("points_delivered_total", 600);
    receiver.answer(|_| "503");
    let replay = Process::start(&mut sidecar.command(&["replay", "all", "--from", "1h"]));
    sidecar.wait_for_metric("sink_up", 0);
    write("root.other", 12..50);
    receiver.answer(|_| "200");
    wait_until("the replay to fail", || replay.log().contains("the replay is incomplete"));
}
