//! What the readers at the journal's head share, so that each frame is read from its file once, and each of
//! many stages need not look at the outputs of all others.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::Frame;

/// Frames are kept while they begin within this many bytes of the head.
const KEPT_LEN: u64 = 256 << 10;
/// The most runs that are remembered.
const MAX_RUNS: usize = 1024;

/// The frames near the head, and the runs of frames that a stage's reader can skip.
#[derive(Default)]
pub(super) struct RecentFrames {
    /// The frames near the head that some reader has read, by their offsets.
    frames: BTreeMap<u64, Arc<Frame>>,
    /// The latest runs of synced frames that no stage reads, in their order.
    runs_without_input: VecDeque<Range<u64>>,
}

impl RecentFrames {
    pub fn get(&self, offset: u64) -> Option<Arc<Frame>> {
        self.frames.get(&offset).cloned()
    }

    /// Keeps a frame if it is near the `head`, and drops those that no longer are.
    pub fn keep(&mut self, frame: &Arc<Frame>, head: u64) {
        let from = head.saturating_sub(KEPT_LEN);
        if frame.offset >= from {
            self.frames.insert(frame.offset, frame.clone());
        }
        while self.frames.first_key_value().is_some_and(|(offset, _)| *offset < from) {
            self.frames.pop_first();
        }
    }

    /// Records that no stage reads the frame at these offsets.
    pub fn add_without_input(&mut self, frame: Range<u64>) {
        match self.runs_without_input.back_mut() {
            Some(last) if last.end == frame.start => last.end = frame.end,
            _ => self.runs_without_input.push_back(frame),
        }
        if self.runs_without_input.len() > MAX_RUNS {
            self.runs_without_input.pop_front();
        }
    }

    /// Returns the end of the run without input that `offset` lies in, if it is known to lie in one.
    pub fn end_of_run(&self, offset: u64) -> Option<u64> {
        let runs = &self.runs_without_input;
        runs.get(runs.partition_point(|run| run.end <= offset))
            .filter(|run| run.start <= offset)
            .map(|run| run.end)
    }
}
