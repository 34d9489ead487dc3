//! Triggers with logic beside plain forwarding, and the memory of many windows.

use crate::backlog::{Backlog, forward};
use crate::counter::Counter;
use crate::report::{Report, Row, Run, Target};

const SCRIPT: &str = "function fire(point) { if (point.timestamp % 100 == 0) emit(point) }";

pub fn run(report: &mut Report) {
    let usual = Backlog::usual(100);
    let (backlog, all) = (Backlog { length: usual.length / 2, ..usual }, usual.length / 2);
    let sliding = "window = { time = '100ms', step = '10ms' }\nselect = 'stddev(value) / max(value)'";
    let cases = [
        ("`where` that keeps all", "where = 'value >= 0'", all),
        ("`where` that keeps 1%", "where = 'value >= 0 AND timestamp % 100 = 0'", all / 100),
        ("`avg` of 100 points", "window.size = 100\nselect = 'avg(value)'", all / 100),
        ("`stddev` and `max` of 100 ms, each 10 ms", sliding, all / 10 - 10),
        ("A script that keeps 1%", "script = 's.js'", all / 100),
    ];
    report.rounds(|| {
        let plain = through(backlog, "", all).time;
        cases.map(|(case, keys, outputs)| {
            Row::rate(case, through(backlog, keys, outputs), plain, Target::None)
        })
    });

    let many = Backlog { devices: 10_000, measurements: 10, length: 61, rows_a_write: 1 };
    let plain = through(many, "", 61);
    for (case, window, outputs) in [
        ("100,000 series, `avg` of 30 ms", "{ time = '30ms' }", 2),
        ("The same, each 10 ms", "{ time = '30ms', step = '10ms' }", 4),
    ] {
        let ours = through(many, &format!("window = {window}\nselect = 'avg(value)'"), outputs);
        report.add(Row::memory(case, [ours, plain], Target::None));
    }
}

/// `outputs` are for each series. The run counts the points that go in.
fn through(backlog: Backlog, keys: &str, outputs: usize) -> Run {
    let counter = Counter::start();
    let mut sidecar = backlog.before(&counter.receiver.sink(), &format!("batch_size = 1000\n{keys}"));
    sidecar.add_script("s.js", SCRIPT);
    Run { points: backlog.points(), ..forward(&mut sidecar, &counter, outputs * backlog.series()) }
}
