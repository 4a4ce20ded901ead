//! A connection to every other member, for the election's messages. It may drop any of them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use futures::{SinkExt, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Interval, MissedTickBehavior, interval, timeout};
use tracing::debug;
use understudy_core::{Member, MemberId};
use understudy_crds::Claim;
use understudy_election::Message;
use understudy_peer::{Framed, Listener, Network, Service, Stream, conversation};

const MAX_MESSAGE: usize = 64 << 10;
/// Past this many unsent messages to one peer, newer ones are dropped.
const MAX_UNSENT: usize = 64;
const REDIAL: Duration = Duration::from_millis(500);
/// After this long, a new connection gets through sooner than TCP's ever rarer retries.
const DEAD_PEER: Duration = Duration::from_secs(3);

/// The first thing that each side says.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) member: Member,
    pub(super) pod_uid: String,
    pub(super) claim: Option<Claim>,
}

#[derive(Serialize, Deserialize)]
enum Frame {
    Hello(Hello),
    Message(Message),
}

type Link = Framed<Stream, Frame>;
/// The address, if it was this side that dialled, and how the exchange of hellos went.
type Greeting = (Option<IpAddr>, io::Result<(Link, Hello)>);

pub(super) enum Event {
    Message(MemberId, Message),
    PeersChanged,
}

pub(super) struct Mesh {
    network: Network,
    listener: Listener,
    me: Hello,
    wanted: BTreeSet<IpAddr>,
    redial: Interval,
    dialling: BTreeSet<IpAddr>,
    greetings: JoinSet<Greeting>,
    /// Two members that dial each other at once have two. The newest is used for sending.
    connections: BTreeMap<u64, (Hello, mpsc::Sender<Message>)>,
    conversations: JoinSet<u64>,
    opened: u64,
    inbox: (mpsc::Sender<Event>, mpsc::Receiver<Event>),
}

impl Mesh {
    pub(super) fn new(network: Network, me: Hello) -> io::Result<Self> {
        let mut redial = interval(REDIAL);
        redial.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            listener: network.listen(Service::ELECTION)?,
            network,
            me,
            wanted: BTreeSet::new(),
            redial,
            dialling: BTreeSet::new(),
            greetings: JoinSet::new(),
            connections: BTreeMap::new(),
            conversations: JoinSet::new(),
            opened: 0,
            inbox: mpsc::channel(MAX_UNSENT),
        })
    }

    pub(super) fn connect_to(&mut self, addresses: impl Iterator<Item = IpAddr>) {
        self.wanted = addresses.filter(|&ip| ip != self.me.member.ip).collect();
        self.dial();
    }

    pub(super) fn peers(&self) -> HashMap<MemberId, &Hello> {
        self.connections.values().map(|(hello, _)| (hello.member.id, hello)).collect()
    }

    pub(super) fn send(&self, to: MemberId, message: Message) {
        let newest = self.connections.values().rev().find(|(hello, _)| hello.member.id == to);
        if let Some((_, outbox)) = newest {
            _ = outbox.try_send(message);
        }
    }

    /// Safe to cancel.
    pub(super) async fn next(&mut self) -> Event {
        loop {
            tokio::select! {
                Some(event) = self.inbox.1.recv() => return event,
                Some(Ok(ended)) = self.conversations.join_next() => {
                    self.connections.remove(&ended);
                    return Event::PeersChanged;
                }
                Some(Ok((dialled, greeting))) = self.greetings.join_next() => {
                    dialled.map(|ip| self.dialling.remove(&ip));
                    match greeting {
                        Ok((link, hello)) => return self.open(link, hello),
                        Err(error) => debug!(?dialled, %error, "no connection"),
                    }
                }
                (stream, _) = self.listener.accept() => {
                    let me = self.me.clone();
                    self.greetings.spawn(async move { (None, greet(stream, me).await) });
                }
                _ = self.redial.tick() => self.dial(),
            }
        }
    }

    fn dial(&mut self) {
        for &ip in &self.wanted {
            let connected = self.connections.values().any(|(hello, _)| hello.member.ip == ip);
            if !connected && self.dialling.insert(ip) {
                let (network, me) = (self.network.clone(), self.me.clone());
                let dial =
                    async move { greet(network.connect(ip, Service::ELECTION).await?, me).await };
                self.greetings.spawn(async move { (Some(ip), dial.await) });
            }
        }
    }

    fn open(&mut self, mut link: Link, hello: Hello) -> Event {
        self.opened += 1;
        let (number, peer, inbox) = (self.opened, hello.member.id, self.inbox.0.clone());
        let (outbox, mut unsent) = mpsc::channel(MAX_UNSENT);
        self.connections.insert(number, (hello, outbox));
        self.conversations.spawn(async move {
            loop {
                let alive = tokio::select! {
                    Some(message) = unsent.recv() => link.send(Frame::Message(message)).await.is_ok(),
                    frame = link.next() => match frame {
                        Some(Ok(Frame::Message(it))) => inbox.send(Event::Message(peer, it)).await.is_ok(),
                        _ => false,
                    },
                };
                if !alive {
                    return number;
                }
            }
        });
        Event::PeersChanged
    }
}

async fn greet(stream: Stream, me: Hello) -> io::Result<(Link, Hello)> {
    let (mut link, own_id): (Link, _) =
        (conversation(stream, MAX_MESSAGE, DEAD_PEER)?, me.member.id);
    link.send(Frame::Hello(me)).await?;
    match timeout(DEAD_PEER, link.next()).await?.transpose()? {
        Some(Frame::Hello(hello)) if hello.member.id != own_id => Ok((link, hello)),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}
