//! Triggers with logic beside plain forwarding, and the memory of many windows.

use crate::backlog::{Backlog, forward, run_until};
use crate::counter::Counter;
use crate::report::{Report, Row, Run, Target};

const SCRIPT: &str = "function fire(point) { if (point.timestamp % 100 == 0) emit(point) }";

const GRACE: &str = "window = { time = '100ms', align = true, timestamp = 'start', grace = '10ms' }";
const THREE_RESULTS: &str = "select = { min = 'min(value)', avg = 'avg(value)', max = 'max(value)' }";

/// Gives the outputs of a series that has so many points.
type Outputs = fn(usize) -> usize;

pub fn run(report: &mut Report) {
    let usual = Backlog::usual(100);
    let (backlog, all) = (Backlog { length: usual.length / 2, ..usual }, usual.length / 2);
    let sliding = "window = { time = '100ms', step = '10ms' }\nselect = 'stddev(value) / max(value)'";
    let late = format!("{GRACE}\n{THREE_RESULTS}");
    let cases: [(_, _, Outputs, _); 7] = [
        ("`where` that keeps all", "where = 'value >= 0'", |all| all, Target::None),
        (
            "`where` that keeps 1%",
            "where = 'value >= 0 AND timestamp % 100 = 0'",
            |all| all / 100,
            Target::None,
        ),
        ("`avg` of 100 points", "window.size = 100\nselect = 'avg(value)'", |all| all / 100, Target::None),
        ("`stddev` and `max` of 100 ms, each 10 ms", sliding, |all| all / 10 - 10, Target::None),
        ("A script that keeps 1%", "script = 's.js'", |all| all / 100, Target::AtLeast(0.15)),
        ("Three results of 100 ms, with `grace`", &late, |all| 3 * (all / 100 - 1), Target::AtLeast(0.33)),
        (
            "`where` with `latest` that keeps all",
            "where = 'value + latest.s0 >= 0'",
            |all| all,
            Target::AtLeast(0.5),
        ),
    ];
    report.rounds(|| {
        let plain = through(backlog, "", all).time;
        cases.map(|(case, keys, outputs, target)| {
            Row::rate(case, through(backlog, keys, outputs(all)), plain, target)
        })
    });
    for (case, keys, outputs, _) in cases {
        report.growth(case, Backlog::WAYS, |factors| {
            let backlog = Backlog::small(100, factors);
            through(backlog, keys, outputs(backlog.length))
        });
    }
    report.growth("A sliding window", ["steps in a window"], |[steps]| {
        let keys = format!("window = {{ time = '{}ms', step = '10ms' }}\nselect = 'avg(value)'", 100 * steps);
        through(Backlog::small(100, [1, 1, 10]), &keys, 500 - 10 * steps)
    });
    report.rounds(|| {
        let larger = Backlog { devices: 10 * backlog.devices, length: all / 10, ..backlog };
        [Row::cpu(
            "Ten times the series in a group",
            [larger, backlog].map(as_one_group),
            Target::AtMost(1.5),
        )]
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

/// Runs all series through one group's windows, until the trigger has taken every point.
fn as_one_group(backlog: Backlog) -> Run {
    let counter = Counter::start();
    // The backlog's first write would otherwise close windows that the other devices have yet to fill.
    let window = GRACE.replace("10ms", "100ms");
    let keys = format!("{window}\n{THREE_RESULTS}\ngroup_by = 'node(1)'\ninto = 'root.all.{{{{.name}}}}'");
    let mut sidecar = backlog.before(&counter.receiver.sink(), &keys);
    let run = run_until(&mut sidecar, "trigger_points_in_total", backlog.points());
    assert!(counter.points() > 0 && !sidecar.log().contains("out of order"));
    run
}

/// `outputs` are for each series. The run counts the points that go in.
fn through(backlog: Backlog, keys: &str, outputs: usize) -> Run {
    let counter = Counter::start();
    let mut sidecar = backlog.before(&counter.receiver.sink(), &format!("batch_size = 1000\n{keys}"));
    sidecar.add_script("s.js", SCRIPT);
    Run { points: backlog.points(), ..forward(&mut sidecar, &counter, outputs * backlog.series()) }
}
