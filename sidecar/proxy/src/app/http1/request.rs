//! Writes a request. Its framing is decided here, so no header of the client's can contradict it.

use std::io::{self, Write};

use futures::FutureExt;
use http::header::{CONTENT_LENGTH, TRAILER, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use tokio::net::TcpStream;

use crate::message::{Body, Request, headers};
use crate::transport::send_all;

pub(super) struct Upload {
    body: Body,
    /// `None` if it is sent in chunks.
    left: Option<u64>,
    headers: HeaderMap,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("the body broke off, or is not as long as it was said to be")]
    Client,
    #[error(transparent)]
    App(#[from] io::Error),
}

/// The head, and the body if there is one.
pub(super) fn encode(request: Request) -> (Vec<u8>, Option<Upload>) {
    let (parts, body) = request.into_parts();
    let mut head = Vec::with_capacity(512);
    let target = parts.uri.path_and_query().map_or("/", |target| target.as_str());
    for word in [parts.method.as_str(), " ", target, " HTTP/1.1\r\n"] {
        head.extend_from_slice(word.as_bytes());
    }
    let mut declared = false;
    for (name, value) in &parts.headers {
        declared |= name == CONTENT_LENGTH;
        if !is_framing(name) {
            put_field(&mut head, name, value);
        }
    }
    let empty = body.is_end_stream();
    let length = if empty { Some(0) } else { headers::content_length(&parts.headers) };
    match length {
        Some(length) if declared => put_field(&mut head, &CONTENT_LENGTH, &length.into()),
        Some(_) => {}
        None => head.extend_from_slice(b"transfer-encoding: chunked\r\n"),
    }
    head.extend_from_slice(b"\r\n");
    (head, (length != Some(0)).then_some(Upload { body, left: length, headers: parts.headers }))
}

fn is_framing(name: &HeaderName) -> bool {
    name == CONTENT_LENGTH || name == TRANSFER_ENCODING
}

fn put_field(output: &mut Vec<u8>, name: &HeaderName, value: &HeaderValue) {
    for part in [name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"] {
        output.extend_from_slice(part);
    }
}

impl Upload {
    /// Sends the head, together with the start of the body if that is there already.
    pub(super) async fn send(mut self, head: Vec<u8>, socket: &TcpStream) -> Result<(), Error> {
        let (mut unsent, mut trailers) = (head, HeaderMap::new());
        while self.left != Some(0) {
            let piece = match self.body.frame().now_or_never() {
                Some(piece) => piece,
                None => {
                    send_all(socket, [&unsent]).await?;
                    unsent.clear();
                    self.body.frame().await
                }
            };
            let Some(frame) = piece else { break };
            let data = frame.map_err(|_| Error::Client)?.into_data().unwrap_or_else(|frame| {
                trailers = frame.into_trailers().unwrap_or_default();
                Default::default()
            });
            let end: &[u8] = match &mut self.left {
                _ if data.is_empty() => continue,
                Some(left) => {
                    *left = left.checked_sub(data.len() as u64).ok_or(Error::Client)?;
                    b""
                }
                None => write!(unsent, "{:x}\r\n", data.len()).map(|()| b"\r\n")?,
            };
            send_all(socket, [&unsent, &data, end]).await?;
            unsent.clear();
        }
        match self.left {
            Some(0) => Ok(()),
            Some(_) => Err(Error::Client),
            None => {
                unsent.extend_from_slice(b"0\r\n");
                for (name, value) in trailers.iter().filter(|(name, _)| self.announced(name)) {
                    put_field(&mut unsent, name, value);
                }
                Ok(send_all(socket, [&unsent, b"\r\n"]).await?)
            }
        }
    }

    /// Some servers merge trailers into the headers, so none may repeat one of those.
    fn announced(&self, name: &HeaderName) -> bool {
        headers::has_token(&self.headers, TRAILER, name.as_str())
            && !(is_framing(name) || self.headers.contains_key(name))
    }
}
