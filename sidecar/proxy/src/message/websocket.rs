/// A close frame with the code 1012, "service restart".
pub(super) const SERVICE_RESTART: &[u8] = &[0x88, 2, 0x03, 0xf4];
const CLOSE_OPCODE: u8 = 8;

/// Follows a WebSocket's frames just enough to know where another one can be put in.
#[derive(Default)]
pub(crate) struct Frames {
    header: Vec<u8>,
    payload_left: u64,
    pub closed: bool,
}

impl Frames {
    pub(super) fn at_boundary(&self) -> bool {
        self.header.is_empty() && self.payload_left == 0
    }

    /// Takes in `bytes` up to the end of the current frame, and returns how many that was.
    pub(super) fn advance(&mut self, bytes: &[u8]) -> usize {
        let mut taken = 0;
        while taken < bytes.len() && (taken == 0 || !self.at_boundary()) {
            if self.payload_left > 0 {
                let skipped = self.payload_left.min((bytes.len() - taken) as u64);
                self.payload_left -= skipped;
                taken += skipped as usize;
            } else {
                self.header.push(bytes[taken]);
                taken += 1;
                if let Some(length) = payload_length(&self.header) {
                    self.closed |= self.header[0] & 0x0f == CLOSE_OPCODE;
                    self.payload_left = length;
                    self.header.clear();
                }
            }
        }
        taken
    }
}

/// `None` while the header is incomplete.
fn payload_length(header: &[u8]) -> Option<u64> {
    let second = *header.get(1)?;
    let extended = match second & 0x7f {
        126 => 2,
        127 => 8,
        _ => 0,
    };
    let mask = if second & 0x80 == 0 { 0 } else { 4 };
    let digits = &header.get(2..2 + extended + mask)?[..extended];
    let long = digits.iter().fold(0, |length, digit| length << 8 | u64::from(*digit));
    Some(if extended == 0 { u64::from(second & 0x7f) } else { long })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tokio_tungstenite::tungstenite::protocol::frame::Frame;
    use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};

    use super::*;

    proptest! {
        #[test]
        fn it_finds_every_boundary_however_the_bytes_are_cut(
            sizes in prop::collection::vec(prop::sample::select(&[0, 1, 125, 126, 65_536]), 1..5),
            cut in 3..300usize,
        ) {
            let (mut wire, mut ends) = (Vec::new(), Vec::new());
            for size in sizes {
                let frame = Frame::message(vec![0x88; size], OpCode::Data(Data::Binary), true);
                frame.format(&mut wire).unwrap();
                ends.push(wire.len());
            }
            let (mut frames, mut at, mut found) = (Frames::default(), 0, Vec::new());
            while at < wire.len() {
                at += frames.advance(&wire[at..wire.len().min((at / cut + 1) * cut)]);
                found.extend(frames.at_boundary().then_some(at));
            }
            prop_assert_eq!(found, ends);
            prop_assert!(!frames.closed);
        }
    }
}
