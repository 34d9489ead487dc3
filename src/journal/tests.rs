//! Tests of the journal: recovery from damage, the size limit, and checkpoints.

use std::fs;
use std::time::{Duration, SystemTime};

use super::*;
use crate::metrics::Metrics;
use crate::model::{PartitionId, Precision, batches};
use crate::testing::row;

/// A `max_size` that no test reaches.
const ROOMY: u64 = 1 << 30;

fn open(dir: &Path, max_size: u64) -> (Journal, Checkpoints) {
    let journal = Journal::open(dir, max_size, 0, Metrics::default().journal(), |_| {}).unwrap();
    let checkpoints = journal.checkpoints();
    (journal, checkpoints)
}

/// Makes a frame whose timestamp and `position` checkpoint are both `number`.
fn pending(number: u8) -> PendingFrame {
    let checkpoints = Checkpoints::from([("position".into(), vec![number])]);
    PendingFrame::new(
        "db",
        &FrameKind::default(),
        (Precision::default(), PartitionId::default()),
        SystemTime::now(),
        checkpoints,
        &row("root.d", &["s"], number.into()),
    )
}

/// Writes frames 1 to `count`, and returns the one segment and where each frame ends.
fn written(dir: &Path, count: u8) -> (Vec<u8>, Vec<usize>) {
    let (journal, _) = open(dir, ROOMY);
    let ends = (1..=count).map(|number| {
        journal.append(pending(number)).blocking_recv().unwrap();
        journal.head() as usize
    });
    let ends = ends.collect();
    journal.close();
    (fs::read(segment::path(dir, 0)).unwrap(), ends)
}

/// Returns the numbers of all frames that can be read.
fn numbers(journal: &Journal) -> Vec<u8> {
    let mut reader = journal.reader();
    let mut offset = journal.floor();
    let mut numbers = Vec::new();
    loop {
        offset = match reader.read(offset).unwrap() {
            ReadResult::Frame(frame) => {
                numbers.extend(
                    batches(frame.batch_bytes()).flat_map(|batch| batch.times()).map(|time| time as u8),
                );
                frame.end()
            }
            ReadResult::SkipTo(next) => next,
            ReadResult::Nothing => return numbers,
        };
    }
}

/// Opens a journal whose only segment has these bytes. Returns the frames' numbers and the `position`
/// checkpoint.
fn reopened_with(bytes: &[u8]) -> (Vec<u8>, u8) {
    let dir = tempfile::tempdir().unwrap();
    fs::write(segment::path(dir.path(), 0), bytes).unwrap();
    let (journal, checkpoints) = open(dir.path(), ROOMY);
    journal.append(pending(99)).blocking_recv().unwrap();
    let mut numbers = numbers(&journal);
    journal.close();
    assert_eq!(numbers.pop(), Some(99));
    (numbers, checkpoints.get("position").map_or(0, |checkpoint| checkpoint[0]))
}

#[test]
fn a_cut_or_zeroed_tail_costs_only_its_own_frames_and_their_checkpoints() {
    let dir = tempfile::tempdir().unwrap();
    let (bytes, ends) = written(dir.path(), 3);
    for cut in 0..=bytes.len() {
        let whole = ends.iter().filter(|end| **end <= cut).count() as u8;
        let expected = ((1..=whole).collect(), whole);
        assert_eq!(reopened_with(&bytes[..cut]), expected, "cut at {cut}");
        let mut zeroed = bytes[..cut].to_vec();
        zeroed.resize(bytes.len() + 100, 0);
        assert_eq!(reopened_with(&zeroed), expected, "zeroed from {cut}");
    }
}

#[test]
fn a_flipped_bit_costs_one_frame_and_the_source_resumes_before_it() {
    let dir = tempfile::tempdir().unwrap();
    let (bytes, ends) = written(dir.path(), 3);
    let first_start = ends[0] - (ends[1] - ends[0]);
    for at in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[at] ^= 1 << (at % 8);
        let hit = if at < first_start { 0 } else { 1 + ends.iter().filter(|end| **end <= at).count() as u8 };
        let intact = (1..=3).filter(|number| *number != hit).collect();
        assert_eq!(reopened_with(&flipped), (intact, hit.checked_sub(1).unwrap_or(3)), "byte {at}");
    }
}

#[test]
fn a_full_journal_waits_for_room_and_checkpoints_outlive_their_segment() {
    let dir = tempfile::tempdir().unwrap();
    let (events, received) = mpsc::channel();
    let notify = move |event| events.send(event).unwrap();
    let journal = Journal::open(dir.path(), 1000, 0, Metrics::default().journal(), notify).unwrap();
    let once = PendingFrame::only_checkpoints(Checkpoints::from([("once".into(), vec![7])]));
    journal.append(once).blocking_recv().unwrap();
    assert_eq!(received.recv(), Ok(JournalEvent::Synced));
    let mut waited = 0;
    for number in 1..=30 {
        let mut sync_ack = journal.append(pending(number));
        while received.recv_timeout(Duration::from_secs(20)).unwrap() == JournalEvent::Full {
            assert!(sync_ack.try_recv().is_err());
            journal.remove(journal.sealed()[0]).unwrap();
            waited += 1;
        }
        assert!(journal.shared.metrics.size.get() <= 1000);
    }
    journal.close();
    assert!(waited > 20);
    let (journal, checkpoints) = open(dir.path(), 1000);
    assert_eq!(checkpoints, Checkpoints::from([("once".into(), vec![7]), ("position".into(), vec![30])]));
    assert!(numbers(&journal).ends_with(&[28, 29, 30]));
}

