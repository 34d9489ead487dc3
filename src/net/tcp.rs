//! A TCP stream that can be told not to wake its thread for a while.
//!
//! The runtime's thread wakes for each packet on a socket that it watches, whether or not anything waits to read.
//! For small messages those wakes cost more than the messages do.

use std::io::{self, Write};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// A TCP stream that the runtime either watches, or leaves alone until its next use.
pub enum PausableStream {
    Watched(TcpStream),
    Paused(std::net::TcpStream),
    /// A change between the other two has failed, and closed the socket.
    Closed,
}

impl PausableStream {
    /// Stops watching the socket until the next read, or the next write that must wait.
    pub fn pause(&mut self) {
        *self = match std::mem::replace(self, Self::Closed) {
            Self::Watched(stream) => stream.into_std().map_or(Self::Closed, Self::Paused),
            other => other,
        };
    }

    /// Has the runtime watch the socket again, and returns the stream.
    fn watched(&mut self) -> io::Result<Pin<&mut TcpStream>> {
        *self = match std::mem::replace(self, Self::Closed) {
            Self::Paused(stream) => Self::Watched(TcpStream::from_std(stream)?),
            other => other,
        };
        match self {
            Self::Watched(stream) => Ok(Pin::new(stream)),
            Self::Paused(_) | Self::Closed => Err(io::ErrorKind::NotConnected.into()),
        }
    }
}

impl AsyncRead for PausableStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.watched()?.poll_read(context, buffer)
    }
}

impl AsyncWrite for PausableStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if let Self::Paused(stream) = &mut *self {
            match stream.write(bytes) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                written => return Poll::Ready(written),
            }
        }
        self.watched()?.poll_write(context, bytes)
    }

    /// TCP has nothing to flush.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.watched()?.poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_paused_stream_loses_nothing_in_either_direction() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut ours =
            PausableStream::Watched(TcpStream::connect(listener.local_addr().unwrap()).await.unwrap());
        let (mut theirs, _) = listener.accept().await.unwrap();
        ours.pause();
        theirs.write_u8(7).await.unwrap();
        // This is more than the sockets' buffers hold, so the write must wait.
        let sent = vec![1; 32 << 20];
        let mut received = vec![0; sent.len()];
        tokio::try_join!(ours.write_all(&sent), theirs.read_exact(&mut received)).unwrap();
        ours.pause();
        assert!(received == sent && ours.read_u8().await.unwrap() == 7);
    }
}
