//! A receiver that is 50 ms away, with the batches that `init` sets; and what compression saves.

use std::time::Duration;

use crate::backlog::{Backlog, forward};
use crate::counter::Counter;
use crate::latency::Latencies;
use crate::mqtt::{Load, servers};
use crate::peers::Peer;
use crate::report::{Report, Row, Target};

const DISTANCE: Duration = Duration::from_millis(50);
/// What `init` writes.
const GROWING: &str = "[forward]\nmax_batch_size = 10000";

pub fn run(report: &mut Report) {
    for (case, devices) in [("one device", 1), ("100 devices", 100)] {
        let case = format!("A receiver 50 ms away, {case}, beside Telegraf");
        let (load, shorter) = (Load::new(100, 20_000, devices), Load::new(100, 2000, devices));
        report.rounds(|| {
            let distant = || (servers().0, Counter::at_distance(DISTANCE));
            let ours = load.through_afterwrite(distant(), GROWING);
            let theirs = Peer::telegraf_at_defaults()
                .map_or(f64::NAN, |peer| shorter.through(distant(), &peer).rate());
            [Row::new(&case, "M points/s", [ours.rate(), theirs], Target::AtLeast(5.0)).at(ours)]
        });
    }

    report.growth("A receiver 50 ms away", ["messages", "devices"], |[count, devices]| {
        Load::new(100, 2000 * count, 100 * devices)
            .through_afterwrite((servers().0, Counter::at_distance(DISTANCE)), GROWING)
    });

    let latencies = Latencies::start(DISTANCE);
    report.rounds(|| {
        let [growing, fixed] = [GROWING, ""].map(|more| latencies.of_afterwrite(more, 100).0);
        [Row::new(
            "The same at a low rate, beside fixed batches",
            "ms at p99",
            [growing, fixed],
            Target::AtMost(1.1),
        )]
    });

    let backlog = Backlog { length: 1000, ..Backlog::usual(1) };
    let bytes_a_point = |compression: &str| {
        let counter = Counter::start();
        let sink = format!("{}compression = '{compression}'", counter.receiver.sink());
        let run = forward(&mut backlog.before(&sink, GROWING), &counter, backlog.points());
        (counter.bytes() as f64 / run.points as f64, run)
    };
    let (plain, _) = bytes_a_point("none");
    for compression in ["gzip", "zstd"] {
        let (packed, run) = bytes_a_point(compression);
        report.add(
            Row::new(
                &format!("HTTP in {compression}"),
                "bytes a point",
                [packed, plain],
                Target::AtMost(0.1),
            )
            .at(run),
        );
        report.growth(
            &format!("HTTP in {compression}"),
            ["points", "points in a request"],
            |[length, size]| {
                let (counter, backlog) =
                    (Counter::start(), Backlog { length: 200 * length, ..Backlog::usual(100) });
                let sink = format!("{}compression = '{compression}'", counter.receiver.sink());
                forward(
                    &mut backlog.before(&sink, &format!("batch_size = {}", 1000 * size)),
                    &counter,
                    backlog.points(),
                )
            },
        );
    }
}
