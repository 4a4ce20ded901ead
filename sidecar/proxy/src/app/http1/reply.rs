//! Reads a reply from the bytes that have come so far. Nothing here does IO.

use std::mem::MaybeUninit;

use bytes::{Buf, Bytes, BytesMut};
use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use httparse::{ParserConfig, Status};
use hyper::body::Frame;
use hyper::ext::ReasonPhrase;

use crate::message::{BoxError, Reply, headers};
use crate::transport::MAX_HEAD_BYTES;

const MAX_FIELDS: usize = 100;

pub(super) struct Head {
    pub reply: Reply,
    pub framing: Framing,
    pub keep_alive: bool,
}

/// What is left of a body, and how its end will be known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Framing {
    Length(u64),
    UntilClose,
    ChunkSize,
    /// This much data, and then a line break.
    Chunk(u64),
    Trailers,
    Ended,
}

pub(super) enum Step {
    Frame(Frame<Bytes>),
    /// Nothing can be done without more input.
    More,
    End,
}

/// Takes the final head off `input`, and any interim ones before it.
pub(super) fn take_head(input: &mut BytesMut, is_head: bool) -> Result<Option<Head>, BoxError> {
    while !input.is_empty() {
        let mut fields = [const { MaybeUninit::uninit() }; MAX_FIELDS];
        let mut parsed = httparse::Response::new(&mut []);
        let parser = ParserConfig::default();
        let status = parser.parse_response_with_uninit_headers(&mut parsed, input, &mut fields)?;
        let Some(length) = bounded(status, input)? else { break };
        let (status, is_current) = (parsed.code.unwrap_or_default(), parsed.version == Some(1));
        let mut reply = Reply::default();
        *reply.status_mut() = StatusCode::from_u16(status)?;
        *reply.headers_mut() = collect(parsed.headers, &input[..length])?;
        if let Some(own) = parsed.reason.filter(|it| Some(*it) != reply.status().canonical_reason())
        {
            reply.extensions_mut().insert(ReasonPhrase::try_from(own.as_bytes())?);
        }
        input.advance(length);

        let framing = match status {
            100 | 102..200 => continue,
            101 | 204 | 304 => Framing::Ended,
            _ if is_head => Framing::Ended,
            _ => framing(reply.headers_mut())?,
        };
        let closes = headers::has_token(reply.headers(), CONNECTION, "close");
        let keep_alive = is_current && !closes && framing != Framing::UntilClose;
        return Ok(Some(Head { reply, framing, keep_alive }));
    }
    Ok(None)
}

/// The length of what was parsed, once it is complete.
fn bounded(status: Status<usize>, input: &[u8]) -> Result<Option<usize>, BoxError> {
    let length = if let Status::Complete(length) = status { Some(length) } else { None };
    if length.unwrap_or(input.len()) > MAX_HEAD_BYTES as usize {
        return Err("a head, a chunk's size or the trailers are too long".into());
    }
    Ok(length)
}

