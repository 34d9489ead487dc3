//! One MQTT connection, packet by packet. Its packets are those of 3.1.1, whichever version it speaks.
//!
//! rumqttc only encodes and decodes packets. Its own connection would acknowledge, resend and drop by
//! its own rules, and hold a message of any size in memory.

use bytes::{Buf, BufMut, BytesMut};
use rumqttc::{Connect, Packet};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::mqtt5::{self, Translated};
use super::tcp::PausableStream;
use super::{BrokerTerms, MAX_PACKET_LEN, MAX_SMALL_LEN, MqttError, Reason, SAMPLE_LEN};

/// The least that the read buffer grows by.
const READ_LEN: usize = 16 << 10;
/// The most that a PUBLISH has before its payload: a topic and a packet id.
const MAX_PUBLISH_HEAD_LEN: usize = 2 + u16::MAX as usize + 2;
/// The bytes that the large packets of all connections may take together. A packet that is larger still takes
/// the whole budget.
const LARGE_PACKET_BUDGET: usize = 24 << 20;
static LARGE_PACKET_MEMORY: Semaphore = Semaphore::const_new(LARGE_PACKET_BUDGET);

/// A TCP stream, with or without TLS.
pub(super) trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {
    fn tcp(&mut self) -> &mut PausableStream;
}

impl Socket for PausableStream {
    fn tcp(&mut self) -> &mut PausableStream {
        self
    }
}

#[cfg(feature = "tls")]
impl Socket for tokio_native_tls::TlsStream<PausableStream> {
    fn tcp(&mut self) -> &mut PausableStream {
        self.get_mut().get_mut().get_mut()
    }
}

/// An open connection to a broker.
pub struct Connection {
    socket: Box<dyn Socket>,
    buffer: BytesMut,
    /// The memory reserved for the large packet that is being read.
    room: Option<SemaphorePermit<'static>>,
    /// The bytes of the last packet that are yet to be read and thrown away.
    to_skip: usize,
    /// Whether the connection speaks MQTT 5.
    pub is_v5: bool,
    pub terms: BrokerTerms,
}

/// A packet that was read. A large packet's memory stays reserved until this is dropped.
pub struct Received {
    pub packet: Packet,
    /// How many bytes were cut from the end of a payload that was too long.
    pub skipped: usize,
    /// Why the broker refuses what the packet answers. Only MQTT 5 has this.
    pub refusal: Option<Reason>,
    _room: Option<SemaphorePermit<'static>>,
}

impl Connection {
    pub(super) fn new(socket: Box<dyn Socket>, is_v5: bool) -> Self {
        Self { socket, buffer: BytesMut::new(), room: None, to_skip: 0, is_v5, terms: BrokerTerms::default() }
    }

    /// Lets packets arrive without waking the thread, until the next read.
    pub fn pause(&mut self) {
        self.socket.tcp().pause();
    }

    /// Sends the CONNECT and reads the CONNACK.
    pub(super) async fn log_in(&mut self, request: Connect) -> Result<(), MqttError> {
        self.send([Packet::Connect(request)]).await?;
        let (mut frame, header_len, _) = self.read_frame(0).await?;
        if self.is_v5 && frame.first() == Some(&0x20) {
            self.terms = mqtt5::read_connack(frame, header_len)?;
            return Ok(());
        }
        let Packet::ConnAck(reply) = Packet::read(&mut frame, MAX_PACKET_LEN)? else {
            return Err(MqttError::Broken(
                "the server's first packet is no CONNACK; check that the URL names an MQTT broker".into(),
            ));
        };
        self.terms.session_present = reply.session_present;
        Reason::of_return_code(reply.code).map_or(Ok(()), |reason| Err(MqttError::Refused(reason)))
    }

    /// Reads the next packet, for a client that expects no messages. Cancelling this loses nothing.
    pub async fn read(&mut self) -> Result<Packet, MqttError> {
        Ok(self.read_within(0).await?.packet)
    }

