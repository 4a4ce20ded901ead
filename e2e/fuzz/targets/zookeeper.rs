//! A client's frames: each is decoded, and each write is then applied to a store.

#![no_main]

use std::time::Duration;

use libfuzzer_sys::fuzz_target;
use understudy_fuzz::allocating_at_most;
use understudy_store::{Caller, Command, Proposal, Secret, SessionId, Stamp, Store};
use understudy_zookeeper::request::{Connect, Request};

const SESSION: SessionId = SessionId(1);

fn apply(store: &mut Store, command: Command) {
    let proposal = Proposal { origin: None, first_serial: 0, commands: vec![command] };
    store.apply(Stamp::default(), proposal, &mut Vec::new(), |_, _| ());
}

fuzz_target!(|frames: Vec<&[u8]>| {
    let mut store = Store::default();
    let (secret, timeout) = (Secret::default(), Duration::MAX);
    let (client, member) = Default::default();
    apply(&mut store, Command::Open { session: SESSION, secret, timeout, client, member });
    for frame in frames {
        let decoded = allocating_at_most(1024 + 32 * frame.len(), || {
            _ = Connect::decode(frame);
            Request::decode(frame, SESSION)
        });
        if let Ok((_, Request::Write { ops, .. })) = decoded {
            apply(&mut store, Command::Write(Caller::default(), ops));
        }
    }

    let mut saved = Vec::new();
    store.save(&mut saved).unwrap();
    assert_eq!(Store::load(&mut &saved[..]).unwrap(), store);
    apply(&mut store, Command::Close(SESSION));
    assert!(store.subtree("/").all(|(_, node)| node.stat.owner().is_none()));
});
