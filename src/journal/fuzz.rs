//! The journal's fuzz target. It reads any bytes as a segment, and also as a payload whose checksum fits.

use std::time::SystemTime;

use super::compacted::parse_records;
use super::frame::HEADER_LEN;
use super::recovery::SegmentScan;
use super::{Checkpoints, Frame, FrameKind, PendingFrame, Tick};
use crate::codec::Template;
use crate::fuzz::Target;
use crate::matching::{Pattern, Selection};
use crate::model::{Batches, Change, Kind, PartitionId, Precision, Value, batches};

pub const TARGET: Target = Target { name: "journal", run, seeds };

fn run(input: &[u8]) {
    assert!(SegmentScan::of(input, 0).map_or(true, |scan| scan.intact_end <= input.len()));
    // Any bytes may fail to parse, but none may panic.
    let _ = parse_records(input);
    let Ok(frame) = Frame::new(0, input.get(HEADER_LEN..).unwrap_or_default()) else { return };
    let mut everything = Selection::new([&Pattern::everything()]);
    let mut copy = Batches::default();
    for batch in batches(frame.batch_bytes()) {
        assert!(batch.points_from(&batch.all_columns(), 1) <= batch.points());
        copy.push(&batch);
        copy.push_columns(&batch, &everything.columns(&batch));
    }
    Template::of_changes(Precision::Ms).message(&copy);
}

/// Returns a frame with points, a delete and a checkpoint, and a frame with a tick.
fn seeds() -> Vec<Vec<u8>> {
    let text = Value::Text("a".into());
    let number = Value::Date(20260131);
    let mut batches = Batches::default();
    let mut writer = batches.begin("root.d", ["a", "b", "c"], [1, 2].into_iter());
    for cells in [[Some(&number), None], [Some(&text); 2], [Some(&text), Some(&number)]] {
        writer.values(cells.into_iter());
    }
    drop(writer);
    let delete = Change { measurement: "**", value: Value::NONE, kind: Kind::Delete, details: b"" };
    batches.push_changes("root.*", 3, b",\"ttl\":1", [delete].into_iter());
    let checkpoints = Checkpoints::from([("position".into(), vec![1])]);
    let points = PendingFrame::new(
        "db",
        &FrameKind::default(),
        (Precision::default(), PartitionId::default()),
        SystemTime::UNIX_EPOCH,
        checkpoints,
        &batches,
    );
    [points, PendingFrame::tick(Tick::default())].map(|mut pending| pending.placed_at(0, false).into()).into()
}
