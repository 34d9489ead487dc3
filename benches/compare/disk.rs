//! What a trickle of points writes to the disk. All cases run at once, since they count bytes and not time.

use std::io::Write;
use std::time::{Duration, Instant};

use crate::backlog::{DOUBLE, FIRST_TIME};
use crate::counter::Counter;
use crate::report::{Report, Row, Target};
use crate::support::{Sidecar, WalWriter, free_port, io_of};

/// The time between two points.
const STEP: Duration = Duration::from_millis(500);
/// The steps before the measurement, in which a new process may still save as often as it likes.
const WARM_UP: i64 = 60;
const MEASURED: i64 = 240;
const HOUR: i64 = 3600;

/// A sidecar, and the WAL that it reads.
struct Case {
    sidecar: Sidecar,
    wal: WalWriter,
}

impl Case {
    fn start(config: &str) -> Self {
        let sidecar = Sidecar::new(config);
        Self { wal: sidecar.wal("root.plant-1"), sidecar: sidecar.started() }
    }

    /// Writes one row of ten measurements for each of 30 devices.
    fn write_second(&mut self, second: i64) {
        let column = |number| (format!("s{number}"), DOUBLE, fastrand::f64().to_be_bytes().into());
        for device in 0..30 {
            let time = FIRST_TIME + 1000 * second;
            self.wal.tablet(
                &format!("root.plant.d{device}"),
                time..time + 1,
                &Vec::from_iter((0..10).map(column)),
            );
        }
    }
}

pub fn run(report: &mut Report) {
    let counter = Counter::start();
    let config = |source: &str, more: &str| {
        Sidecar::route(&format!("{}{source}", Sidecar::WAL_SOURCE), &counter.receiver.sink(), more)
    };
    let idle =
        (0..1000).map(|number| format!("[triggers.t{number}]\npath = 'root.g{number}'\nsinks = ['out']\n"));
    let seldom = format!(
        "read_interval = '1m'\nusername = 'a'\npassword = 'b'\ndata_dirs = ['wal']\naddress = '127.0.0.1:{}'",
        free_port()
    );
    let mut cases = [
        config("", ""),
        config("", &String::from_iter(idle)),
        config(&seldom, ""),
        config("", "window = { time = '1h', step = '1s' }\nselect = 'avg(value)'"),
    ]
    .map(|config| Case::start(&config));
    (0..HOUR).for_each(|second| cases[3].write_second(second));
    let mut bare = tempfile::tempfile().unwrap();

    let mut run_steps = |steps: std::ops::Range<i64>| {
        let counters =
            |cases: &mut [Case; 4]| cases.each_mut().map(|case| case.sidecar.process().io("write_bytes"));
        let (before, journal, start) =
            (counters(&mut cases), cases[3].sidecar.metric("journal_size_bytes"), Instant::now());
        let mut bare_bytes = 0;
        for (number, step) in (1..).zip(steps) {
            let [trickles @ .., windows] = &mut cases;
            for case in trickles {
                case.wal.write("root.plant.d", FIRST_TIME + step..FIRST_TIME + step + 1);
            }
            if step % 2 == 0 {
                windows.write_second(HOUR + step / 2);
            }
            let own = io_of("thread-self", "write_bytes");
            bare.write_all(&[0; 40]).and_then(|()| bare.sync_data()).unwrap();
            bare_bytes += io_of("thread-self", "write_bytes") - own;
            std::thread::sleep((STEP * number).saturating_sub(start.elapsed()));
        }
        let (after, grown) = (counters(&mut cases), cases[3].sidecar.metric("journal_size_bytes") - journal);
        let a_day = |bytes: f64| bytes / start.elapsed().as_secs_f64() * 86_400.0 / 1e6;
        (
            [0, 1, 2, 3].map(|case| a_day((after[case] - before[case]) as f64)),
            a_day(bare_bytes as f64),
            a_day(grown),
        )
    };
    run_steps(0..WARM_UP);
    let ([one, many, seldom, windows], bare, journal) = run_steps(WARM_UP..WARM_UP + MEASURED);
    for (case, figures, limit) in [
        ("Disk writes at 2 points a second", [one, bare], 1.5),
        ("The same beside 1,000 idle triggers", [many, bare], 1.5),
        ("The same with `read_interval`, beside its limit", [seldom, 100.0], 1.0),
        ("Disk writes of sliding windows", [windows, journal], 10.0),
    ] {
        report.add(Row::new(case, "MB a day", figures, Target::AtMost(limit)));
    }
    drop(cases);

    let windows = config("", "window = { time = '1h', step = '1s' }\nselect = 'avg(value)'");
    report.growth_of("Sliding windows: disk writes for a point", ["length"], |[length]| {
        let mut case = Case::start(&windows);
        let seconds = HOUR * length as i64 / 5;
        (0..seconds).for_each(|second| case.write_second(second));
        case.sidecar.wait_for_metric("trigger_points_in_total", 300 * seconds as usize);
        case.sidecar.process().io("write_bytes") as f64 / seconds as f64
    });
}
