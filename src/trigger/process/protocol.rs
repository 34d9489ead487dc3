//! The messages between the main process and a script's, which is always the same program.
//!
//! Each message is its length as a `u32` and then postcard. The main process sends a [`MessageHeader`] and
//! a [`ChildRequest`] as one message, and gets [`ChildEvent`]s until one is `Done` or the child ends.

use std::io::{self, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::StreamScript;
use super::logs::LogLine;
use crate::journal::FrameKind;
use crate::matching::PathSet;
use crate::metrics::{AlertChanges, Occurrences};
use crate::model::{Batches, Micros, Precision};
use crate::store::StateRows;
use crate::trace::Step;
use crate::trigger::chain::StageCommand;
use crate::trigger::feedback::FeedbackInput;
use crate::trigger::script::Fatal;

/// The part of a message to the child that comes with every request.
#[derive(Serialize, Deserialize)]
pub struct MessageHeader {
    /// The stage that the request is for.
    pub stage: u64,
    /// The stages that are no longer needed.
    pub unloaded: Vec<u64>,
    /// The topology for detecting feedback loops, if it has changed since the last request.
    pub topology: Option<FeedbackInput>,
    /// The calls that ended an earlier process, by their number within this request. They fail without running.
    pub failed_calls: Vec<(u64, Fatal)>,
    /// Asks for a [`ChildEvent::Calling`] before each call, to find the one that crashes.
    pub announces_calls: bool,
    /// The paths that are traced, if any, and the most steps that their traces have room for.
    pub traced: Option<(PathSet, usize)>,
}

/// The work that the child is asked to do for one stage.
#[derive(Serialize, Deserialize)]
pub enum ChildRequest {
    /// Loads the stage from its definition, which is given as JSON.
    Load(String),
    /// Runs a command on the loaded stage.
    Run(StageCommand),
    /// Loads a stream's script in the place of a stage.
    LoadDecoder(StreamScript),
    /// Has that script decode a message.
    Decode { topic: String, key: Option<ByteBuf>, arrival: Micros, payload: ByteBuf },
}

/// A message from the child to the main process.
#[derive(Serialize, Deserialize)]
pub enum ChildEvent {
    Output(OutputRecord),
    Log(LogLine),
    /// The JSON that a stream's script has made of a message.
    Rows(ByteBuf),
    /// A trigger wants links to these readers. The main process answers with a `Result<(), String>`.
    Link(String, Vec<usize>),
    /// The call of this number is about to run.
    Calling(u64),
    /// This call has run too long, and the process ends.
    Overran(u64),
    /// The request is finished.
    Done(StepReport),
}

/// A call of [`crate::trigger::Output`].
#[derive(Serialize, Deserialize)]
pub enum OutputRecord {
    Points(FrameKind, Precision, Batches),
    DeadLetter { trigger: String, reason: String, precision: Precision, points: Batches },
}

/// The result of a request, and the stage's status after it.
#[derive(Serialize, Deserialize)]
pub struct StepReport {
    pub outcome: Result<StateRows, String>,
    /// The earliest time at which a tick can have an effect.
    pub next_due: Option<Micros>,
    /// Whether one of the stage's scripts defines `fireRow`.
    pub takes_rows: bool,
    /// The metrics of each trigger of the stage.
    pub counts: Vec<TriggerCounts>,
    pub alert_changes: AlertChanges,
    /// The steps of the points that are traced, and whether further ones were missed.
    pub traced: (Vec<Step>, bool),
}

/// A trigger's metrics. All but the gauges are those of this request alone.
#[derive(Serialize, Deserialize)]
pub struct TriggerCounts {
    pub counters: Vec<u64>,
    pub gauges: [usize; 3],
    pub warnings: Vec<Occurrences>,
    pub last_error: Option<String>,
}

/// Writes one message, preceded by its length.
pub fn write(to: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut bytes = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let len = u32::try_from(bytes.len() - 4).map_err(io::Error::other)?;
    bytes.splice(..4, len.to_be_bytes());
    to.write_all(&bytes)
}

/// Reads one message, and returns it with its length in bytes.
pub fn read<T: DeserializeOwned>(from: &mut impl Read) -> io::Result<(T, usize)> {
    let mut len = [0; 4];
    from.read_exact(&mut len)?;
    let mut bytes = vec![0; u32::from_be_bytes(len) as usize];
    from.read_exact(&mut bytes)?;
    Ok((postcard::from_bytes(&bytes).map_err(io::Error::other)?, bytes.len()))
}
