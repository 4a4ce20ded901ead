//! ZooKeeper's encoding: big-endian numbers, and lengths of four bytes where -1 means null.

use std::io;

use bytes::BufMut;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed request: {0}")]
pub struct Malformed(pub(crate) &'static str);

impl From<Malformed> for io::Error {
    fn from(error: Malformed) -> Self {
        Self::new(io::ErrorKind::InvalidData, error)
    }
}

const SHORT: Malformed = Malformed("it ends too soon");

pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Reader<'a> {
    pub(crate) fn int(&mut self) -> Result<i32, Malformed> {
        self.array().map(i32::from_be_bytes)
    }

    pub(crate) fn long(&mut self) -> Result<i64, Malformed> {
        self.array().map(i64::from_be_bytes)
    }

    pub(crate) fn flag(&mut self) -> Result<bool, Malformed> {
        self.array().map(|[byte]| byte != 0)
    }

    pub(crate) fn buffer(&mut self) -> Result<Option<&'a [u8]>, Malformed> {
        let Ok(length) = usize::try_from(self.int()?) else { return Ok(None) };
        self.0.split_off(..length).ok_or(SHORT).map(Some)
    }

    /// kazoo sends an empty string as null.
    pub(crate) fn text(&mut self) -> Result<&'a str, Malformed> {
        str::from_utf8(self.buffer()?.unwrap_or_default()).map_err(|_| Malformed("it is not UTF-8"))
    }

    /// Memory grows with the items that are there, not with the count that is claimed.
    pub(crate) fn list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, Malformed>,
    ) -> Result<Vec<T>, Malformed> {
        (0..self.int()?).map(|_| item(self)).collect()
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(SHORT)?;
        self.0 = rest;
        Ok(*bytes)
    }
}

pub(crate) trait Writer: BufMut + Sized {
    fn put_buffer(&mut self, bytes: Option<&[u8]>) {
        self.put_i32(bytes.map_or(-1, |bytes| bytes.len() as i32));
        self.put_slice(bytes.unwrap_or_default());
    }

    fn put_text(&mut self, text: &str) {
        self.put_buffer(Some(text.as_bytes()));
    }

    fn put_texts<'a>(&mut self, texts: impl ExactSizeIterator<Item = &'a str>) {
        self.put_i32(texts.len() as i32);
        texts.for_each(|text| self.put_text(text));
    }
}

impl Writer for Vec<u8> {}