/// The values share one copy of `text`, so that they do not pin the connection's buffer.
fn collect(fields: &[httparse::Header<'_>], text: &[u8]) -> Result<HeaderMap, BoxError> {
    let (copy, mut map) = (Bytes::copy_from_slice(text), HeaderMap::with_capacity(fields.len()));
    for field in fields {
        let start = field.value.first().and_then(|first| text.element_offset(first)).unwrap_or(0);
        let value = HeaderValue::from_maybe_shared(copy.slice(start..start + field.value.len()))?;
        map.append(HeaderName::from_bytes(field.name.as_bytes())?, value);
    }
    Ok(map)
}

fn framing(fields: &mut HeaderMap) -> Result<Framing, BoxError> {
    if fields.contains_key(TRANSFER_ENCODING) {
        fields.remove(CONTENT_LENGTH);
        let is_chunked = headers::is_plainly_framed(fields);
        return if is_chunked { Ok(Framing::ChunkSize) } else { Err("an unknown coding".into()) };
    }
    let mut lengths = fields.get_all(CONTENT_LENGTH).iter();
    let Some(first) = lengths.next() else { return Ok(Framing::UntilClose) };
    if !first.as_bytes().iter().all(u8::is_ascii_digit) || lengths.any(|other| other != first) {
        return Err("a bad Content-Length".into());
    }
    Ok(Framing::of_length(first.to_str()?.parse()?))
}

impl Framing {
    fn of_length(left: u64) -> Self {
        if left == 0 { Self::Ended } else { Self::Length(left) }
    }

    /// Takes the next piece of the body off `input`.
    pub(super) fn take(&mut self, input: &mut BytesMut) -> Result<Step, BoxError> {
        let data = |input: &mut BytesMut, left: u64| {
            let data = input.split_to(left.min(input.len() as u64) as usize).freeze();
            (left - data.len() as u64, Step::Frame(Frame::data(data)))
        };
        loop {
            match *self {
                Self::Ended => return Ok(Step::End),
                _ if input.is_empty() => return Ok(Step::More),
                Self::UntilClose => return Ok(data(input, u64::MAX).1),
                Self::Length(left) => {
                    let (left, step) = data(input, left);
                    *self = Self::of_length(left);
                    return Ok(step);
                }
                Self::Chunk(0) => match input.get(..2) {
                    None => return Ok(Step::More),
                    Some(b"\r\n") => {
                        input.advance(2);
                        *self = Self::ChunkSize;
                    }
                    Some(_) => return Err("a chunk is longer than its size".into()),
                },
                Self::Chunk(left) => {
                    let (left, step) = data(input, left);
                    *self = Self::Chunk(left);
                    return Ok(step);
                }
                Self::ChunkSize => {
                    // httparse would take an empty line for the last chunk.
                    let line = httparse::parse_chunk_size(input).ok();
                    let line =
                        line.filter(|_| input[0].is_ascii_hexdigit()).ok_or("a bad chunk")?;
                    let Status::Complete((length, size)) = line else {
                        return bounded(Status::Partial, input).map(|_| Step::More);
                    };
                    input.advance(length);
                    *self = if size == 0 { Self::Trailers } else { Self::Chunk(size) };
                }
                Self::Trailers => {
                    let mut fields = [httparse::EMPTY_HEADER; MAX_FIELDS];
                    let parsed = httparse::parse_headers(input, &mut fields)?;
                    let Status::Complete((length, fields)) = parsed else {
                        return bounded(Status::Partial, input).map(|_| Step::More);
                    };
                    bounded(Status::Complete(length), input)?;
                    let trailers = collect(fields, &input[..length])?;
                    input.advance(length);
                    *self = Self::Ended;
                    if !trailers.is_empty() {
                        return Ok(Step::Frame(Frame::trailers(trailers)));
                    }
                }
            }
        }
    }

    /// There will be no more input.
    pub(super) fn close(&mut self) -> Result<(), BoxError> {
        if *self != Self::UntilClose {
            return Err("the reply was cut short".into());
        }
        *self = Self::Ended;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The data, the trailers and what is left over of `wire`, if it comes `cut` bytes at a time.
    fn read(wire: &[u8], cut: usize) -> Result<(Vec<u8>, HeaderMap, Vec<u8>), BoxError> {
        let (mut reads, mut input) = (wire.chunks(cut), BytesMut::new());
        let mut framing = loop {
            match take_head(&mut input, false)? {
                Some(head) => break head.framing,
                None => input.extend(reads.next().ok_or("no head")?),
            }
        };
        let (mut data, mut trailers) = (Vec::new(), HeaderMap::new());
        loop {
            match framing.take(&mut input)? {
                Step::Frame(frame) => match frame.into_data() {
                    Ok(piece) => data.extend(piece),
                    Err(frame) => trailers = frame.into_trailers().unwrap(),
                },
                Step::More => match reads.next() {
                    Some(more) => input.extend(more),
                    None => framing.close()?,
                },
                Step::End => {
                    return Ok((
                        data,
                        trailers,
                        input.iter().chain(reads.flatten()).copied().collect(),
                    ));
                }
            }
        }
    }

    proptest! {
        #[test]
        fn a_body_ends_exactly_where_it_should_however_it_is_cut_and_never_sooner(
            pieces in prop::collection::vec(prop::collection::vec(any::<u8>(), 1..40), 0..4),
            chunked: bool,
            cut in 1..50usize,
            short: prop::sample::Index,
        ) {
            let mut wire = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nEmpty:\r\n".to_vec();
            let mut trailers = HeaderMap::new();
            if chunked {
                wire.extend(b"Content-Length: 1\r\nTransfer-Encoding: Chunked\r\n\r\n");
                for piece in &pieces {
                    wire.extend([format!("{:X};a=b\r\n", piece.len()).as_bytes(), piece, b"\r\n"].concat());
                }
                wire.extend(b"0\r\nSum: 1\r\n\r\n");
                trailers.insert("sum", 1.into());
            } else {
                wire.extend(format!("Content-Length: {}\r\n\r\n", pieces.concat().len()).bytes());
                wire.extend(pieces.concat());
            }
            prop_assert!(read(&wire[..short.index(wire.len())], cut).is_err());
            wire.extend(b"next");
            prop_assert_eq!(read(&wire, cut).unwrap(), (pieces.concat(), trailers, b"next".into()));
        }
    }

    #[test]
    fn doubtful_framing_and_endless_lines_are_errors() {
        let (chunked, long) = ("Transfer-Encoding: chunked\r\n\r\n", "x".repeat(70_000));
        for rest in [
            "Content-Length: 1\r\nContent-Length: 2\r\n\r\nxx".into(),
            "Content-Length: +1\r\n\r\nx".into(),
            "Content-Length:\r\n\r\n".into(),
            "Content-Length: 99999999999999999999\r\n\r\n".into(),
            "Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n".into(),
            format!("Long: {long}\r\n\r\n"),
            format!("{chunked}\r\n\r\n"),
            format!("{chunked}1\r\nxyz0\r\n\r\n"),
            format!("{chunked}10000000000000000\r\n\r\n"),
            format!("{chunked}0;{long}\r\n\r\n"),
            format!("{chunked}0\r\nLong: {long}\r\n\r\n"),
        ] {
            let wire = format!("HTTP/1.1 200 OK\r\n{rest}");
            assert!(read(wire.as_bytes(), 1000).is_err(), "{rest:.60}");
        }
    }
}
