//! Recovers the journal's segments and checkpoints at a start, however the last run ended.
//!
//! A crash can leave the last sync torn or partly zeroed. Nothing of it was acknowledged, so it is set
//! aside from its first torn frame on, and the sources deliver it again. Intact frames behind that one
//! would overtake it. Later damage to the last sync looks the same.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, ensure};
use tracing::warn;

use super::frame::{self, Checkpoints, HEADER_LEN, Header, Payload, READABLE_VERSIONS};
use super::segment::{self, Segment};

/// The file that holds the last tail that was cut off, for an operator to look at.
const TORN_TAIL_FILE: &str = "torn-tail";

/// The segments and checkpoints that recovery found on disk.
pub(super) struct Recovered {
    pub segments: VecDeque<Segment>,
    pub checkpoints: Checkpoints,
    /// Whether the checkpoints came from a segment other than the newest, and so must be written again.
    pub checkpoints_at_risk: bool,
}

/// Lists the segments, cuts a torn tail off the newest, and reads the checkpoints from the newest segment
/// whose first frame is intact.
pub(super) fn recover(dir: &Path, known_end: u64) -> anyhow::Result<Recovered> {
    let cannot_open = || format!("cannot open the journal in {}", dir.display());
    fs::create_dir_all(dir).with_context(cannot_open)?;
    let mut older = segment::list(dir, known_end).with_context(cannot_open)?;
    let mut newer = VecDeque::new();
    let mut checkpoints = None;
    let mut checkpoints_past_damage = Checkpoints::new();
    while checkpoints.is_none()
        && let Some(mut segment) = older.pop_if(|segment| !segment.is_compacted)
    {
        let path = segment::path(dir, segment.base);
        let context = || format!("cannot recover {}", path.display());
        let bytes = fs::read(&path).with_context(context)?;
        let mut scan = SegmentScan::of(&bytes, segment.base).with_context(context)?;
        if newer.is_empty() {
            if let Some(torn) = scan.torn_from
                && torn < scan.intact_end
                && let Some(before) = bytes.get(..torn)
            {
                scan = SegmentScan::of(before, segment.base).with_context(context)?;
            }
            cut_tail(&path, &bytes, scan.intact_end).with_context(context)?;
            segment.len = scan.intact_end as u64;
            segment.size = segment.len;
        }
        if segment.len > 0 {
            newer.push_front(segment);
        }
        checkpoints = scan.checkpoints_before_damage;
        checkpoints_past_damage = scan.checkpoints.into_iter().chain(checkpoints_past_damage).collect();
    }
    // The folder may be new, so its parent is synced too.
    for folder in dir.ancestors().take(2) {
        segment::sync_dir(folder).with_context(cannot_open)?;
    }
    Ok(Recovered {
        checkpoints_at_risk: newer.len() > 1,
        segments: older.into_iter().chain(newer).collect(),
        checkpoints: checkpoints.unwrap_or(checkpoints_past_damage),
    })
}

/// The result of checking every frame of one segment.
#[derive(Default)]
pub(super) struct SegmentScan {
    /// Where the last intact frame ends.
    pub intact_end: usize,
    /// Where the first damage begins that no later frame shows to have been synced.
    torn_from: Option<usize>,
    /// The checkpoints of all intact frames, including the frames behind damage.
    checkpoints: Checkpoints,
    /// The checkpoints as of the first damage, or as of the end if there is none. A checkpoint behind damage
    /// would make its source pass over the points that were lost.
    ///
    /// This is `None` if the first frame, which holds all checkpoints, is damaged.
    checkpoints_before_damage: Option<Checkpoints>,
}

impl SegmentScan {
    /// Scans the bytes of the segment that starts at the offset `base`. Fails on a frame of another format.
    pub fn of(bytes: &[u8], base: u64) -> anyhow::Result<Self> {
        let mut scan = Self::default();
        let mut damaged = false;
        let mut at = 0;
        loop {
            let rest = bytes.get(at..).unwrap_or_default();
            let offset = base + at as u64;
            let Some(payload) = frame::intact_payload(rest, offset) else {
                if !damaged && at > 0 {
                    scan.checkpoints_before_damage = Some(scan.checkpoints.clone());
                }
                damaged = true;
                scan.torn_from.get_or_insert(at);
                match frame::find_intact(rest, offset) {
                    Some(distance) => at += distance,
                    None => return Ok(scan),
                }
                continue;
            };
            let version = payload.first().copied().unwrap_or_default();
            ensure!(
                READABLE_VERSIONS.contains(&version),
                "it has format {version}, which an older or newer afterwrite wrote; run that version on this data_dir"
            );
            for (key, value) in Payload::read(payload).map(|payload| payload.checkpoints).unwrap_or_default()
            {
                scan.checkpoints.insert(String::from_utf8_lossy(key).into(), value.into());
            }
            // A frame that begins a sync shows that all before it was synced, so earlier damage is no torn
            // tail.
            if Header::read(rest, offset).is_some_and(|header| !header.follows_unsynced) {
                scan.torn_from = None;
            }
            at += HEADER_LEN + payload.len();
            scan.intact_end = at;
        }
    }
}

/// Cuts a segment's file to `keep` bytes, and sets the rest aside. Also syncs the bytes that stay, because
/// after `kill -9` they may be in the page cache only.
fn cut_tail(path: &Path, bytes: &[u8], keep: usize) -> std::io::Result<()> {
    let tail = bytes.get(keep..).unwrap_or_default();
    if !tail.is_empty() {
        let copy = path.with_file_name(TORN_TAIL_FILE);
        // A full disk must not keep us from starting and delivering the backlog.
        let copied = fs::write(&copy, tail).is_ok();
        warn!(
            file = %path.display(), offset = keep, bytes = tail.len(),
            copy = copied.then(|| copy.display().to_string()),
            "the journal ends in a torn or damaged frame, which is set aside; that is usual after a crash or a power cut"
        );
    }
    if keep == 0 {
        return fs::remove_file(path);
    }
    let file = File::options().write(true).open(path)?;
    if !tail.is_empty() {
        file.set_len(keep as u64)?;
    }
    file.sync_all()
}
