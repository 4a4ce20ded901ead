use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use understudy_core::{Instant, Term};
use understudy_store::*;

const ALICE: SessionId = SessionId(1);
const BOB: SessionId = SessionId(2);

fn run_at(store: &mut Store, stamp: Stamp, command: Command) -> Result<Reply, Error> {
    let proposal = Proposal { origin: None, first_serial: 0, commands: vec![command] };
    let mut result = None;
    store.apply(stamp, proposal, &mut Vec::new(), |_, outcome| result = Some(outcome.result));
    result.unwrap().map_err(|failure| failure.error)
}

fn run(store: &mut Store, command: Command) -> Result<Reply, Error> {
    run_at(store, Stamp::default(), command)
}

fn open(session: SessionId) -> Command {
    let (secret, timeout) = (Secret::default(), Duration::from_secs(1));
    Command::Open { session, secret, timeout, client: String::new(), member: String::new() }
}

fn store() -> Store {
    let mut store = Store::default();
    run(&mut store, open(ALICE)).unwrap();
    run(&mut store, open(BOB)).unwrap();
    store
}

fn put(path: &str, lifetime: Lifetime) -> Command {
    let create = Create { path: path.into(), lifetime, ..Create::default() };
    Command::Write(Caller::default(), vec![Op::Put(create, Expect::Any)])
}

fn path(text: &str) -> Path {
    Path::new(text).unwrap()
}

