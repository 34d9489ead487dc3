//! Polls the partitions' end offsets, which give the source its watermark, its lag and its health.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use futures_util::FutureExt;
use rdkafka::consumer::Consumer;

use super::{IDLE_POLL, KafkaReader, explained};
use crate::source::kafka::end_offsets::EndOffsets;
use crate::source::kafka::member::KafkaConsumer;

/// The time between end-offset polls, unless a timer or a rebalance needs one sooner.
const END_OFFSETS_INTERVAL: Duration = Duration::from_secs(5);

/// The state of the end-offset polls, which run one at a time, each on a thread of its own.
#[derive(Default)]
pub(super) struct EndOffsetPoller {
    pub running: Option<JoinHandle<anyhow::Result<EndOffsets>>>,
    /// When the last poll began, and after how many rebalances.
    began: Option<(Instant, u64)>,
    /// Whether a timer is waiting for the watermark to advance.
    is_asked_for: bool,
    /// The oldest result whose records are not all read.
    open: Option<EndOffsets>,
}

impl EndOffsetPoller {
    /// Whether it is time for another poll, given how many rebalances have happened by now.
    fn is_due(&self, rebalances: u64) -> bool {
        let Some((began, rebalances_then)) = self.began else { return true };
        let interval = if self.is_asked_for { IDLE_POLL } else { END_OFFSETS_INTERVAL };
        rebalances_then != rebalances || began.elapsed() > interval
    }
}

impl KafkaReader {
    /// Drives the end-offset polls, and advances the watermark to a poll's time once all that the brokers had
    /// by then is read.
    pub(super) fn poll_end_offsets(
        &mut self,
        client: &Arc<KafkaConsumer>,
        poller: &mut EndOffsetPoller,
    ) -> anyhow::Result<()> {
        let member = client.context();
        let rebalances = member.rebalances.load(Relaxed);
        let is_current = |end_offsets: &EndOffsets| {
            end_offsets.rebalances == rebalances && member.has_joined.load(Relaxed)
        };
        poller.open.take_if(|end_offsets| !is_current(end_offsets));
        if let Some(ended) = poller.running.take_if(|running| running.is_finished()) {
            match ended
                .join()
                .ok()
                .context("the thread that asks Kafka for the partitions' end offsets has failed")?
            {
                Ok(end_offsets) => {
                    member.reporter.clear();
                    member.metrics.lag.set(end_offsets.unread(client)?);
                    let problem = match &end_offsets.missing_topic {
                        Some(topic) => Some(format!("there is no topic {topic}")),
                        None => {
                            member.refusal.lock().clone().or_else(|| member.state.as_ref()?.lock().failure())
                        }
                    };
                    match problem {
                        Some(problem) => self.report_health(Err(anyhow!(problem))),
                        None => self.report_health(Ok(())),
                    }
                    if is_current(&end_offsets) {
                        if member.state.is_none() {
                            self.positions.begin(client, end_offsets.starts())?;
                            self.positions.follow(client)?;
                        }
                        member.watermark.assign(end_offsets.assignment.clone());
                        poller.open = Some(end_offsets.after(poller.open.take()));
                    }
                }
                Err(cause) => {
                    member.watermark.down();
                    self.report_health(Err(explained(client, cause)));
                }
            }
        }
        if let Some(end_offsets) =
            poller.open.take_if(|end_offsets| end_offsets.unread(client).is_ok_and(|unread| unread == 0))
        {
            member.watermark.caught_up_to(end_offsets.time);
        }
        poller.is_asked_for |= member.watermark.asked().now_or_never().is_some();
        if poller.is_due(rebalances) && poller.running.is_none() {
            let client = client.clone();
            let source = self.source.clone();
            let topics = self.settings.topics.clone();
            let poll = move || EndOffsets::take(&client, &source, &topics);
            poller.running = Some(std::thread::Builder::new().spawn(poll)?);
            poller.began = Some((Instant::now(), rebalances));
            poller.is_asked_for = false;
        }
        Ok(())
    }
}
