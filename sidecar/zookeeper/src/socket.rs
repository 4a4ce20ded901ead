use std::io;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::jute::Malformed;
use crate::reply::Replies;

/// What an idle connection keeps of each buffer, and what a busy one reads at once.
const IDLE_BYTES: usize = 512;
pub(crate) const BUSY_BYTES: usize = 32 << 10;

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// A client's byte stream, as frames.
pub(crate) struct Socket {
    io: Box<dyn Io>,
    pub(crate) input: BytesMut,
    pub(crate) replies: Replies,
    read_bytes: usize,
}

impl Socket {
    pub(crate) fn new(io: impl Io + 'static) -> Self {
        let (input, replies) = Default::default();
        Self { io: Box::new(io), input, replies, read_bytes: IDLE_BYTES }
    }

    /// Waits for more input. Safe to cancel.
    pub(crate) async fn fill(&mut self) -> io::Result<()> {
        if self.input.is_empty() && self.input.try_reclaim(2 * BUSY_BYTES) {
            self.input = BytesMut::new();
        }
        self.input.reserve(self.read_bytes);
        let read = self.io.read_buf(&mut self.input).await?;
        self.read_bytes = (4 * read).clamp(IDLE_BYTES, BUSY_BYTES);
        if read == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }

    /// The next frame, if all of it has arrived.
    pub(crate) fn frame(&mut self, max_bytes: usize) -> Result<Option<BytesMut>, Malformed> {
        let Some(length) = self.input.first_chunk() else { return Ok(None) };
        let length = u32::from_be_bytes(*length) as usize;
        if length > max_bytes {
            return Err(Malformed("it is too long"));
        }
        if self.input.len() < 4 + length {
            return Ok(None);
        }
        self.input.advance(4);
        Ok(Some(self.input.split_to(length)))
    }

    pub(crate) async fn next_frame(&mut self, max_bytes: usize) -> io::Result<BytesMut> {
        loop {
            match self.frame(max_bytes)? {
                Some(frame) => return Ok(frame),
                None => self.fill().await?,
            }
        }
    }

    /// Fails if the client does not take the replies within `patience`.
    pub(crate) async fn flush(&mut self, patience: Duration) -> io::Result<()> {
        let sent = async {
            self.io.write_all(&self.replies.0).await?;
            self.io.flush().await
        };
        timeout(patience, sent).await??;
        self.replies.0.clear();
        self.replies.0.shrink_to(2 * BUSY_BYTES);
        Ok(())
    }

    /// Sends what is left and ends the connection.
    pub(crate) async fn finish(&mut self, patience: Duration) -> io::Result<()> {
        self.flush(patience).await?;
        let closed = async {
            self.io.shutdown().await?;
            // Closing with input unread would reset the connection, and could take the reply along.
            tokio::io::copy(&mut self.io, &mut tokio::io::sink()).await.map(drop)
        };
        timeout(patience, closed).await?
    }
}
