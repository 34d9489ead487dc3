//! MQTT 5 on the wire. The rest of the program knows only the packets of 3.1.1, which this translates.
//!
//! Apart from a broker's limits and its reason codes, no property of MQTT 5 is used. Packets are read here,
//! because rumqttc fails on a short DISCONNECT and on properties that are cut off.

use std::fmt;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use rumqttc::v5::mqttbytes::{self, v5};
use rumqttc::{
    ConnectReturnCode, Packet, PubAck, PubComp, PubRec, PubRel, Publish, QoS, SubAck, SubscribeReasonCode,
    UnsubAck,
};

use super::MqttError;

/// A reason code of MQTT 5 that reports a failure. The return codes of 3.1.1 are converted to these.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Reason(u8);

impl Reason {
    pub const UNSPECIFIED: Self = Self(0x80);
    pub const IMPLEMENTATION_SPECIFIC: Self = Self(0x83);
    pub const UNSUPPORTED_VERSION: Self = Self(0x84);
    pub const CLIENT_ID_INVALID: Self = Self(0x85);
    pub const BAD_LOGIN: Self = Self(0x86);
    pub const NOT_AUTHORIZED: Self = Self(0x87);
    pub const UNAVAILABLE: Self = Self(0x88);
    pub const SESSION_TAKEN_OVER: Self = Self(0x8e);
    pub const TOPIC_INVALID: Self = Self(0x90);
    pub const PACKET_TOO_LARGE: Self = Self(0x95);
    pub const PAYLOAD_INVALID: Self = Self(0x99);

    /// Returns the reason if the code is one of failure.
    fn of_code(code: u8) -> Option<Self> {
        (code >= 0x80).then_some(Self(code))
    }

    /// Converts the return code in a CONNACK of 3.1.1. Returns `None` for success.
    pub(super) fn of_return_code(code: ConnectReturnCode) -> Option<Self> {
        match code {
            ConnectReturnCode::Success => None,
            ConnectReturnCode::RefusedProtocolVersion => Some(Self::UNSUPPORTED_VERSION),
            ConnectReturnCode::BadClientId => Some(Self::CLIENT_ID_INVALID),
            ConnectReturnCode::ServiceUnavailable => Some(Self::UNAVAILABLE),
            ConnectReturnCode::BadUserNamePassword => Some(Self::BAD_LOGIN),
            ConnectReturnCode::NotAuthorized => Some(Self::NOT_AUTHORIZED),
        }
    }

    /// Whether the trouble is the broker's load or state, and so may pass without an operator.
    pub fn may_pass(self) -> bool {
        matches!(self.0, 0x88 | 0x89 | 0x8b | 0x8d | 0x8e | 0x91 | 0x93 | 0x96..=0x98 | 0x9c | 0x9f | 0xa0)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            0x80 => "unspecified error",
            0x81 => "malformed packet",
            0x82 => "protocol error",
            0x83 => "implementation specific error",
            0x84 => "unsupported protocol version",
            0x85 => "client id not valid",
            0x86 => "bad user name or password",
            0x87 => "not authorized",
            0x88 => "server unavailable",
            0x89 => "server busy",
            0x8a => "banned",
            0x8b => "server shutting down",
            0x8c => "bad authentication method",
            0x8d => "keep-alive timeout",
            0x8e => "session taken over by another client with this client id",
            0x8f => "topic filter invalid",
            0x90 => "topic name invalid",
            0x93 => "receive maximum exceeded",
            0x95 => "packet too large",
            0x96 => "message rate too high",
            0x97 => "quota exceeded",
            0x98 => "administrative action",
            0x99 => "payload format invalid",
            0x9a => "retain not supported",
            0x9b => "QoS not supported",
            0x9c => "use another server",
            0x9d => "server moved",
            0x9e => "shared subscriptions not supported",
            0x9f => "connection rate exceeded",
            0xa0 => "maximum connect time",
            0xa2 => "wildcard subscriptions not supported",
            code => return write!(f, "reason code {code:#x}"),
        })
    }
}

/// What a broker says of itself in its CONNACK. One of 3.1.1 says only whether it has a session.
#[derive(Debug, Clone, Copy, Default)]
pub struct BrokerTerms {
    /// Whether the broker had kept a session for this client.
    pub session_present: bool,
    pub max_packet_len: Option<usize>,
    pub max_qos: Option<QoS>,
    /// The most publishes that may await their acknowledgement.
    pub max_in_flight: Option<usize>,
    pub lacks_retain: bool,
    /// The keep-alive that the broker demands in place of ours.
    pub keep_alive: Option<Duration>,
    /// How long the broker keeps the session of a client that is away, if less than was asked for.
    pub session_expiry: Option<Duration>,
}