    /// Reads the next packet, and cuts a payload that is much longer than `max_payload_len`. Cancelling this
    /// loses nothing.
    pub async fn read_within(&mut self, max_payload_len: usize) -> Result<Received, MqttError> {
        let (mut frame, header_len, mut skipped) = self.read_frame(max_payload_len).await?;
        if !self.is_v5 {
            if skipped > 0 {
                frame = with_own_len(frame, header_len);
            }
            let packet = Packet::read(&mut frame, MAX_PACKET_LEN)?;
            return Ok(Received { packet, skipped, refusal: None, _room: self.room.take() });
        }
        let body = frame.split_off(header_len).freeze();
        let Translated { packet, refusal, properties_len } =
            mqtt5::read(frame.first().copied().unwrap_or(0), body)?;
        // Properties count towards a packet that was cut, so that its payload is never taken for a whole one.
        if skipped > 0 {
            skipped += properties_len;
        }
        Ok(Received { packet, skipped, refusal, _room: self.room.take() })
    }

    /// Reads the next packet's bytes. Returns them, their fixed header's length, and how many were cut off.
    async fn read_frame(&mut self, max_payload_len: usize) -> Result<(BytesMut, usize, usize), MqttError> {
        let (header_len, body_len) = self.read_header().await?;
        let is_cut = body_len > MAX_PUBLISH_HEAD_LEN + max_payload_len.max(SAMPLE_LEN);
        let kept_len = if is_cut { MAX_PUBLISH_HEAD_LEN + SAMPLE_LEN } else { body_len };
        if kept_len > MAX_SMALL_LEN && self.room.is_none() {
            self.room = LARGE_PACKET_MEMORY.acquire_many(kept_len.min(LARGE_PACKET_BUDGET) as u32).await.ok();
        }
        let frame_len = header_len + kept_len;
        while self.buffer.len() < frame_len {
            self.read_more(frame_len - self.buffer.len()).await?;
        }
        let frame = self.buffer.split_to(frame_len);
        self.to_skip = body_len - kept_len;
        if kept_len > MAX_SMALL_LEN {
            // Copies the rest of the buffer, which would otherwise keep the large packet's memory.
            self.buffer = BytesMut::from(&*self.buffer);
        }
        Ok((frame, header_len, self.to_skip))
    }

    /// Returns the lengths of the next packet's fixed header and of what follows that.
    async fn read_header(&mut self) -> Result<(usize, usize), MqttError> {
        loop {
            let skipped = self.to_skip.min(self.buffer.len());
            self.buffer.advance(skipped);
            self.to_skip -= skipped;
            if let Some((digits, body_len)) =
                mqtt5::variable_length(self.buffer.get(1..).unwrap_or_default())?
            {
                return Ok((1 + digits, body_len));
            }
            self.read_more(1).await?;
        }
    }

    /// Reads from the socket once, with room for at least `missing` bytes.
    async fn read_more(&mut self, missing: usize) -> Result<(), MqttError> {
        if self.buffer.capacity() - self.buffer.len() < missing {
            self.buffer.reserve(missing.max(READ_LEN));
        }
        match self.socket.read_buf(&mut self.buffer).await? {
            0 => Err(MqttError::closed()),
            _ => Ok(()),
        }
    }

    pub async fn send(&mut self, packets: impl IntoIterator<Item = Packet>) -> Result<(), MqttError> {
        let mut bytes = BytesMut::new();
        for packet in packets {
            if self.is_v5 {
                mqtt5::write(packet, &mut bytes)?;
            } else {
                packet.write(&mut bytes, usize::MAX)?;
            }
        }
        self.socket.write_all(&bytes).await?;
        Ok(self.socket.flush().await?)
    }
}

/// Rewrites the length in the fixed header of a packet that was cut.
fn with_own_len(mut frame: BytesMut, header_len: usize) -> BytesMut {
    let mut body_len = frame.len() - header_len;
    let mut rewritten = BytesMut::from(frame.split_to(header_len).get(..1).unwrap_or_default());
    while body_len > 0x7f {
        rewritten.put_u8(body_len as u8 | 0x80);
        body_len >>= 7;
    }
    rewritten.put_u8(body_len as u8);
    rewritten.extend_from_slice(&frame);
    rewritten
}
