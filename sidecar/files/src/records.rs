//! A file of values, for lists that may be too long to keep in memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::Result;

const MAX_RECORD_BYTES: usize = 4 << 20;

pub(crate) fn append(out: &mut impl Write, value: &impl Serialize) -> Result {
    Ok(append_encoded(out, &postcard::to_stdvec(value)?)?)
}

pub(crate) fn append_encoded(out: &mut impl Write, record: &[u8]) -> io::Result<()> {
    out.write_all(&(record.len() as u32).to_le_bytes())?;
    out.write_all(record)
}

pub(crate) fn read_one<T: DeserializeOwned>(input: &mut impl Read) -> Result<T> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let mut record = vec![0; MAX_RECORD_BYTES.min(u32::from_le_bytes(length) as usize)];
    input.read_exact(&mut record)?;
    Ok(postcard::from_bytes(&record)?)
}

/// Reads `file` from its start.
pub(crate) fn read<T: DeserializeOwned>(mut file: File) -> Result<impl Iterator<Item = Result<T>>> {
    file.rewind()?;
    Ok(read_on(file))
}

/// Reads `file` from where it is.
pub(crate) fn read_on<T: DeserializeOwned>(file: File) -> impl Iterator<Item = Result<T>> {
    let mut input = BufReader::new(file);
    let mut next = move || {
        if input.fill_buf()?.is_empty() { Ok(None) } else { read_one(&mut input).map(Some) }
    };
    std::iter::from_fn(move || next().transpose())
}
