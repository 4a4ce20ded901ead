//! Spells ZooKeeper's requests by hand, apart from the codec under test.

pub fn int(value: i32) -> Vec<u8> {
    value.to_be_bytes().into()
}

pub fn sized(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&int(bytes.as_ref().len() as i32), bytes.as_ref()].concat()
}

pub fn request(code: i32, fields: &[Vec<u8>]) -> Vec<u8> {
    sized([int(1), int(code), fields.concat()].concat())
}
