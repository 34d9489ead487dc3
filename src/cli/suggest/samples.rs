//! Gets the messages for which a stream is suggested: from a broker, or from a file.

use std::io::{self, Read, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use rumqttc::{Packet, QoS, Subscribe, SubscribeReasonCode};
use serde_json::value::RawValue;
use tokio::time::{Instant, timeout_at};

use super::Arguments;
use crate::cli::BadUsage;
use crate::codec::stream::OwnedMessage;
use crate::model::{clock_at, without_bom};
use crate::net::{Broker, MqttVersion, SecretUrl, TlsSettings, filter_matches, unshared_filter};

/// Listening ends with this many messages, or this many bytes of them.
const MAX_MESSAGES: usize = 1000;
const MAX_LEN: usize = 16 << 20;

fn message(topic: &str, key: Option<&str>, payload: &[u8]) -> OwnedMessage {
    let (key, payload) = (key.map(Vec::from), Bytes::copy_from_slice(payload));
    OwnedMessage { topic: topic.into(), key, arrival: clock_at(SystemTime::now()), payload }
}

/// Subscribes in a session that ends with the connection, and returns what comes. Retained messages count only if no
/// others come, since their times are old.
pub(super) async fn listen(arguments: &Arguments) -> anyhow::Result<Vec<OwnedMessage>> {
    let Arguments { filter, broker, ca_file, duration, .. } = arguments;
    let url =
        SecretUrl::try_from(broker.clone()).map_err(|problem| BadUsage(format!("--broker: {problem}")))?;
    let tls = TlsSettings::trusting(ca_file.clone().map(Into::into));
    let dialer = Broker::new(&url, None, None, &tls).and_then(|broker| broker.dialer(MqttVersion::V3));
    let dialer = dialer.map_err(|invalid| BadUsage(format!("--broker: {}", invalid.problem)))?;
    // No pings are sent, so the keep-alive outlasts the listening.
    let keep_alive = duration.saturating_add(Duration::from_secs(5));
    let mut connection =
        dialer.connect(&format!("afterwrite-suggest-{:08x}", fastrand::u32(..)), false, keep_alive).await?;
    // A member of a shared subscription would take messages from the others.
    let subscribe = Subscribe { pkid: 1, ..Subscribe::new(unshared_filter(filter), QoS::AtMostOnce) };
    connection.send([Packet::Subscribe(subscribe)]).await?;

    let end = Instant::now() + Duration::from(*duration).min(Duration::from_secs(12 * 3600));
    let (mut live, mut retained) = (Vec::new(), Vec::new());
    let mut len = 0;
    while live.len() < MAX_MESSAGES
        && len < MAX_LEN
        && let Ok(received) = timeout_at(end, connection.read_within(MAX_LEN)).await
    {
        match received?.packet {
            Packet::SubAck(reply) => {
                ensure!(
                    !reply.return_codes.contains(&SubscribeReasonCode::Failure),
                    "the broker refuses the subscription"
                );
                writeln!(io::stderr(), "Listening to {filter} at {url} for {duration}")?;
            }
            Packet::Publish(publish) if !publish.payload.is_empty() => {
                len += publish.payload.len();
                let list = if publish.retain { &mut retained } else { &mut live };
                list.push(message(&publish.topic, None, &publish.payload));
            }
            _ => {}
        }
    }
    // All that is needed has come, whatever the broker makes of this.
    let _ = connection.send([Packet::Disconnect]).await;
    if live.is_empty() && !retained.is_empty() {
        writeln!(
            io::stderr(),
            "Only retained messages came, which a stream reads only with `retained = true`"
        )?;
        return Ok(retained);
    }
    ensure!(
        !live.is_empty(),
        "no message came on {filter} in {duration}; check the filter, whose wildcards are + and #, or listen longer with --for"
    );
    Ok(live)
}

/// Reads a file of samples: one binary payload, JSON values one after the other, or lines.
pub(super) fn read(path: &Path, filter: &str, is_kafka: bool) -> anyhow::Result<Vec<OwnedMessage>> {
    let cannot_read = || format!("cannot read {}", path.display());
    let file: Box<dyn Read> = if path == Path::new("-") {
        Box::new(io::stdin())
    } else {
        Box::new(std::fs::File::open(path).with_context(cannot_read)?)
    };
    let mut bytes = Vec::new();
    file.take(MAX_LEN as u64 + 1).read_to_end(&mut bytes).with_context(cannot_read)?;
    ensure!(bytes.len() <= MAX_LEN, "{} has more than {} MiB", path.display(), MAX_LEN >> 20);
    let filter = unshared_filter(filter);
    let stand_in = filter.replace(['+', '#'], "example");
    let Ok(text) = str::from_utf8(without_bom(&bytes)) else {
        return Ok(vec![message(&stand_in, None, &bytes)]);
    };
    let values: Result<Vec<&RawValue>, _> = serde_json::Deserializer::from_str(text).into_iter().collect();
    if let Ok(values) = values
        && text.trim_start().starts_with(['{', '['])
    {
        let all =
            values.iter().take(MAX_MESSAGES).map(|value| message(&stand_in, None, value.get().as_bytes()));
        return Ok(all.collect());
    }

    let lines =
        Vec::from_iter(text.lines().map(str::trim).filter(|line| !line.is_empty()).take(MAX_MESSAGES));
    let with_topic = |line: &&str| {
        // A topic can have spaces, and so ends at the first one after which it matches, or before JSON.
        let before_json = line.find(" {").or(line.find(" ["));
        let mut ends = before_json.into_iter().chain(line.match_indices(' ').map(|(at, _)| at));
        let (head, payload) = ends.find_map(|at| {
            let (head, payload) = line.split_at(at);
            let fits = if is_kafka {
                Some(at) == before_json && !head.contains('{')
            } else {
                filter_matches(filter, head)
            };
            fits.then_some((head, payload.trim_start().as_bytes()))
        })?;
        Some(if is_kafka { message(filter, Some(head), payload) } else { message(head, None, payload) })
    };
    let messages = Vec::from_iter(lines.iter().filter_map(with_topic));
    let starts_with_a_topic = |line: &&str| {
        line.split(' ').next().is_some_and(|word| word.contains('/') && !word.contains(['{', '=']))
    };
    match (messages.is_empty(), lines.iter().find(|line| starts_with_a_topic(line))) {
        (false, _) => Ok(messages),
        (true, _) if lines.is_empty() => bail!("{} has no sample", path.display()),
        (true, Some(line)) => bail!("no sample has a topic that matches {filter}; one is: {line:.100}"),
        (true, None) => Ok(lines.iter().map(|line| message(&stand_in, None, line.as_bytes())).collect()),
    }
}