#[test]
fn offsets_that_were_handed_out_are_not_used_again() {
    let dir = tempfile::tempdir().unwrap();
    let (bytes, ends) = written(dir.path(), 3);
    fs::write(segment::path(dir.path(), 0), &bytes[..ends[0]]).unwrap();
    let metrics = Metrics::default().journal();
    let journal = Journal::open(dir.path(), ROOMY, ends[2] as u64, metrics.clone(), |_| {}).unwrap();
    journal.append(pending(4)).blocking_recv().unwrap();
    assert_eq!(numbers(&journal), [1, 4]);
    assert_eq!(metrics.damaged_bytes.get(), (ends[2] - ends[0]) as u64);
}

#[test]
fn a_newer_format_is_refused_and_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    let payload = [frame::VERSION + 1, 0, 0];
    let bytes =
        [&[0; 8][..], &3u32.to_be_bytes(), &crc32fast::hash(&payload).to_be_bytes(), &payload].concat();
    fs::write(segment::path(dir.path(), 0), &bytes).unwrap();
    let error = Journal::open(dir.path(), ROOMY, 0, Metrics::default().journal(), |_| {}).err().unwrap();
    assert!(format!("{error:#}").contains("older or newer afterwrite"));
    assert_eq!(fs::read(segment::path(dir.path(), 0)).unwrap(), bytes);
}

#[test]
fn an_empty_checkpoint_removes_its_key() {
    let dir = tempfile::tempdir().unwrap();
    let open = || Journal::open(dir.path(), ROOMY, 0, Metrics::default().journal(), |_| {}).unwrap();
    let journal = open();
    for value in [vec![1], Vec::new()] {
        let checkpoints = [("kept".into(), vec![2]), ("gone".into(), value)].into();
        journal.append(PendingFrame::only_checkpoints(checkpoints)).blocking_recv().unwrap();
    }
    journal.close();
    let expected = Checkpoints::from([("kept".into(), vec![2])]);
    assert_eq!((journal.checkpoints(), open().checkpoints()), (expected.clone(), expected));
}

#[test]
fn frames_of_the_last_sync_do_not_overtake_one_that_is_torn() {
    for (is_synced_later, kept) in [(false, vec![1]), (true, vec![1, 3, 4])] {
        let dir = tempfile::tempdir().unwrap();
        let mut bytes = Vec::new();
        for (number, follows_unsynced) in [(1, false), (2, false), (3, true), (4, !is_synced_later)] {
            bytes.extend_from_slice(pending(number).placed_at(bytes.len() as u64, follows_unsynced));
        }
        let second = bytes.len() / 4..bytes.len() / 2;
        bytes[second].fill(0);
        fs::write(segment::path(dir.path(), 0), bytes).unwrap();
        let (journal, checkpoints) = open(dir.path(), ROOMY);
        assert_eq!((numbers(&journal), &checkpoints["position"]), (kept, &vec![1]));
    }
}

/// Writes frames 1 to 200 with long texts, so that they fill several blocks, and compacts them to the odd
/// ones. Returns the compacted file.
fn compacted_to_odd_frames(dir: &Path) -> PathBuf {
    let (journal, _) = open(dir, ROOMY);
    let mut rng = fastrand::Rng::with_seed(1);
    for number in 1..=200 {
        let device = format!("root.{}", String::from_iter((0..3000).map(|_| rng.lowercase())));
        let origin = (Precision::default(), PartitionId::default());
        let points = row(&device, &["s"], number);
        drop(journal.append(PendingFrame::new(
            "db",
            &FrameKind::Input,
            origin,
            SystemTime::now(),
            Checkpoints::new(),
            &points,
        )));
    }
    journal.close();
    let (journal, _) = open(dir, ROOMY);
    journal.settled().blocking_recv().unwrap();
    let segment = journal.sealed()[0];
    let mut compaction = journal.begin_compaction(segment).unwrap();
    for frame in journal.reader().frames(segment.base..segment.end()) {
        let frame = frame.unwrap();
        let kept = Vec::from_iter(
            frame.batches_from(0).filter(|(_, batch)| batch.times().all(|time| time % 2 == 1)),
        );
        if !kept.is_empty() {
            compaction.keep(&frame, &kept).unwrap();
        }
    }
    let file = journal.finish_compaction(compaction).unwrap().path(dir);
    journal.close();
    file
}

#[test]
fn damage_to_a_compacted_segment_costs_one_block() {
    let dir = tempfile::tempdir().unwrap();
    let file = compacted_to_odd_frames(dir.path());
    let odd = Vec::from_iter((1..200).step_by(2));
    assert_eq!(numbers(&open(dir.path(), ROOMY).0), odd);

    let mut bytes = fs::read(&file).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(&file, bytes).unwrap();
    let (journal, _) = open(dir.path(), ROOMY);
    // A block has 22 of these frames, and the third is damaged.
    assert_eq!(numbers(&journal), [&odd[..44], &odd[66..]].concat());
    assert!(journal.shared.metrics.damaged_bytes.get() > 0);
}
