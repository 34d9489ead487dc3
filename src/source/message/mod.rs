//! Helpers for the sources that read a broker's messages. `prepare` does the steps that need state or I/O, `decoder`
//! turns a message into batches, `arrivals` gives times to rows that have none, and `inbox` writes messages to the
//! journal and says when to acknowledge them.

mod arrivals;
mod decoder;
mod inbox;
mod last_message;
mod prepare;
mod registry;
mod stream;

pub use decoder::{Decoder, DecoderSettings};
pub use inbox::{Inbox, Incoming, Unavailable};
pub use last_message::LastMessage;
pub use prepare::PrepareError;
pub use stream::{DecoderScript, RunningScript, StreamDefinition};

use super::SourceContext;
use crate::codec::stream::sparkplug;
use crate::metrics::{BrokerMetrics, PendingWarnings, Warning};
use arrivals::Arrivals;

/// Removes the Sparkplug births that a dropped stream has stored, as of its writer's next frame.
pub fn forget_births(context: &mut SourceContext) {
    let saved = context.writer.own_checkpoints(&context.checkpoints);
    for (key, _) in saved.filter(|(key, _)| key.starts_with(sparkplug::KEY_PREFIX)) {
        context.writer.set_checkpoint(key, Vec::new());
    }
}

/// Counts and reports what was wrong with a message that was taken.
pub fn report_warnings(warnings: &PendingWarnings, topic: &str, metrics: &BrokerMetrics) {
    for (count, reason) in
        [Warning::Misfit, Warning::BareNotANumber].iter().filter_map(|kind| warnings.get(*kind))
    {
        metrics.misfits.inc_by(count);
        metrics.source.last_error.set(reason);
    }
    if let Some((count, _)) = warnings.get(Warning::SequenceGap) {
        metrics.sequence_gaps.inc_by(count);
    }
    warnings.report(Some(topic), &metrics.source.warnings);
}
