//! What is read and written follows what has changed, and not what exists.

use super::*;

/// Returns the bytes that the sidecar writes for some points of one trigger, each of which has its progress saved.
fn written_beside(idle_triggers: usize) -> u64 {
    let receiver = Receiver::start();
    let triggers = (0..=idle_triggers)
        .map(|number| trigger(&format!("t{number}"), &format!("root.g{number}"), "out", ""));
    let mut sidecar = with_wal(&[sink("out", &receiver), triggers.collect()]).started();
    let (mut wal, state) = (sidecar.wal("root.sg-1"), sidecar.path("data/state.redb"));
    let before = sidecar.process().io("wchar");
    for time in 0..5 {
        let saved = || state.metadata().unwrap().modified().unwrap();
        let last = saved();
        wal.write("root.g0.d", time..time + 1);
        wait_until("a save", || saved() != last && receiver.accepted.count() > time as usize);
    }
    sidecar.process().io("wchar") - before
}

#[test]
fn the_progress_of_idle_triggers_is_not_written() {
    let [alone, beside_many] = [0, 1000].map(written_beside);
    assert!(beside_many < 3 * alone, "{alone} bytes became {beside_many}");
}

#[test]
fn an_idle_trigger_does_not_hold_the_journal_and_misses_nothing_after_a_crash() {
    let (busy, idle) = (Receiver::unrecorded(), Receiver::start());
    let mut sidecar = with_wal(&[
        "[journal]\nmax_size = '1MiB'\nwhen_full = 'block'\n".into(),
        sink("busy", &busy),
        sink("idle", &idle),
        trigger("busy", "root.busy", "busy", "batch_size = 1000"),
        trigger("idle", "root.idle", "idle", ""),
        trigger(
            "counts",
            "root.idle",
            "idle",
            "window.size = 2\nselect = 'sum(value)'\ninto = 'root.sums.s'",
        ),
    ])
    .started();
    let mut wal = sidecar.wal("root.sg-1");
    wal.write("root.idle", 1..2);
    for first in (0..300_000).step_by(1000) {
        wal.write("root.busy", first..first + 1000);
    }
    sidecar.wait_for_metric("points_delivered_total trigger=busy", 300_000);
    sidecar.kill();
    wal.write("root.idle", 2..3);
    sidecar.start();
    let expected =
        [point("root.idle", "s", 1, 1), point("root.idle", "s", 2, 2), point("root.sums", "s", 1, 3)];
    assert_same_points(&idle.accepted.wait_for(3), &expected);
}

#[test]
fn a_script_does_not_read_the_outputs_of_the_others() {
    const SCRIPTS: usize = 30;
    let receiver = Receiver::start();
    let triggers =
        (0..SCRIPTS).map(|number| trigger(&format!("t{number}"), "root", "out", "script = 's.js'"));
    let mut sidecar = with_wal(&[sink("out", &receiver), triggers.collect()]);
    sidecar.add_script("s.js", "function fire(point) { emit(point); }");
    sidecar.start();
    let (mut wal, before) = (sidecar.wal("root.sg-1"), sidecar.process().io("syscr"));
    for time in 0..10 {
        wal.write("root.d", time..time + 1);
        receiver.accepted.wait_for(SCRIPTS * (time as usize + 1));
    }
    let reads_for_an_output = (sidecar.process().io("syscr") - before) as usize / receiver.accepted.count();
    assert!(reads_for_an_output < SCRIPTS, "{reads_for_an_output}");
}

#[test]
fn a_stop_does_not_wait_for_read_interval_and_reads_what_has_gathered() {
    let receiver = Receiver::start();
    let config = |more: &str| {
        Sidecar::route(&format!("{}read_interval = '1h'\n{more}", Sidecar::WAL_SOURCE), &receiver.sink(), "")
    };
    assert!(said(&Sidecar::new(&config("")).output(&["check"])).contains("needs `username` and `password`"));
    let login =
        format!("username = 'a'\npassword = 'b'\ndata_dirs = ['wal']\naddress = '127.0.0.1:{}'", free_port());
    let mut sidecar = Sidecar::new(&config(&login));
    let mut wal = sidecar.wal("root.sg-1");
    wal.write("root.d", 0..1);
    sidecar.start();
    receiver.accepted.wait_for(1);
    wal.write("root.d", 1..2);
    wal.write("root.d", 2..3);
    sidecar.stop();
    assert_eq!(receiver.accepted.times(), [0, 1, 2]);
}

/// Returns the single-point messages with these timestamps.
fn messages(times: std::ops::Range<i64>) -> Vec<(String, String)> {
    let json = |time| format!(r#"{{"device":"root.d","measurement":"s","timestamp":{time},"value":{time}}}"#);
    times.map(|time| ("in".into(), json(time))).collect()
}

#[test]
fn with_a_long_linger_steady_messages_share_a_frame_and_a_stop_loses_none() {
    let journal_sizes = ["5ms", "1s"].map(|linger| {
        let (broker, receiver) = (Mosquitto::with("max_inflight_messages 1000"), Receiver::start());
        let config = Sidecar::route(
            &broker.source("in", "qos = 0"),
            &receiver.sink(),
            &format!("linger = '{linger}'"),
        );
        let mut sidecar = Sidecar::new(&config).started();
        let mut publisher = Publisher::connect(broker.port).unwrap();
        for time in 0..200 {
            publisher.publish(&messages(time..time + 1)).unwrap();
            // The pause sets the rate of the messages.
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        sidecar.wait_for_metric("points_in_total", 200);
        let size = sidecar.metric("journal_size_bytes");
        sidecar.stop();
        assert_eq!(receiver.accepted.times(), Vec::from_iter(0..200));
        size
    });
    assert!(journal_sizes[1] < journal_sizes[0], "{journal_sizes:?}");
}

#[test]
fn a_long_linger_does_not_starve_a_broker_that_sends_one_message_at_a_time() {
    let (broker, receiver) = (Mosquitto::with("max_inflight_messages 1"), Receiver::start());
    let config = Sidecar::route(&broker.source("in", ""), &receiver.sink(), "linger = '1s'");
    let _sidecar = Sidecar::new(&config).started();
    let mut publisher = Publisher::connect(broker.port).unwrap();
    publisher.publish(&messages(0..2000)).unwrap();
    assert_eq!(receiver.accepted.ledger(2000).duplicates(), 0);
}
