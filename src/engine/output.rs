//! Writes the stages' outputs to the journal, and their dead letters to the store.
//!
//! A stage's outputs for a frame are followed by a checkpoint in the journal, which holds that frame's end.
//! A restart reads again from the last checkpoint in the store to rebuild the state, and repeats no output
//! up to the checkpoint in the journal.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use tokio_util::sync::CancellationToken;
use tracing::error;

use crate::codec::Template;
use crate::journal::{Checkpoints, FrameKind, Journal, PendingFrame, SyncAck};
use crate::model::{Batches, PartitionId, Precision};
use crate::source::SourceWriter;
use crate::store::{DeadLetter, DeadLetters, Origin};
use crate::throttle::Throttle;
use crate::trigger::Output;

/// Once this many dead letters have gathered, they are stored without waiting for the end of the frame.
const MAX_WAITING_LETTERS: usize = 256;
/// The wait after a failure to store dead letters.
const LETTER_RETRY: Duration = Duration::from_millis(250);

/// Returns the key of a stage's checkpoint in the journal.
/// The key cannot clash with a source's, since no source has an empty name.
fn checkpoint_key(stage: &str) -> String {
    format!("\0emitted-1/{stage}")
}

/// Returns the offset up to which the journal has a stage's outputs for all frames, or 0 if it has none.
pub fn emitted_until(checkpoints: &Checkpoints, stage: &str) -> u64 {
    checkpoints
        .get(&checkpoint_key(stage))
        .and_then(|checkpoint| checkpoint.first_chunk())
        .map_or(0, |bytes| u64::from_be_bytes(*bytes))
}

/// The [`Output`] that all stages of one worker write to.
pub struct JournalOutput {
    journal: Journal,
    dead_letters: DeadLetters,
    abort: CancellationToken,
    /// When the frame that is being read was received. Its outputs carry the same time.
    pub received: SystemTime,
    /// The partition or lease that the outputs belong to, usually that of the frame that is being read.
    pub partition_id: PartitionId,
    /// The source whose points the worker's BEFORE triggers pass on. Empty for AFTER triggers.
    pub source: String,
    /// Whether outputs and dead letters are discarded, because they were written before.
    pub is_muted: bool,
    has_output: bool,
    /// The checkpoints to append at the end of the frame.
    checkpoints: Checkpoints,
    /// The dead letters that are yet to be stored.
    letters: Vec<DeadLetter>,
    /// The sync acknowledgements of the appended frames that have not been waited for, oldest first.
    sync_acks: VecDeque<SyncAck>,
    failures: Throttle,
}

impl JournalOutput {
    /// Makes an output that cancels `abort` if a frame cannot be synced, so that no checkpoint passes that
    /// frame.
    pub fn new(journal: Journal, dead_letters: DeadLetters, abort: CancellationToken) -> Self {
        Self {
            journal,
            dead_letters,
            abort,
            received: SystemTime::now(),
            partition_id: PartitionId::default(),
            source: String::new(),
            is_muted: false,
            has_output: false,
            checkpoints: Checkpoints::new(),
            letters: Vec::new(),
            sync_acks: VecDeque::new(),
            failures: Throttle::default(),
        }
    }

    /// Prepares for outputs of a lease that no frame has caused.
    pub fn begin_for(&mut self, lease: PartitionId) {
        self.partition_id = lease;
        self.received = SystemTime::now();
    }

    /// Returns whether there was an output or a dead letter since the last call.
    pub fn take_has_output(&mut self) -> bool {
        std::mem::take(&mut self.has_output)
    }

    /// Notes that a stage's outputs are complete up to `frame_end`. [`Self::end_frame`] appends that
    /// checkpoint.
    pub fn checkpoint(&mut self, stage: &str, frame_end: u64) {
        self.checkpoints.insert(checkpoint_key(stage), frame_end.to_be_bytes().into());
    }

    /// Removes from the journal the checkpoint of a stage that is gone for good.
    pub fn remove_checkpoint(&mut self, stage: &str) {
        self.append(PendingFrame::only_checkpoints([(checkpoint_key(stage), Vec::new())].into()));
    }

