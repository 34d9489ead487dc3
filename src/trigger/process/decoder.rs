//! Stands in for a stream's script, which runs in a child process of its own.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio_util::sync::CancellationToken;

use super::ScriptProcess;
use super::child::{ChildEffect, ChildEnded, ChildStep};
use super::protocol::ChildRequest;
use crate::codec::stream::Message;
use crate::source::{DecoderScript, PrepareError, RunningScript};
use crate::trigger::{ScriptFile, StageContext};

/// A stream's `DECODER`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StreamScript {
    pub stream: String,
    pub file: ScriptFile,
}

impl StreamScript {
    /// Loads the script once, in the process that this thread's scripts share, to find its mistakes.
    pub fn check(&self) -> Result<(), String> {
        let process = ScriptProcess::for_this_thread();
        let mut process = process.borrow_mut();
        let number = process.add_stage();
        let loaded = self.load(&mut process, number, &StageContext::default());
        process.remove_stage(number);
        loaded
    }

    /// Loads the script in a process, under the number of a stage.
    fn load(&self, process: &mut ScriptProcess, number: u64, context: &StageContext) -> Result<(), String> {
        let mut step = ChildStep::from(ChildRequest::LoadDecoder(self.clone()));
        loop {
            match process.run(number, &mut step, true, context, &mut drop) {
                Ok(report) => return report.outcome.map(drop),
                // The next attempt fails that call without running it.
                Err(ChildEnded::ByACall) => {}
                Err(ChildEnded::Unexplained(how)) => {
                    return Err(format!("{}: its process fails: {how}", self.file.name));
                }
            }
        }
    }
}

impl DecoderScript for StreamScript {
    fn instance(&self) -> Box<dyn RunningScript> {
        let process = ScriptProcess::default();
        Box::new(RemoteDecoder {
            script: self.clone(),
            process,
            loaded_at: None,
            context: StageContext::default(),
        })
    }
}

/// A stream's script with its process.
struct RemoteDecoder {
    script: StreamScript,
    process: ScriptProcess,
    /// How often the process had ended when the script was loaded.
    loaded_at: Option<u64>,
    context: StageContext,
}

impl RunningScript for RemoteDecoder {
    fn decode(&mut self, message: &Message<'_>, abort: &CancellationToken) -> Result<Vec<u8>, PrepareError> {
        self.context.abort = abort.clone();
        let mut step = ChildStep::from(ChildRequest::Decode {
            topic: message.topic.into(),
            key: message.key.map(ByteBuf::from),
            arrival: message.arrival,
            payload: ByteBuf::from(message.payload),
        });
        // The process may have been ended from outside, so only a second end is blamed on the message.
        for _ in 0..2 {
            if self.loaded_at != Some(self.process.ends) {
                self.script.load(&mut self.process, 0, &self.context).map_err(PrepareError::Unavailable)?;
                self.loaded_at = Some(self.process.ends);
            }
            let mut rows = Vec::new();
            let mut take = |effect| match effect {
                ChildEffect::Rows(json) => rows = json,
                ChildEffect::Log(line) => line.log(),
                ChildEffect::Output(..) => {}
            };
            if let Ok(report) = self.process.run(0, &mut step, false, &self.context, &mut take) {
                return Ok(report.outcome.map(|_| rows)?);
            }
            if abort.is_cancelled() {
                return Err(PrepareError::Unavailable("the stream was stopped while its script ran".into()));
            }
        }
        Err(format!(
            "{}: the script has crashed its process, probably for lack of memory",
            self.script.file.name
        )
        .into())
    }
}