fn lock(store: &mut Store, session: SessionId) -> Place {
    match run(store, Command::Lock(session, path("/locks/a"))) {
        Ok(Reply::Queued(place)) => place,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_sessions_end_frees_its_lock_for_the_next_in_line_with_a_higher_token() {
    let mut store = store();
    let (first, second) = (lock(&mut store, BOB), lock(&mut store, ALICE));
    assert_eq!((&first.behind, &second.behind), (&None, &Some(first.key.clone())));
    assert_eq!(lock(&mut store, ALICE), second, "asking again keeps the place");

    run(&mut store, Command::Close(BOB)).unwrap();
    let granted = Place { behind: None, ..second };
    assert!(granted.token > first.token);
    let too_late = run(&mut store, Command::StopWaiting(ALICE, path("/locks/a")));
    assert_eq!(too_late, Ok(Reply::Queued(granted)));
}

#[test]
fn tokens_rise_even_when_a_later_term_has_lost_commands() {
    let (mut fuller, mut stale) = (store(), store());
    run_at(&mut fuller, Stamp { term: Term(1), time: 0 }, put("/a", Lifetime::Persistent)).unwrap();
    run_at(&mut stale, Stamp { term: Term(2), time: 0 }, Command::Reap(Vec::new())).unwrap();
    assert!(lock(&mut stale, ALICE).token > lock(&mut fuller, BOB).token);
}

#[test]
fn an_ended_session_creates_nothing() {
    let mut store = store();
    run(&mut store, Command::Close(BOB)).unwrap();
    assert_eq!(run(&mut store, put("/a", Lifetime::Ephemeral(BOB))), Err(Error::Expired));
    assert_eq!(run(&mut store, Command::Lock(BOB, path("/locks/a"))), Err(Error::Expired));
}

#[test]
fn commands_that_are_sent_twice_take_effect_once() {
    let (mut store, mut outbox) = (store(), Outbox::new(7));
    let mut sent = Vec::new();
    for number in 0..3 {
        outbox.push(&put("/a", Lifetime::Persistent), number, Instant::ZERO).unwrap();
        outbox.rewind();
        sent.push(postcard::from_bytes(&outbox.next_proposal().unwrap()).unwrap());
    }
    let mut settled = Vec::new();
    for proposal in sent {
        let settle = |serial, _| settled.extend(outbox.settle(serial));
        store.apply(Stamp::default(), proposal, &mut Vec::new(), settle);
    }
    assert_eq!(settled, [0, 1, 2]);
    assert_eq!(store.key("/a").unwrap().stat.version, 2);
}

#[test]
fn a_watcher_that_is_too_far_behind_is_told_so() {
    let mut store = store();
    run(&mut store, Command::Watch(ALICE, path("/a"), WatchKind::Lasting)).unwrap();
    run(&mut store, Command::Watch(BOB, path("/a"), WatchKind::Value)).unwrap();
    for _ in 0..limits::NOTICES + 1 {
        run(&mut store, put("/a", Lifetime::Persistent)).unwrap();
    }
    let unseen = |session, seen| store.notices(session, seen).1.map(Iterator::count);
    assert_eq!((unseen(ALICE, 0), unseen(ALICE, 1)), (None, Some(limits::NOTICES)));
    assert_eq!((unseen(BOB, 0), unseen(BOB, 1), unseen(BOB, 2)), (None, Some(0), None));
}

#[test]
fn a_key_with_a_ttl_is_reaped_only_if_it_is_still_due() {
    let mut store = store();
    let at = |time| Stamp { term: Term(1), time };
    run_at(&mut store, at(0), put("/a", Lifetime::Ttl(100))).unwrap();
    assert_eq!(store.lapsed(100).count(), 0);
    let reap = Command::Reap(store.lapsed(101).cloned().collect());
    run_at(&mut store, at(101), put("/a", Lifetime::Ttl(100))).unwrap();
    run_at(&mut store, at(102), reap.clone()).unwrap();
    store.key("/a").unwrap();
    run_at(&mut store, at(202), reap).unwrap();
    assert_eq!(store.key("/a"), Err(Error::NoKey));
}

#[test]
fn a_full_store_refuses_to_grow_but_lets_itself_be_emptied() {
    let mut store = store();
    let value = Some(vec![0; limits::VALUE_BYTES].into());
    let create = Create { path: "/a".into(), value, sequential: true, ..Create::default() };
    let grow = Command::Write(Caller::default(), vec![Op::Create(create)]);
    let refusal = (0..).find_map(|_| run(&mut store, grow.clone()).err());
    assert!(matches!(refusal, Some(Error::Limit(limits::TOTAL_BYTES, _))));
    run(&mut store, put("/a0000000000", Lifetime::Persistent)).unwrap();
    run(&mut store, grow).unwrap();
}

fn any_command() -> impl Strategy<Value = Command> {
    let text = || "(/[ab]){1,3}";
    let session = || prop::sample::select(vec![ALICE, BOB]);
    let lifetime = prop_oneof![
        Just(Lifetime::Persistent),
        Just(Lifetime::Container),
        session().prop_map(Lifetime::Ephemeral)
    ];
    let create = (text(), lifetime, any::<(bool, bool)>(), ".{0,3}").prop_map(
        |(path, lifetime, (sequential, parents), value)| Create {
            path,
            value: Some(value.into()),
            lifetime,
            sequential,
            parents: parents.then_some(Lifetime::Persistent),
            acl: Acl::default(),
        },
    );
    let op = prop_oneof![
        create.prop_map(|create| Op::Put(create, Expect::Any)),
        text().prop_map(|path| Op::Delete { path, expect: Expect::Any }),
    ];
    let kind = prop::sample::select(WatchKind::ALL.to_vec());
    prop_oneof![
        8 => prop::collection::vec(op, 1..4).prop_map(|ops| Command::Write(Caller::default(), ops)),
        2 => (session(), text(), kind).prop_map(|(id, at, kind)| Command::Watch(id, path(&at), kind)),
        1 => (session(), text()).prop_map(|(id, at)| Command::Lock(id, path(&at))),
        1 => text().prop_map(|at| Command::Reap(vec![path(&at)])),
        1 => session().prop_map(Command::Close),
        1 => session().prop_map(open),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_failure_changes_nothing_and_a_snapshot_loses_nothing(
        commands in prop::collection::vec(any_command(), 1..40)
    ) {
        let mut store = store();
        for command in commands {
            let mut untouched = store.clone();
            run(&mut untouched, Command::Reap(Vec::new())).unwrap();
            if run(&mut store, command).is_err() {
                prop_assert_eq!(&store, &untouched);
            }
            let mut saved = Vec::new();
            store.save(&mut saved).unwrap();
            prop_assert_eq!(&Store::load(&mut &saved[..]).unwrap(), &store);
            for owner in store.subtree("/").filter_map(|(_, node)| node.stat.owner()) {
                prop_assert!(store.session(owner).is_ok());
            }
        }
    }
}
