//! IoTDB's insert rate: alone, with afterwrite beside it, and with a Java trigger that forwards the same.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::counter::Counter;
use crate::report::{Report, Row, Run, Target};
use crate::support::{DataNode, Iotdb, Sidecar, printed, project, setting, wait_until};

/// How many tablets a load has.
const TABLETS: usize = 5000;
/// A tablet has 100 rows of 10 measurements.
const POINTS_A_TABLET: usize = 1000;
const WARM_UP_ROUNDS: usize = 3;

struct Bench<'a> {
    node: &'a DataNode,
    classes: &'a Path,
    counter: Counter,
    loads: usize,
}

pub fn run(report: &mut Report) {
    let classes = tempfile::tempdir().unwrap();
    let sources = ["Forward", "Load"].map(|name| project(&format!("benches/compare/java/{name}.java")));
    printed(
        Command::new("javac")
            .args(["-proc:none", "-cp", &Iotdb::class_path_with_rest(), "-d"])
            .arg(classes.path())
            .args(sources),
    );
    let usual_wal =
        "wal_mode=ASYNC\nwal_buffer_size_in_byte=33554432\nwal_file_size_threshold_in_byte=31457280";
    let iotdb = Iotdb::with_rest(&format!("{usual_wal}\ntrigger_lib_dir={}", classes.path().display()));
    printed(Command::new("jar").current_dir(classes.path()).args(["cf", "forward.jar", "Forward.class"]));
    let mut bench =
        Bench { node: &iotdb.nodes[0], classes: classes.path(), counter: Counter::start(), loads: 0 };

    // The JVM's pace wanders, so each way is given its median time.
    let rounds = (0..WARM_UP_ROUNDS + 2 * setting("ROUNDS", 3) + 1)
        .map(|_| (bench.alone(), bench.with_trigger(), bench.with_afterwrite(TABLETS)));
    let mut rounds = Vec::from_iter(rounds).split_off(WARM_UP_ROUNDS);
    let mut median = |time: fn(&(Duration, Duration, Run)) -> Duration| {
        rounds.sort_by_key(time);
        rounds[rounds.len() / 2]
    };
    let (alone, trigger, ours) =
        (median(|round| round.0).0, median(|round| round.1).1, median(|round| round.2.time).2);
    report.add(Row::rate("IoTDB's inserts, beside IoTDB alone", ours, alone, Target::None));
    let lost = [ours.time, trigger].map(|time| 100.0 * (1.0 - alone.div_duration_f64(time)));
    report.add(Row::new(
        "What IoTDB loses, beside a Java trigger",
        "% of its rate",
        lost,
        Target::AtMost(0.35),
    ));
    report.growth("IoTDB's inserts", ["tablets"], |[factor]| bench.with_afterwrite(factor * TABLETS / 10));
}

impl Bench<'_> {
    /// From the first insert to the last.
    fn load(&mut self, tablets: usize) -> (Instant, Duration) {
        rustix::fs::sync();
        self.loads += 1;
        let mut client = Command::new("java");
        client
            .arg("-cp")
            .arg(format!("{}:{}", self.classes.display(), Iotdb::class_path_with_rest()))
            .arg("Load");
        let said = printed(
            client.args([self.node.rpc_port.into(), tablets, self.loads * TABLETS].map(|n| n.to_string())),
        );
        let time = Duration::from_nanos(said.lines().last().unwrap().parse().unwrap());
        (Instant::now() - time, time)
    }

    fn alone(&mut self) -> Duration {
        self.node.sql("flush");
        self.load(TABLETS).1
    }

    fn with_trigger(&mut self) -> Duration {
        self.node.sql("flush");
        let endpoint = format!("http://127.0.0.1:{}/in", self.counter.receiver.port);
        self.node.sql(&format!(
            "CREATE STATELESS TRIGGER forward AFTER INSERT ON root.plant.** AS 'Forward' WITH ('endpoint' = '{endpoint}')"
        ));
        let (start, time) = self.load(TABLETS);
        let delivered = self.counter.finish(TABLETS * POINTS_A_TABLET, start, &self.node.process).time;
        self.node.sql("DROP TRIGGER forward");
        time.max(delivered)
    }

    /// With the setting that the README asks for.
    fn with_afterwrite(&mut self, tablets: usize) -> Run {
        let node = self.node;
        let set_delay =
            |ms| node.sql(&format!("SET CONFIGURATION 'wal_async_mode_fsync_delay_in_ms' = '{ms}'"));
        set_delay(3);
        node.sql("flush");
        let config = Sidecar::route(&self.node.source(), &self.counter.receiver.sink(), "batch_size = 1000");
        let mut sidecar = Sidecar::new(&config).started();
        // The end of the last load may still be on its way to the WAL.
        node.sql("INSERT INTO root.plant.marker(time, s) VALUES (1767225600000, 1)");
        wait_until("the marker", || sidecar.metric("points_in_total") % 1000.0 == 1.0);
        sidecar.wait_for_metric("points_delivered_total", sidecar.metric("points_in_total") as usize);
        self.counter.reset();
        let (starting, (start, time)) = (sidecar.process().cpu_time_with_children(), self.load(tablets));
        let run = self.counter.finish(tablets * POINTS_A_TABLET, start, sidecar.process());
        sidecar.stop();
        set_delay(1000);
        Run { time: time.max(run.time), cpu: run.cpu - starting, ..run }
    }
}
