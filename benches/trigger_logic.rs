//! Triggers with logic beside plain forwarding, the memory of many windows, and a simulated day.

#![expect(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a failure ends the run")]

mod backlog;

use std::time::Instant;

use backlog::support::{Sidecar, afterwrite, project};
use backlog::{Backlog, Counter, Run};

const SCRIPT: &str = "function fire(point) { if (point.timestamp % 100 == 0) emit(point) }";

fn main() {
    speed();
    memory();
    simulated_day();
}

/// `outputs` are for each series.
fn run(backlog: Backlog, keys: &str, outputs: usize) -> Run {
    let (counter, receiver) = Counter::with_receiver();
    let mut sidecar = Sidecar::forwarding(&receiver.sink(), &format!("batch_size = 1000\n{keys}"));
    sidecar.add_script("s.js", SCRIPT);
    backlog.write(&sidecar);
    backlog::run(&mut sidecar, &counter, outputs * backlog.series())
}

fn speed() {
    let backlogs = [100, 1].map(Backlog::usual);
    let (all, points) = (backlogs[0].length, backlogs[0].points());
    let plain = backlogs.map(|backlog| run(backlog, "", all));
    let show = |name: &str, runs: &[Run; 2]| {
        let cell = |(run, plain): (&Run, &Run)| {
            format!(
                "{:.2} M | {:.2}",
                points as f64 / run.time.as_secs_f64() / 1e6,
                plain.time.div_duration_f64(run.time)
            )
        };
        let cpu = runs[0].cpu.as_secs_f64() * 1e6 / points as f64;
        println!("| {name} | {} | {cpu:.2} |", Vec::from_iter(runs.iter().zip(&plain).map(cell)).join(" | "));
    };
    println!(
        "| Trigger | Points/s, 100 rows a write | Ratio | Points/s, 1 row a write | Ratio | CPU s per million, 100 rows |"
    );
    println!("|---|---|---|---|---|---|");
    show("Plain forwarding", &plain);
    for (name, keys, outputs) in [
        ("`where` that keeps all", "where = 'value >= 0'", all),
        ("`where` that keeps 1%", "where = 'value >= 0 AND timestamp % 100 = 0'", all / 100),
        ("`avg` of 100 points", "window.size = 100\nselect = 'avg(value)'", all / 100),
        (
            "`stddev` and `max` of 100 ms, each 10 ms",
            "window = { time = '100ms', step = '10ms' }\nselect = 'stddev(value) / max(value)'",
            all / 10 - 10,
        ),
        ("A script that keeps 1%", "script = 's.js'", all / 100),
    ] {
        show(name, &backlogs.map(|backlog| run(backlog, keys, outputs)));
    }
}

fn memory() {
    println!("\n| 100,000 series | Peak MiB, 10 a device | Peak MiB, 1 a device |\n|---|---|---|");
    let backlogs = [10, 1].map(|measurements| Backlog {
        devices: 100_000 / measurements,
        measurements,
        length: 61,
        rows_a_write: 1,
    });
    for (name, keys, outputs) in [
        ("Plain forwarding", "", 61),
        ("`avg` of 30 ms", "window.time = '30ms'\nselect = 'avg(value)'", 2),
        ("`avg` of 30 ms, each 10 ms", "window = { time = '30ms', step = '10ms' }\nselect = 'avg(value)'", 4),
    ] {
        let [grouped, alone] = backlogs.map(|backlog| run(backlog, keys, outputs).peak_memory >> 20);
        println!("| {name} | {grouped} | {alone} |");
    }
}

fn simulated_day() {
    let (recipe, start) = (project("config/examples/downsampling.toml"), Instant::now());
    assert!(afterwrite().args(["test", "--config"]).arg(recipe).output().unwrap().status.success());
    println!(
        "\n`afterwrite test` runs a day of one point a second in {:.2} s.",
        start.elapsed().as_secs_f64()
    );
}