fn malformed(cause: impl fmt::Display) -> MqttError {
    MqttError::Broken(format!("what the broker sent is not an MQTT 5 packet: {cause}"))
}

fn qos_of(qos: QoS) -> mqttbytes::QoS {
    match qos {
        QoS::AtMostOnce => mqttbytes::QoS::AtMostOnce,
        QoS::AtLeastOnce => mqttbytes::QoS::AtLeastOnce,
        QoS::ExactlyOnce => mqttbytes::QoS::ExactlyOnce,
    }
}

/// Appends a packet in the form of MQTT 5.
pub(super) fn write(packet: Packet, out: &mut BytesMut) -> Result<(), MqttError> {
    let translated = match packet {
        Packet::Connect(connect) => {
            // In 3.1.1 a session that is not clean lasts for ever. In 5 it ends with the connection by default.
            let lasting = || v5::ConnectProperties {
                session_expiry_interval: Some(u32::MAX),
                ..v5::ConnectProperties::new()
            };
            let request = v5::Connect {
                keep_alive: connect.keep_alive,
                client_id: connect.client_id,
                clean_start: connect.clean_session,
                properties: (!connect.clean_session).then(lasting),
            };
            let login = connect.login.map(|login| v5::Login::new(login.username, login.password));
            v5::Packet::Connect(request, None, login)
        }
        Packet::Publish(Publish { dup, qos, retain, topic, pkid, payload }) => {
            let qos = qos_of(qos);
            let topic = topic.into();
            v5::Packet::Publish(v5::Publish { dup, qos, retain, topic, pkid, payload, properties: None })
        }
        Packet::Subscribe(subscribe) => {
            let filters =
                subscribe.filters.into_iter().map(|filter| v5::Filter::new(filter.path, qos_of(filter.qos)));
            v5::Packet::Subscribe(v5::Subscribe {
                pkid: subscribe.pkid,
                filters: filters.collect(),
                properties: None,
            })
        }
        Packet::Unsubscribe(request) => v5::Packet::Unsubscribe(v5::Unsubscribe {
            pkid: request.pkid,
            filters: request.topics,
            properties: None,
        }),
        // Acknowledgements, pings and a plain DISCONNECT are the same in both versions.
        other => return Ok(other.write(out, usize::MAX).map(drop)?),
    };
    translated.write(out, None).map(drop).map_err(malformed)
}

/// Reads a whole CONNACK, which follows its fixed header of `header_len` bytes.
pub(super) fn read_connack(mut frame: BytesMut, header_len: usize) -> Result<BrokerTerms, MqttError> {
    match frame.get(header_len..) {
        Some([_flags, code, ..]) if let Some(reason) = Reason::of_code(*code) => {
            return Err(MqttError::Refused(reason));
        }
        // An answer without properties is that of a broker of 3.1.1, which cannot have understood the request.
        Some([_, _]) => return Err(MqttError::Refused(Reason::UNSUPPORTED_VERSION)),
        _ => {}
    }
    let v5::Packet::ConnAck(reply) = v5::Packet::read(&mut frame, None).map_err(malformed)? else {
        return Err(malformed("expected a CONNACK"));
    };
    if reply.code != v5::ConnectReturnCode::Success {
        return Err(MqttError::Refused(Reason::UNSUPPORTED_VERSION));
    }
    let terms = BrokerTerms { session_present: reply.session_present, ..BrokerTerms::default() };
    let Some(properties) = reply.properties else { return Ok(terms) };
    let seconds = |seconds: u32| Duration::from_secs(seconds.into());
    Ok(BrokerTerms {
        max_packet_len: properties.max_packet_size.map(|len| len as usize),
        max_qos: properties.max_qos.and_then(|qos| rumqttc::qos(qos).ok()),
        max_in_flight: properties.receive_max.map(|count| usize::from(count).max(1)),
        lacks_retain: properties.retain_available == Some(0),
        keep_alive: properties
            .server_keep_alive
            .filter(|given| *given > 0)
            .map(|given| seconds(given.into())),
        session_expiry: properties.session_expiry_interval.filter(|given| *given < u32::MAX).map(seconds),
        ..terms
    })
}

