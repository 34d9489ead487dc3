//! Sends points again on an operator's request: a trigger's past from the journal or from a database, or dead letters.
//! `trace` reads the journal's past as a replay does, to say what became of its points.

mod backfill;
mod replay;
mod rerun;
mod resend;
mod trace;

pub use backfill::{BackfillRun, Backfills, Extent, JobState, JobStatus, backfill_caveat, why_no_backfill};
pub use replay::{ReplayEvent, Replayed};
