//! Devices whose partition has gone to another process.

use super::crashes::{Recorder, definition, stage};
use super::*;
use crate::journal::SourceSnapshot;
use crate::model::{Assignment, PartitionId, Watermark};

const SCRIPT: &str = "
const window = createWindow({ size: 10, idle: '5s' }, (all) => raise(all[0]));
function fire(point) { window.add(point); }";

#[test]
fn timers_raise_alerts_only_about_devices_that_are_still_ours() {
    for keys in [
        "alert.silent_for = '5s'",
        "alert = { when = 'value > 4', for = '5s' }",
        "window = { size = 10, idle = '5s' }\nalert.when = 'max(value) > 4'",
        "script = 't.js'",
    ] {
        let (mut stage, mut recorder) = (stage(definition(keys, SCRIPT)), Recorder::default());
        let partitions = [0, 1].map(|partition| PartitionId::of("in", "topic", partition));
        for (series, partition_id) in ["root.sg.kept.s", "root.sg.moved.s"].into_iter().zip(partitions) {
            let arrival = Arrival { clock: START, partition_id, ..Arrival::default() };
            let points = batches_of(&[(series, START / 1000, Value::Int32(9))]);
            for batch in points.iter() {
                stage.take(&batch, arrival, &mut recorder);
            }
        }
        let snapshot = SourceSnapshot {
            assignment: Assignment {
                since: START,
                topics: vec![(2, vec![0])],
                foreign: vec![partitions[1]],
                key_depth: None,
            },
            ..Watermark { since: START, until: START + 60_000_000 }.into()
        };
        stage.tick(&[("in".into(), snapshot)].into(), &mut recorder);
        stage.flush(&mut recorder);
        let alerts = Vec::from_iter(recorder.0.iter().filter(|line| line.starts_with("pager")));
        assert!(matches!(alerts[..], [only] if only.contains("root.sg.kept")), "{keys}: {alerts:?}");
    }
}