/// A packet in the form of 3.1.1, with what that form has no place for.
pub(super) struct Translated {
    pub packet: Packet,
    pub refusal: Option<Reason>,
    /// The bytes of a PUBLISH's properties.
    pub properties_len: usize,
}

/// Reads a packet other than a CONNACK from its first byte and its body. A PUBLISH may be cut short.
pub(super) fn read(first_byte: u8, mut body: Bytes) -> Result<Translated, MqttError> {
    let mut refusal = None;
    let mut properties_len = 0;
    let packet = match first_byte >> 4 {
        3 => {
            let topic_len = usize::from(body.try_get_u16().map_err(malformed)?).min(body.len());
            let topic = String::from_utf8(body.split_to(topic_len).into()).map_err(malformed)?;
            let qos = rumqttc::qos((first_byte >> 1) & 3)?;
            let pkid = if qos == QoS::AtMostOnce { 0 } else { body.try_get_u16().map_err(malformed)? };
            properties_len = skip_properties(&mut body)?;
            let dup = first_byte & 8 != 0;
            let retain = first_byte & 1 != 0;
            Packet::Publish(Publish { dup, qos, retain, topic, pkid, payload: body })
        }
        kind @ 4..=7 => {
            let pkid = body.try_get_u16().map_err(malformed)?;
            refusal = body.first().copied().and_then(Reason::of_code);
            match kind {
                4 => Packet::PubAck(PubAck::new(pkid)),
                5 => Packet::PubRec(PubRec::new(pkid)),
                6 => Packet::PubRel(PubRel::new(pkid)),
                _ => Packet::PubComp(PubComp::new(pkid)),
            }
        }
        9 => {
            let pkid = body.try_get_u16().map_err(malformed)?;
            skip_properties(&mut body)?;
            refusal = body.iter().copied().find_map(Reason::of_code);
            let outcome = |code: &u8| {
                rumqttc::qos(*code).map_or(SubscribeReasonCode::Failure, SubscribeReasonCode::Success)
            };
            Packet::SubAck(SubAck::new(pkid, body.iter().map(outcome).collect()))
        }
        11 => Packet::UnsubAck(UnsubAck::new(body.try_get_u16().map_err(malformed)?)),
        13 => Packet::PingResp,
        14 => {
            let reason = body.first().copied().and_then(Reason::of_code);
            return Err(reason.map_or_else(MqttError::closed, MqttError::Disconnected));
        }
        kind => return Err(malformed(format!("a client gets no packet of type {kind}"))),
    };
    Ok(Translated { packet, refusal, properties_len })
}

/// Moves past the properties, or to the end if they are cut off. Returns the bytes that it passed.
fn skip_properties(body: &mut Bytes) -> Result<usize, MqttError> {
    let (digits, len) = variable_length(body)?.ok_or_else(|| malformed("it ends before its properties"))?;
    let passed = (digits + len).min(body.len());
    body.advance(passed);
    Ok(passed)
}

/// Reads a length of up to four digits of seven bits, lowest first, of which the last has no top bit.
/// Returns the number of digits and the length, or `None` if the bytes end before it does.
pub(super) fn variable_length(bytes: &[u8]) -> Result<Option<(usize, usize)>, MqttError> {
    let mut len = 0;
    for (number, digit) in bytes.iter().take(4).enumerate() {
        len |= usize::from(digit & 0x7f) << (7 * number);
        if digit & 0x80 == 0 {
            return Ok(Some((number + 1, len)));
        }
    }
    if bytes.len() >= 4 { Err(rumqttc::Error::MalformedRemainingLength.into()) } else { Ok(None) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn a_packet_is_read_within_its_bytes_or_refused(
            first_byte: u8,
            body in prop::collection::vec(prop_oneof![0..4u8, any::<u8>()], 0..40),
        ) {
            let frame = [&[0x20, body.len() as u8], &*body].concat();
            if read_connack(BytesMut::from(&*frame), 2).is_ok() {
                prop_assert_eq!(body[1], 0);
            }
            if let Ok(Translated { packet: Packet::Publish(publish), .. }) = read(first_byte, body.clone().into()) {
                prop_assert!(body.ends_with(&publish.payload));
            }
        }
    }

    #[test]
    fn a_disconnect_gives_its_reason_without_properties() {
        let error = read(0xe0, Bytes::from_static(&[0x95])).err();
        assert!(matches!(error, Some(MqttError::Disconnected(Reason::PACKET_TOO_LARGE))));
    }
}
