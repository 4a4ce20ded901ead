//! What members send each other: the messages of the election, the log and the files.

#![no_main]

use bytes::BytesMut;
use libfuzzer_sys::fuzz_target;
use serde::de::DeserializeOwned;
use tokio_util::codec::Decoder;
use understudy_core::{Instant, Member, MemberId, Term, View};
use understudy_election::Message;
use understudy_fuzz::allocating_at_most;
use understudy_log::wire::{Down, History, MAX_MESSAGE_BYTES, Up};
use understudy_log::{Epoch, Replica, Settings};
use understudy_peer::Codec;
use understudy_store::Proposal;

/// A decoded message may be this many times as large as its bytes.
const GROWTH: usize = 256;

/// The messages that `bytes` holds, read once as a stream of frames and once as a single frame.
fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Vec<T> {
    let whole = [&(bytes.len() as u32).to_be_bytes(), bytes].concat();
    let mut messages = Vec::new();
    // Room for a frame is made as soon as its length is known.
    for (stream, frame) in [(bytes, MAX_MESSAGE_BYTES), (&whole, 0)] {
        let (mut codec, mut input) = (Codec::<T>::new(MAX_MESSAGE_BYTES), BytesMut::from(stream));
        let limit = 4096 + frame + GROWTH * bytes.len();
        while let Ok(Some(message)) = allocating_at_most(limit, || codec.decode(&mut input)) {
            messages.push(message);
        }
    }
    messages
}

fn replica() -> Replica {
    let me = Member { id: MemberId(1), name: "a".into(), ip: [127, 0, 0, 1].into() };
    Replica::new(View::alone(me), Settings::default(), History::default(), 0)
}

fuzz_target!(|bytes: &[u8]| {
    decode::<Message>(bytes);
    decode::<Proposal>(bytes);
    allocating_at_most(4096 + GROWTH * bytes.len(), || understudy_files::decodes(bytes));

    let (mut primary, mut link) = (replica(), None);
    primary.lead(Epoch { term: Term(1), nonce: 1 });
    for message in decode(bytes) {
        match (message, link) {
            (Up::Hello(hello), _) => link = primary.admit(&hello).map(|it| it.link),
            (Up::Ack(ack), Some(link)) => primary.acknowledge(link, ack),
            _ => {}
        }
        primary.settle(Instant::ZERO, true);
        assert_eq!(primary.commit(), 0, "it has committed what it has not stored");
    }

    let mut follower = replica();
    for message in decode(bytes) {
        match message {
            Down::Resume { after, last } if after <= follower.last() => {
                follower.follow(Term(1), after, last);
            }
            Down::Entries { entries, commit, .. } => _ = follower.accept(entries, commit),
            _ => {}
        }
        follower.unstored().last().inspect(|entry| follower.stored(entry));
        follower.settle(Instant::ZERO, false);
        assert!(follower.commit() <= follower.ack().index);
    }
});
