//! The commands of the binary, with their output and exit codes.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use crate::support::*;

fn tail(dir: &Path, arguments: &[&str]) -> Output {
    afterwrite().arg("tail").arg(dir).args(arguments).arg("--once").output().unwrap()
}

fn printed(output: &Output) -> Vec<Point> {
    Point::from_lines(str::from_utf8(&output.stdout).unwrap())
}

#[track_caller]
fn assert_ends(output: &Output, code: i32, words: &str) {
    let text = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    assert!(output.status.code() == Some(code) && text.contains(words), "{}: {text}", output.status);
}

#[test]
fn tail_once_prints_what_was_written_to_each_release() {
    for (release, count) in RELEASES.into_iter().zip([9848, 15_630, 15_928, 15_928, 15_928]) {
        let output = tail(&fixture(release, "wal"), &[]);
        assert!(output.status.success() && output.stderr.is_empty(), "{release}");
        assert_eq!(printed(&output).len(), count);
        assert_same_points(&printed(&output), &written(release));
    }
}

#[test]
fn tail_takes_one_node_s_folder_and_a_path() {
    let output = tail(&fixture("2.0.10", "wal/root.plant-1"), &["root.*.d1.float*"]);
    let mut expected = written("2.0.10");
    expected.retain(|point| point.device == "root.plant.d1" && point.measurement.starts_with("float"));
    assert!(!expected.is_empty());
    assert_same_points(&printed(&output), &expected);
}

#[test]
fn tail_follows_new_writes_and_changes_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let mut wal = WalWriter::create(&dir.path().join("0"));
    let received = Received::default();
    let shared = received.clone();
    let on_line = move |line: &str| shared.push(format!("[{line}]").as_bytes());
    let _tail = Process::start_reading(afterwrite().arg("tail").arg(dir.path()), on_line);
    for time in 0..3 {
        wal.write("root.d", time..time + 1);
        received.wait_for(time as usize + 1);
    }
    assert_eq!(received.times(), [0, 1, 2]);
    assert_eq!(listed(dir.path()).iter().flat_map(|node| listed(node)).collect::<Vec<_>>(), [wal.path()]);
}

#[test]
fn tail_says_what_is_wrong() {
    let dir = tempfile::tempdir().unwrap();
    assert_ends(&tail(&dir.path().join("absent"), &[]), 1, "absent: No such file");
    assert_ends(&tail(dir.path(), &[]), 0, "there are no WAL files");
    assert_ends(&tail(dir.path(), &["sg.d1"]), 2, "a path starts with `root`");
    fs::write(dir.path().join("_0-0-1.wal"), "V9-WAL and more").unwrap();
    assert_ends(&tail(dir.path(), &[]), 1, "a newer IoTDB's format");
    assert_ends(&tail(&dir.path().join("_0-0-1.wal"), &[]), 2, "name the folder that holds it");
}

