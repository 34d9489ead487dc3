//! A sidecar that has forwarded some points, and then has nothing to do.

use std::time::{Duration, Instant};

use crate::counter::Counter;
use crate::report::{Report, Row, Target};
use crate::support::Sidecar;

const WATCHED: Duration = Duration::from_secs(20);

pub fn run(report: &mut Report) {
    let counter = Counter::start();
    let mut sidecar = Sidecar::forwarding(&counter.receiver.sink(), "").started();
    let start = Instant::now();
    sidecar.wal("root.plant-1").write("root.plant.d", 0..1000);
    let before = counter.finish(1000, start, sidecar.process());
    sidecar.wait_for_metric("points_delivered_total", 1000);
    std::thread::sleep(WATCHED);
    let percent = 100.0 * (sidecar.process().cpu_time_with_children() - before.cpu).div_duration_f64(WATCHED);
    let mebibytes = sidecar.process().memory("VmRSS") as f64 / f64::from(1 << 20);
    report.add(Row::new("Idle: memory, beside its limit", "MiB", [mebibytes, 12.0], Target::AtMost(1.0)));
    report.add(Row::new("Idle: CPU, beside its limit", "% of a core", [percent, 0.5], Target::AtMost(1.0)));

    report.growth_of("A start and 5 idle seconds: CPU for a trigger", ["triggers"], |[factor]| {
        let triggers = 100 * factor;
        let trigger = |number| format!("[triggers.t{number}]\npath = 'root.g{number}'\nsinks = ['out']\n");
        let more = String::from_iter((0..triggers).map(trigger));
        let mut sidecar = Sidecar::forwarding(&counter.receiver.sink(), &more).started();
        std::thread::sleep(Duration::from_secs(5));
        sidecar.process().cpu_time_with_children().as_secs_f64() / triggers as f64
    });
}
