//! The journal's room is shared fairly.

use super::*;

#[test]
fn a_few_undelivered_points_survive_any_delivered_traffic_and_a_restart() {
    let ((up, ledger), down) = (Receiver::with_ledger(), Receiver::answering("503"));
    let mut sidecar = with_wal(&[
        "[journal]\nmax_size = '4MiB'\n".into(),
        sink("up", &up) + &trigger("busy", "root.busy", "up", "batch_size = 5000"),
        sink("down", &down) + &trigger("rare", "root.rare", "down", ""),
        trigger("copies", "root.rare.s", "down", "into = 'root.copy.s'"),
    ])
    .started();
    let mut wal = sidecar.wal("root.sg-1");
    for round in 0..50 {
        wal.write("root.rare", 2 * round..2 * round + 2);
        wal.write("root.busy", round * 20_000..(round + 1) * 20_000);
        ledger.wait_for((round as usize + 1) * 20_000);
        if round == 25 {
            assert_eq!(sidecar.metric("points_dropped_total"), 0.0);
            sidecar.kill();
            sidecar.start();
        }
    }
    assert!(sidecar.metric("journal_size_bytes") <= f64::from(4 << 20));
    down.answer(|_| "200");
    assert_eq!(down.accepted.ledger(200).duplicates(), 0);
    assert_eq!(sidecar.metric("points_dropped_total"), 0.0);
}

#[test]
fn one_trigger_s_outputs_cost_another_no_point() {
    let (up, down) = (Receiver::start(), Receiver::answering("503"));
    let sliding = "window = { time = '1d', step = '10s' }\nselect = 'avg(value)'";
    let sidecar = with_wal(&[
        "[journal]\nmax_size = '2MiB'\n".into(),
        sink("down", &down) + &trigger("big", "root.a", "down", sliding),
        sink("up", &up) + &trigger("filter", "root.b", "up", "where = 'value >= 0'"),
    ])
    .started();
    let mut wal = sidecar.wal("root.sg-1");
    for day in 0..100 {
        wal.write("root.a", day * 86_400_000..day * 86_400_000 + 1);
        wal.write("root.b", day * 10..(day + 1) * 10);
    }
    assert_eq!(up.accepted.ledger(1000).duplicates(), 0);
    sidecar.wait_for_some("points_dropped_total trigger=big");
    assert_eq!(sidecar.metric("trigger_points_dropped_total trigger=filter"), 0.0);
}

#[test]
fn nothing_is_acknowledged_into_a_deleted_data_dir() {
    let (broker, receiver) = (Mosquitto::start(), Receiver::answering("503"));
    let config = Sidecar::route(&broker.source("in", "client_id = 'fixed'"), &receiver.sink(), "");
    let mut sidecar = Sidecar::new(&config).started();
    // The source saves its session at the start, which makes the journal's first file.
    sidecar.wait_for_some("journal_size_bytes");
    std::fs::rename(sidecar.path("data"), sidecar.path("gone")).unwrap();
    std::fs::remove_dir_all(sidecar.path("gone")).unwrap();
    let message = |time| {
        ("in".into(), format!(r#"{{"device":"root.d","measurement":"s","timestamp":{time},"value":1}}"#))
    };
    Publisher::connect(broker.port).unwrap().publish(&Vec::from_iter((0..100).map(message))).unwrap();
    sidecar.wait_for_log("newest file was deleted");
    sidecar.wait_for_log("its folder was deleted");
    sidecar.kill();
    receiver.answer(|_| "200");
    sidecar.start();
    receiver.accepted.ledger(100);
}

#[test]
fn a_full_journal_of_small_frames_is_compressed_before_a_point_is_dropped() {
    const ROWS: i64 = 1000;
    let down = Receiver::answering("503");
    let mut sidecar =
        Sidecar::forwarding(&down.sink(), "queue_size = 50\n[journal]\nmax_size = '128KiB'").started();
    let mut wal = sidecar.wal("root.sg-1");
    let device = |row: i64| format!("root.plant.line{}.pump{}", row % 3, row % 7);
    let cells = |row: i64| [("temperature", row as f64 / 7.0), ("pressure", 0.5), ("flow", -1.5)];
    // Each row gets a frame of its own, which takes over 300 bytes with its checkpoint.
    for row in 0..ROWS {
        wal.rows([(device(row), row, cells(row))]);
        while sidecar.metric("points_journalled_total") <= 3.0 * row as f64 {
            sidecar.process().assert_running();
        }
    }
    assert_eq!(sidecar.metric("points_dropped_total"), 0.0);
    assert!(
        listed(&sidecar.path("data/journal"))
            .iter()
            .any(|file| file.ends_with("0000000000000000000.compacted"))
    );
    sidecar.kill();
    down.answer(|_| "200");
    sidecar.start();
    let expected =
        (0..ROWS).flat_map(|row| cells(row).map(|(name, value)| point(&device(row), name, row, value)));
    assert_same_points(&down.accepted.wait_for(3 * ROWS as usize), &Vec::from_iter(expected));
}
