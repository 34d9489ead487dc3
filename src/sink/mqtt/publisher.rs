//! One publishing connection, which pings while it is idle.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use rumqttc::{Packet, PubRel, Publish, QoS};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use crate::net::{BrokerTerms, Connection, MqttError, Reason, Received};

/// The most unfinished publishes on one connection. A broker of 3.1.1 does not state its limit, and
/// Mosquitto's default is 20.
const MAX_IN_FLIGHT: usize = 10;

/// One pooled connection.
pub(super) struct Publisher {
    /// The connection, or `None` once it is spent. A send takes the connection out, so a send that fails or
    /// is cancelled midway closes it, and no late acknowledgement can be taken for the next send's.
    connection: Arc<Mutex<Option<Connection>>>,
    pub terms: BrokerTerms,
}

impl Publisher {
    /// Takes over a connection whose broker was told this `keep_alive`.
    pub fn new(connection: Connection, keep_alive: Duration) -> Self {
        let terms = connection.terms;
        let connection = Arc::new(Mutex::new(Some(connection)));
        tokio::spawn(keep_pinging(Arc::downgrade(&connection), terms.keep_alive.unwrap_or(keep_alive)));
        Self { connection, terms }
    }

    /// Whether the connection can be used again. An idle one has nothing to read, unless it was closed.
    pub async fn is_open(&self) -> bool {
        self.connection
            .lock()
            .await
            .as_mut()
            .is_some_and(|connection| connection.read().now_or_never().is_none())
    }

    /// Sends the packets a window at a time, and waits until the broker has acknowledged each window. Adds
    /// those before the first failure to `accepted`. Returns the broker's reason if it has refused one.
    ///
    /// A retry sends its first packet alone, so that those after a refused one do not arrive again and again.
    pub async fn publish(
        &self,
        mut publishes: &[Publish],
        is_retry: bool,
        accepted: &mut usize,
    ) -> Result<Option<Reason>, MqttError> {
        let mut slot = self.connection.lock().await;
        let mut connection = slot.take().ok_or_else(MqttError::closed)?;
        let max_in_flight = self.terms.max_in_flight.unwrap_or(MAX_IN_FLIGHT).min(MAX_IN_FLIGHT);
        let mut window_len = if is_retry { 1 } else { max_in_flight };
        let mut refusal = None;
        while refusal.is_none()
            && !publishes.is_empty()
            && let Some(window) = publishes.split_off(..window_len.min(publishes.len()))
        {
            let first_refused = publish_window(&mut connection, window).await?;
            *accepted += first_refused.map_or(window.len(), |(number, _)| number);
            refusal = first_refused.map(|(_, reason)| reason);
            window_len = max_in_flight;
        }
        *slot = Some(connection);
        Ok(refusal)
    }
}

/// Sends packets together, and waits for their answers. Returns the index and reason of the first refused one.
async fn publish_window(
    connection: &mut Connection,
    window: &[Publish],
) -> Result<Option<(usize, Reason)>, MqttError> {
    let mut open = Vec::new();
    let mut packets = Vec::with_capacity(window.len() + 1);
    for (pkid, publish) in (1..).zip(window) {
        if publish.qos != QoS::AtMostOnce {
            open.push(pkid);
        }
        packets.push(Packet::Publish(Publish { pkid, ..publish.clone() }));
    }
    // QoS 0 has no acknowledgement, but the answer to a ping shows that the broker read this far.
    let mut awaits_ping = open.is_empty();
    if awaits_ping {
        packets.push(Packet::PingReq);
    }
    connection.send(packets).await?;
    let mut refusals = Vec::new();
    while awaits_ping || !open.is_empty() {
        let Received { packet, refusal, .. } = connection.read_within(0).await?;
        let finished = match packet {
            Packet::PubRec(reply) if refusal.is_none() => {
                connection.send([Packet::PubRel(PubRel::new(reply.pkid))]).await?;
                continue;
            }
            Packet::PubRec(reply) => reply.pkid,
            Packet::PubAck(reply) => reply.pkid,
            Packet::PubComp(reply) => reply.pkid,
            Packet::PingResp => {
                awaits_ping = false;
                continue;
            }
            _ => continue,
        };
        if open.contains(&finished) {
            open.retain(|pkid| *pkid != finished);
            refusals.extend(refusal.map(|reason| (usize::from(finished) - 1, reason)));
        }
    }
    Ok(refusals.into_iter().min_by_key(|(number, _)| *number))
}

/// Pings twice in each keep-alive, until the connection is dropped or spent.
async fn keep_pinging(connection: Weak<Mutex<Option<Connection>>>, keep_alive: Duration) {
    loop {
        sleep(keep_alive / 2).await;
        let Some(shared) = connection.upgrade() else { return };
        // A send that is under way keeps the connection alive itself.
        let Ok(mut slot) = shared.try_lock() else { continue };
        let Some(mut idle) = slot.take() else { return };
        if let Ok(Ok(_)) = timeout(keep_alive / 2, publish_window(&mut idle, &[])).await {
            *slot = Some(idle);
        }
    }
}
