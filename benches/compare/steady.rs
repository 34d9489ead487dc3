//! What a steady load costs, from MQTT and from the WAL, beside Telegraf. All run at once on the same points.

use std::time::{Duration, Instant};

use crate::counter::Counter;
use crate::mqtt::{BATCH_SIZE, FILTER, LIKE_THE_PEERS, Load};
use crate::peers::{Job, Peer};
use crate::report::{Report, Row, Target};
use crate::support::{Mosquitto, Process, Publisher, Sidecar, wait_until};

const WARM_UP_SECONDS: usize = 2;
const MEASURED_SECONDS: usize = 12;
const DEVICES: usize = 100;

pub fn run(report: &mut Report) {
    let Some(telegraf) = Peer::named().into_iter().find(|peer| peer.name == "Telegraf") else {
        eprintln!("the group steady needs `TELEGRAF`");
        return;
    };
    for (rate, points_a_second) in [("100", 100), ("10,000", 10_000)] {
        report.rounds(|| {
            let [mqtt, wal, by_default, theirs] = percent_of_a_core(&telegraf, points_a_second);
            [
                ("MQTT", mqtt, Target::AtMost(0.2)),
                ("WAL", wal, Target::AtMost(0.2)),
                ("MQTT with the default `linger`", by_default, Target::None),
            ]
            .map(|(source, ours, target)| {
                let case = format!("{rate} points a second, {source}, beside Telegraf");
                Row::new(&case, "% of a core", [ours, theirs], target)
            })
        });
    }
}

/// Returns the CPU of afterwrite on MQTT, on the WAL and on MQTT with its defaults, and then that of Telegraf.
fn percent_of_a_core(telegraf: &Peer, points_a_second: usize) -> [f64; 4] {
    let broker = Mosquitto::with("max_inflight_messages 20000");
    let counters = [0; 4].map(|_| Counter::start());
    let source = broker.source(FILTER, "");
    let mut sidecars = [
        (source.as_str(), &counters[0], LIKE_THE_PEERS),
        (Sidecar::WAL_SOURCE, &counters[1], LIKE_THE_PEERS),
        (source.as_str(), &counters[2], ""),
    ]
    .map(|(source, counter, more)| {
        Sidecar::new(&Sidecar::route(source, &counter.receiver.sink(), more)).started()
    });
    let mut wal = sidecars[1].wal("root.sg-1");
    let dir = tempfile::tempdir().unwrap();
    let job = Job {
        broker: broker.port,
        receiver: counters[3].receiver.port,
        batch_messages: BATCH_SIZE,
        format: "",
    };
    let peer = telegraf.start(dir.path(), job);
    wait_until("the subscriptions", || broker.count_in_log(&format!(" 1 {FILTER}")) == 3);

    let load = Load::new(1, points_a_second * (WARM_UP_SECONDS + MEASURED_SECONDS), DEVICES);
    let mut publisher = Publisher::connect(broker.port).unwrap();
    // One point at a time, or those of one millisecond.
    let step = points_a_second.div_ceil(1000);
    let mut run_seconds =
        |seconds: std::ops::Range<usize>| {
            let start = Instant::now();
            for (count, first) in
                (seconds.start * points_a_second..seconds.end * points_a_second).step_by(step).enumerate()
            {
                let due = Duration::from_secs_f64((count * step) as f64 / points_a_second as f64);
                std::thread::sleep(due.saturating_sub(start.elapsed()));
                publisher.publish(&load.messages[first..first + step]).unwrap();
                wal.rows((first..first + step).map(|row| {
                    (format!("root.sg.d{}", row % DEVICES), row as i64, [("s0", load.rows[row][0])])
                }));
            }
            start.elapsed()
        };
    let mut cpu_times = || {
        let [mqtt, wal, by_default] = sidecars.each_mut().map(|sidecar| &*sidecar.process());
        [mqtt, wal, by_default, &peer].map(Process::cpu_time_with_children)
    };
    run_seconds(0..WARM_UP_SECONDS);
    let before = cpu_times();
    let time = run_seconds(WARM_UP_SECONDS..WARM_UP_SECONDS + MEASURED_SECONDS);
    let after = cpu_times();
    for counter in &counters {
        wait_until("every point", || counter.points() == load.rows.len());
    }
    std::array::from_fn(|number| 100.0 * (after[number] - before[number]).div_duration_f64(time))
}
