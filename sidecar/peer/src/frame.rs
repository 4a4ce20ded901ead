use std::io;
use std::marker::PhantomData;

use bytes::{Bytes, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::codec::{Decoder, Encoder, LengthDelimitedCodec};

/// A `Stream` of the messages `In` and a `Sink` of the messages `Out`.
pub type Framed<Io, In, Out = In> = tokio_util::codec::Framed<Io, Codec<In, Out>>;

/// Speaks in messages over `io`. One of more than `max_bytes` is an error, sent or received.
pub fn framed<Io, In, Out>(io: Io, max_bytes: usize) -> Framed<Io, In, Out> {
    tokio_util::codec::Framed::new(io, Codec::new(max_bytes))
}

/// A four-byte length, then the message in postcard's format.
///
/// That format is positional, so any change to a message needs a new version of its service.
pub struct Codec<In, Out = In> {
    frames: LengthDelimitedCodec,
    messages: PhantomData<fn(Out) -> In>,
}

impl<In, Out> Codec<In, Out> {
    pub fn new(max_bytes: usize) -> Self {
        let frames = LengthDelimitedCodec::builder().max_frame_length(max_bytes).new_codec();
        Self { frames, messages: PhantomData }
    }
}

impl<In: DeserializeOwned, Out> Decoder for Codec<In, Out> {
    type Item = In;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<In>> {
        let frame = self.frames.decode(input)?;
        frame.map(|frame| postcard::from_bytes(&frame).map_err(io::Error::other)).transpose()
    }
}

impl<In, Out: Serialize> Encoder<Out> for Codec<In, Out> {
    type Error = io::Error;

    fn encode(&mut self, message: Out, output: &mut BytesMut) -> io::Result<()> {
        let frame = postcard::to_stdvec(&message).map_err(io::Error::other)?;
        self.frames.encode(Bytes::from(frame), output)
    }
}
