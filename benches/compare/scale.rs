//! The same work with more triggers, sinks, scripts or backlog, and with wider rows.

use crate::backlog::{Backlog, forward};
use crate::counter::Counter;
use crate::report::{Report, Row, Target};
use crate::support::Sidecar;

const BATCHES: &str = "[forward]\nbatch_size = 1000";
const WITHIN: Target = Target::AtMost(1.5);

pub fn run(report: &mut Report) {
    let (usual, counter) = (Backlog::usual(100), Counter::start());
    let sink = counter.receiver.sink();
    let before = |backlog: Backlog| (backlog.before(&sink, BATCHES), backlog.points());
    let run = |(sidecar, points): &mut (Sidecar, usize)| forward(sidecar, &counter, *points);
    // Shares 1,000 devices among so many triggers, which have the `more` keys, and those among so many sinks.
    let divided = |length: usize, triggers: usize, sinks: usize, more: &str| {
        let case = before(Backlog { devices: 1000, length, ..usual });
        let trigger = |number: usize| {
            // A trigger has at most 100 paths, so few triggers choose their devices by the last digit.
            let (start, end) = if triggers <= 10 { ("*", 10) } else { ("d", 1000) };
            let paths = Vec::from_iter(
                (number..end).step_by(triggers).map(|name| format!("root.plant.{start}{name}.*")),
            );
            format!("[triggers.t{number}]\npath = {paths:?}\nsinks = ['s{}']\n{more}\n", number % sinks)
        };
        let triggers = String::from_iter((0..triggers).map(trigger));
        let sinks = String::from_iter((0..sinks).map(|number| format!("[sinks.s{number}]\n{sink}")));
        case.0.add_script("s.js", "function fire(point) { emit(point) }");
        case.0.configure(&format!("{triggers}{sinks}{}{BATCHES}", Sidecar::WAL_SOURCE));
        case
    };

    let [mut many, mut one] = [1000, 1].map(|triggers| divided(usual.length / 10, triggers, 1, ""));
    let [mut long, mut short] =
        [usual.length, usual.length / 10].map(|length| before(Backlog { length: 5 * length, ..usual }));
    report.rounds(|| {
        let [many, one, long, short] = [&mut many, &mut one, &mut long, &mut short].map(run);
        [
            Row::cpu("1,000 triggers, beside one", [many, one], WITHIN),
            Row::new(
                "1,000 triggers: memory, beside its limit",
                "MiB",
                [many.mebibytes(), 64.0],
                Target::AtMost(1.0),
            ),
            Row::memory("Ten times the backlog: memory", [long, short], WITHIN),
        ]
    });
    report.growth("Forwarding triggers", ["triggers", "sinks"], |[triggers, sinks]| {
        run(&mut divided(500, 100 * triggers, 10 * sinks, ""))
    });
    report.growth("Triggers with a filter", ["triggers"], |[triggers]| {
        run(&mut divided(500, 10 * triggers, 1, "where = 'value >= 0'"))
    });
    report.growth("Triggers with a script", ["scripts"], |[scripts]| {
        run(&mut divided(100, 2 * scripts, 1, "script = 's.js'"))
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
