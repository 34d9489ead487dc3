//! The same work with more triggers, series, devices or backlog, beside the usual size.

use crate::backlog::{Backlog, forward};
use crate::counter::Counter;
use crate::report::{Report, Row, Target};
use crate::support::Sidecar;

const BATCHES: &str = "[forward]\nbatch_size = 1000";
const WITHIN: Target = Target::AtMost(1.5);

pub fn run(report: &mut Report) {
    let (usual, counter) = (Backlog::usual(100), Counter::start());
    let before = |backlog: Backlog| (backlog.before(&counter.receiver.sink(), BATCHES), backlog.points());
    let run = |(sidecar, points): &mut (Sidecar, usize)| forward(sidecar, &counter, *points);
    let shorter = Backlog { length: usual.length / 10, ..usual };

    let mut small = before(usual);
    let (mut devices, mut series) =
        (before(Backlog { devices: 1000, ..shorter }), before(Backlog { measurements: 100, ..shorter }));
    let mut triggers = before(Backlog { devices: 1000, ..shorter });
    let trigger =
        |number| format!("triggers.t{number} = {{ path = 'root.plant.d{number}', sinks = ['out'] }}\n");
    let (all, sink) = (String::from_iter((0..1000).map(trigger)), counter.receiver.sink());
    triggers.0.configure(&format!("{all}{}[sinks.out]\n{sink}{BATCHES}", Sidecar::WAL_SOURCE));
    let mut long = before(Backlog { length: usual.length * 10, ..usual });
    report.rounds(|| {
        let [triggers, devices, series, small, long] =
            [&mut triggers, &mut devices, &mut series, &mut small, &mut long].map(run);
        [
            Row::cpu("1,000 triggers, beside one", [triggers, devices], WITHIN),
            Row::cpu("Ten times the devices", [devices, small], WITHIN),
            Row::cpu("Ten times the series of a device", [series, small], WITHIN),
            Row::cpu("Ten times the backlog", [long, small], WITHIN),
            Row::memory("Ten times the backlog: memory", [long, small], WITHIN),
        ]
    });
    report.rounds(|| {
        let runs = [10_000, 1000].map(|measurements| {
            let rows =
                Backlog { devices: 1, measurements, length: 4_000_000 / measurements, rows_a_write: 1 };
            let filter = format!("where = 'value >= 0'\n{BATCHES}");
            forward(&mut rows.before(&counter.receiver.sink(), &filter), &counter, rows.points())
        });
        [Row::cpu("A filter on rows of 10,000 measurements, beside 1,000", runs, WITHIN)]
    });
}