/// The reader's own tests try many more flips. These run under a limit, which a length taken on trust would pass.
#[test]
fn no_damaged_length_makes_tail_allocate_it() {
    let mut rng = fastrand::Rng::with_seed(1);
    for release in ["1.3.2-pre", "2.0.10", "2.0.11-pre"] {
        let dir = tempfile::tempdir().unwrap();
        let files: Vec<_> = listed(&fixture(release, "wal")).iter().flat_map(|node| listed(node)).collect();
        for version in 0..1000 {
            let mut bytes = fs::read(rng.choice(&files).unwrap()).unwrap();
            bytes.truncate(50_000);
            let zeros = (0..bytes.len().min(2000)).filter(|at| bytes[*at..].starts_with(&[0, 0]));
            if let Some(at) = rng.choice(zeros.collect::<Vec<_>>()) {
                bytes[at] ^= 1 << rng.u8(..8);
            }
            fs::write(dir.path().join(format!("_{version}-0-1.wal")), bytes).unwrap();
        }
        let mut limited = Command::new("sh");
        limited.args(["-c", r#"ulimit -d 65536 && exec "$0" tail "$1" --once >/dev/null"#]);
        let output = limited.arg(env!("CARGO_BIN_EXE_afterwrite")).arg(dir.path()).output().unwrap();
        assert_ends(&output, 1, "part of the WAL could not be read");
    }
}

#[test]
fn check_tells_a_valid_file_from_an_invalid_one_and_starts_nothing() {
    let sidecar = Sidecar::forwarding("type = 'stdout'", "");
    assert_ends(&sidecar.output(&["check"]), 0, "is valid (sources: 1, triggers: 1, sinks: 1)");
    sidecar.configure("[jornal]");
    for command in ["check", "run"] {
        assert_ends(
            &sidecar.output(&[command]),
            2,
            "afterwrite.toml:4: jornal: unknown key; did you mean `journal`?",
        );
    }
    assert!(!sidecar.path("data").exists());
}

#[test]
fn check_connect_reaches_every_source_and_sink() {
    let (mut broker, receiver) = (Mosquitto::start(), Receiver::answering("405"));
    let sources = format!("{}{}", Sidecar::WAL_SOURCE, broker.source("in", ""));
    let sidecar = Sidecar::new(&Sidecar::route(
        &sources,
        &receiver.sink(),
        &format!("[sinks.bus]\n{}", broker.sink("out")),
    ));
    let reached = "source db: reached\nsource in: reached\nsink bus: reached\nsink out: reached\n";
    assert_ends(&sidecar.output(&["check", "--connect"]), 0, reached);
    broker.stop();
    receiver.answer(|_| "401");
    fs::remove_dir(sidecar.path("wal")).unwrap();
    assert_ends(
        &sidecar.output(&["check", "--connect"]),
        1,
        "the check has failed for the source db, source in, sink bus, sink out",
    );
    assert_ends(&sidecar.output(&["check"]), 0, "is valid");
}

#[test]
fn iotdb_s_settings_that_stand_in_the_way_are_named() {
    let sidecar = Sidecar::new("[sources.db]\ntype = 'iotdb_wal'\nhome = 'iotdb'");
    fs::create_dir_all(sidecar.path("iotdb/conf")).unwrap();
    let settings = sidecar.path("iotdb/conf/iotdb-system.properties");
    fs::write(&settings, "").unwrap();
    assert_ends(&sidecar.output(&["check"]), 0, "set wal_async_mode_fsync_delay_in_ms=3");
    fs::write(&settings, "wal_mode=DISABLE").unwrap();
    for command in ["check", "run"] {
        assert_ends(&sidecar.output(&[command]), 2, "sources.db.home: IoTDB's WAL is off; set wal_mode");
    }
}

#[test]
fn prometheus_accepts_the_metrics_and_they_show_lag_and_latency() {
    let receiver = Receiver::answering("503");
    let sidecar =
        Sidecar::forwarding(&receiver.sink(), "[triggers.'a \"b\"\\']\npath = 'root.x'\nsinks = ['out']")
            .started();
    sidecar.wal("root.sg-1").write("root.d", 0..3);
    sidecar.wait_for_some("points_retried_total");
    assert!(sidecar.metric("lag_seconds") > 0.0 && sidecar.metric("journal_backlog_bytes") > 0.0);
    receiver.answer(|_| "200");
    sidecar.wait_for_metric("lag_bytes", 0);
    assert_eq!((sidecar.metric("lag_seconds"), sidecar.metric("latency_seconds_count")), (0.0, 1.0));
    assert!(sidecar.metric("latency_seconds_sum") >= 0.05);

    let mut promtool = Command::new("promtool");
    let promtool = promtool.args(["check", "metrics"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut promtool = promtool.expect("promtool; run scripts/install-servers");
    promtool.stdin.take().unwrap().write_all(sidecar.get("/metrics").1.as_bytes()).unwrap();
    assert_ends(&promtool.wait_with_output().unwrap(), 0, "");
}

#[test]
fn readiness_ends_with_the_signal_and_a_second_signal_hurries() {
    let gate = Gate::to(Receiver::start().port);
    gate.valve.shut();
    let route = Sidecar::route(Sidecar::WAL_SOURCE, &(Receiver::sink_at(gate.port) + "timeout = '1h'"), "");
    let mut sidecar = Sidecar::new(&format!("shutdown_timeout = '1h'\n{route}")).started();
    sidecar.wal("root.sg-1").write("root.d", 0..3);
    sidecar.wait_for_metric("queue_depth", 3);
    sidecar.process().signal(rustix::process::Signal::INT);
    sidecar.wait_for_log("stopping");
    assert_eq!((sidecar.get("/healthz").0, sidecar.get("/readyz").0), (200, 503));
    sidecar.stop();
    assert!(sidecar.log().lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()));
}

#[test]
fn a_missing_file_and_a_wrong_home_name_only_what_the_command_can_do() {
    let folder = tempfile::tempdir().unwrap();
    let run = |arguments: &[&str]| afterwrite().args(arguments).current_dir(&folder).output().unwrap();
    assert_ends(&run(&["check"]), 2, "there is no afterwrite.toml in this folder");
    let refused = said(&run(&["init", "."]));
    assert!(refused.contains("name IoTDB's home folder") && !refused.contains("dirs"), "{refused}");
    std::fs::write(folder.path().join("afterwrite.toml"), "[sources.db]\ntype = 'iotdb_wal'\nhome = 'iotbd'")
        .unwrap();
    assert_ends(&run(&["check"]), 0, "cannot run on this machine, which lacks the files of the source db");
}