    /// Stores the waiting dead letters, and then appends the checkpoints that were noted.
    pub fn end_frame(&mut self) {
        self.store_letters();
        let checkpoints = std::mem::take(&mut self.checkpoints);
        if !checkpoints.is_empty() {
            self.append(PendingFrame::only_checkpoints(checkpoints));
        }
    }

    /// Waits until all outputs so far are on disk. Returns false if the worker is aborted, since some may not
    /// be.
    pub fn sync(&mut self) -> bool {
        self.end_frame();
        self.wait_for_sync_acks(0);
        !self.abort.is_cancelled()
    }

    /// Appends a frame, unless the worker is aborted. Waits if too many frames are not yet synced.
    fn append(&mut self, pending: PendingFrame) {
        if !self.abort.is_cancelled() {
            self.sync_acks.push_back(self.journal.append_derived(pending));
            // The limit is high because a worker with many stages makes many small frames, which must share a
            // sync.
            self.wait_for_sync_acks(8 * SourceWriter::MAX_OPEN_SYNC_ACKS);
        }
    }

    /// Waits until at most `max_open` frames are not yet synced. Aborts the worker if a sync fails.
    fn wait_for_sync_acks(&mut self, max_open: usize) {
        let excess = self.sync_acks.len().saturating_sub(max_open);
        for sync_ack in self.sync_acks.drain(..excess) {
            if sync_ack.blocking_recv().is_err() {
                self.abort.cancel();
                break;
            }
        }
    }

    /// Stores the waiting dead letters. Blocks the worker and tries again until all are stored, or it is
    /// aborted.
    fn store_letters(&mut self) {
        while !self.letters.is_empty() && !self.abort.is_cancelled() {
            let cause = match self.dead_letters.add_now(&self.letters) {
                Ok(ids) => {
                    // A letter that got no id was not stored, and stays.
                    let mut ids = ids.into_iter();
                    self.letters.retain(|_| ids.next().flatten().is_none());
                    "the trigger has used up its share of dead_letters.max_size; resend or drop its letters with `afterwrite dead-letters`, or raise that limit".into()
                }
                Err(cause) => format!("{cause:#}"),
            };
            if let Some(DeadLetter { origin, .. }) = self.letters.first() {
                if let Origin::Trigger { trigger, .. } = origin
                    && self.failures.allows()
                {
                    error!(
                        origin = trigger,
                        cause, "a trigger waits, since it cannot add to the dead letters"
                    );
                }
                std::thread::sleep(LETTER_RETRY);
            }
        }
    }
}

/// Makes the dead letter for points that a trigger's logic has failed on. `before` names a BEFORE trigger's
/// source.
pub fn failed_points_letter(
    trigger: &str,
    before: Option<String>,
    reason: String,
    precision: Precision,
    points: &Batches,
) -> DeadLetter {
    let payload = Template::of_changes(precision).message(points).into();
    DeadLetter {
        origin: Origin::Trigger { trigger: trigger.into(), precision, before },
        reason,
        payload,
        lease: None,
    }
}

impl Output for JournalOutput {
    fn output(&mut self, frame_kind: &FrameKind, precision: Precision, batches: &Batches) {
        if !self.is_muted {
            self.has_output = true;
            self.append(PendingFrame::new(
                &self.source,
                frame_kind,
                (precision, self.partition_id),
                self.received,
                Checkpoints::new(),
                batches,
            ));
        }
    }

    fn dead_letter(&mut self, trigger: &str, reason: String, precision: Precision, points: &Batches) {
        if self.is_muted {
            return;
        }
        self.has_output = true;
        let before = if self.source.is_empty() { None } else { Some(self.source.clone()) };
        let lease = Some(self.partition_id).filter(|id| id.is_leased());
        self.letters
            .push(DeadLetter { lease, ..failed_points_letter(trigger, before, reason, precision, points) });
        if self.letters.len() >= MAX_WAITING_LETTERS {
            self.store_letters();
        }
    }
}
