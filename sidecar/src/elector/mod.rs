//! Drives the [`Election`]: feeds it, stores its memory, and does what it asks.

mod lease;
mod mesh;
mod outlook;
mod publish;

use std::collections::HashMap;
use std::future::pending;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};
use tracing::warn;
use understudy_core::{Instant, Mandate, Member, MemberId, Progress, Term, View};
use understudy_crds::lease::{Command, Finding, Request, Seat};
use understudy_crds::status::REDUNDANT;
use understudy_crds::{Claim, Roster};
use understudy_election::{Call, Census, Election, Message, Output, Profile, Reply};
use understudy_peer::Network;

use self::lease::{Names, Stored, Swap};
use self::mesh::{Event, Hello, Mesh};
pub(crate) use self::outlook::{Outlook, Stance};
use crate::kubernetes::{CALL_TIMEOUT, Kubernetes};
use crate::pod::Pod;
use crate::state::State;

/// The rest of the member's handle on the election.
#[derive(Clone)]
pub(crate) struct ElectionHandle {
    pub(crate) view: watch::Receiver<View>,
    pub(crate) mandate: Mandate,
    pub(crate) outlook: watch::Receiver<Outlook>,
    pub(crate) stance: watch::Sender<Stance>,
    releases: mpsc::Sender<(Term, Option<MemberId>)>,
    kubernetes: Kubernetes,
}

impl ElectionHandle {
    /// Ends `term`. The app must have stopped acting as primary.
    pub(crate) async fn release(&self, term: Term, successor: Option<MemberId>) {
        _ = self.releases.send((term, successor)).await;
    }

    /// Whether a successor would be able to claim the Lease.
    pub(crate) async fn reaches_api_server(&self) -> bool {
        matches!(timeout(CALL_TIMEOUT, Stored::fetch(&self.kubernetes)).await, Ok(Ok(_)))
    }
}

pub(crate) struct Elector {
    election: Election,
    me: Hello,
    group: String,
    state: State,
    kubernetes: Kubernetes,
    stored: Option<Stored>,
    call: Option<BoxFuture<'static, anyhow::Result<Swap>>>,
    last_call_failed: bool,
    /// The election hears of each request once, so that one which it has voided stays void.
    forcing: Option<Request>,
    last_heard_primary: Option<Instant>,
    last_heartbeats: HashMap<MemberId, Instant>,
    view: watch::Sender<View>,
    mandate: Mandate,
    outlook: watch::Sender<Outlook>,
    stance: watch::Receiver<Stance>,
    releases: mpsc::Receiver<(Term, Option<MemberId>)>,
}

impl Elector {
    pub(crate) fn new(
        me: Member,
        pod: &Pod,
        claim: Option<Claim>,
        state: State,
        kubernetes: Kubernetes,
    ) -> (Self, ElectionHandle) {
        let settings = outlook::settings(&kubernetes.roster.borrow().spec);
        let (stance, (release, releases)) = (watch::Sender::default(), mpsc::channel(1));
        let elector = Self {
            election: Election::new(Instant::now(), me.id, state.memory(), settings),
            view: watch::Sender::new(View::alone(me.clone())),
            me: Hello { member: me, pod_uid: pod.uid.clone(), claim },
            group: pod.settings.group.clone(),
            state,
            kubernetes: kubernetes.clone(),
            stored: None,
            call: None,
            last_call_failed: false,
            forcing: None,
            last_heard_primary: None,
            last_heartbeats: HashMap::new(),
            mandate: Mandate::default(),
            outlook: watch::Sender::default(),
            stance: stance.subscribe(),
            releases,
        };
        let (view, outlook) = (elector.view.subscribe(), elector.outlook.subscribe());
        let mandate = elector.mandate.clone();
        (elector, ElectionHandle { view, mandate, outlook, stance, releases: release, kubernetes })
    }

    pub(crate) async fn run(
        mut self,
        network: Network,
        mut progress: watch::Receiver<Progress>,
        grants: watch::Sender<(Term, Instant)>,
    ) -> anyhow::Result<()> {
        let mut mesh = Mesh::new(network, self.me.clone())?;
        let (mut rosters, mut leases) =
            (self.kubernetes.roster.clone(), self.kubernetes.lease.clone());
        rosters.mark_changed();
        leases.mark_changed();
        // The conductor says first whether this member is fit to lead.
        self.stance.changed().await?;
        loop {
            let roster = rosters.borrow().clone();
            self.brief(&mesh, &roster, progress.borrow_and_update().clone());
            let now = Instant::now();
            self.election.tick(now);
            self.act(now, &mesh, &roster, &grants);

            let call = async {
                if let Some(call) = &mut self.call { call.await } else { pending().await }
            };
            tokio::select! {
                biased;
                event = mesh.next() => if let Event::Message(from, message) = event {
                    self.on_message(from, message);
                },
                outcome = call => self.on_reply(outcome),
                Some((term, successor)) = self.releases.recv() => {
                    if self.election.mandate().is_some_and(|(own, _)| own == term) {
                        self.election.release(Instant::now(), successor);
                    }
                }
                changed = leases.changed() => {
                    changed?;
                    let lease = leases.borrow_and_update().clone();
                    self.on_lease(&lease);
                }
                changed = rosters.changed() => {
                    changed?;
                    mesh.connect_to(rosters.borrow_and_update().members.iter().filter_map(|it| it.ip));
                }
                changed = progress.changed() => changed?,
                changed = self.stance.changed() => changed?,
                () = sleep(self.election.wake_at(now) - now) => {}
            }
        }
    }

    fn on_message(&mut self, from: MemberId, message: Message) {
        let now = Instant::now();
        if matches!(message, Message::Heartbeat(_) | Message::Release { .. }) {
            self.last_heard_primary = Some(now);
            let known = self.view.borrow().primary.as_ref().map(|primary| primary.id);
            self.last_heartbeats.retain(|&id, _| Some(id) == known);
            self.last_heartbeats.insert(from, now);
        }
        self.election.on_message(now, from, message);
    }

    fn on_lease(&mut self, lease: &k8s_openapi::api::coordination::v1::Lease) {
        let forces_me = |request: &Request| matches!(&request.command, Command::Promote { pod } if **pod == *self.me.member.name);
        let forcing = Request::read(lease).filter(forces_me);
        if forcing != std::mem::replace(&mut self.forcing, forcing.clone()) {
            self.election.set_forced(forcing.map(|request| Term(request.term)));
        }
        if let Ok(stored) = Stored::read(lease) {
            self.election.on_lease(Instant::now(), stored.for_election());
            self.keep(stored);
        }
    }

    fn on_reply(&mut self, outcome: anyhow::Result<Swap>) {
        self.call = None;
        let reply = match outcome {
            Ok(Swap::Written(stored)) => Reply::Written(self.keep(stored)),
            Ok(Swap::Current(stored)) => Reply::Current(self.keep(stored)),
            Err(error) => {
                if !self.last_call_failed {
                    warn!(error = format!("{error:#}"), "cannot use the Lease");
                }
                Reply::Unknown
            }
        };
        self.last_call_failed = reply == Reply::Unknown;
        self.election.on_reply(Instant::now(), reply);
    }

    fn keep(&mut self, stored: Stored) -> understudy_election::Lease {
        let lease = stored.for_election();
        if !self.stored.as_ref().is_some_and(|known| known.revision().includes(lease.revision)) {
            self.stored = Some(stored);
        }
        lease
    }

    /// Tells the election all that it cannot learn from messages.
    fn brief(&mut self, mesh: &Mesh, roster: &Roster, progress: Progress) {
        let stance = *self.stance.borrow_and_update();
        let ordinal = roster.members.iter().position(|it| it.uid == self.me.pod_uid);
        let listed = ordinal.map(|ordinal| &roster.members[ordinal]);
        self.election.set_settings(outlook::settings(&roster.spec));
        self.election.set_handing_over(stance.handing_over);
        self.election.set_profile(Profile {
            // A pod that is no longer listed was deleted by force, or has lost its label.
            priority: listed.map_or(0, |me| me.priority),
            ordinal: ordinal.unwrap_or_default() as u32,
            position: stance.position,
            holdings: progress.holdings,
            reluctant: stance.reluctant,
            outdated: listed.is_some_and(|me| me.outdated),
            departing: stance.departing,
            impaired: progress.impaired,
        });
        self.election.set_progress(progress);

        let present = self.present(mesh);
        let is_gone = |seat: &&Seat| {
            let emptied = present.iter().any(|it| it.volume() == seat.volume() && it.id != seat.id);
            emptied || roster.departed.contains(seat.volume())
        };
        let departed = self.listed().iter().filter(is_gone).map(|seat| MemberId(seat.id)).collect();
        let (expected, pods) = (roster.expected, roster.members.len());
        self.election.set_census(Census { expected, pods, departed });
    }

    fn act(
        &mut self,
        now: Instant,
        mesh: &Mesh,
        roster: &Arc<Roster>,
        grants: &watch::Sender<(Term, Instant)>,
    ) {
        // A member that could forget its promises must make none, and must not act.
        let unsaved = self.state.remember(self.election.memory()).err();
        let mandate = self.election.mandate().filter(|_| unsaved.is_none());
        let (term, until) = mandate.unwrap_or_default();
        self.mandate.set(term, until);
        grants.send_if_modified(|grant| std::mem::replace(grant, (term, until)) != (term, until));

        for output in self.election.take_outputs() {
            match output {
                Output::Call(call) => {
                    self.call = Some(self.start(now, call, mesh, roster, unsaved.is_none()))
                }
                _ if unsaved.is_some() => {}
                Output::Send(to, message) => mesh.send(to, message),
                Output::Broadcast(message) => {
                    mesh.peers().into_keys().for_each(|to| mesh.send(to, message.clone()));
                }
            }
        }
        if now < until {
            self.last_heard_primary = Some(now);
        }
        self.publish_view(now, mesh, roster, unsaved.is_none());
        let unsaved = unsaved.map(|error| {
            let name = &self.me.member.name;
            Finding::new(
                REDUNDANT,
                "StateUnwritable",
                format!("{name} cannot write to its state volume: {error}"),
            )
        });
        self.publish_outlook(now, mesh, roster, mandate, unsaved);
    }

    fn start(
        &self,
        now: Instant,
        call: Call,
        mesh: &Mesh,
        roster: &Arc<Roster>,
        saved: bool,
    ) -> BoxFuture<'static, anyhow::Result<Swap>> {
        let (kubernetes, known) = (self.kubernetes.clone(), self.stored.clone());
        let gap = self.last_heard_primary.map(|heard| now - heard);
        let names = Names { seats: self.present(mesh), roster: roster.clone(), gap };
        let call = async move {
            anyhow::ensure!(saved, "the state volume cannot be written");
            let Call::Write { base, record } = call else {
                return Ok(Swap::Current(Stored::fetch(&kubernetes).await?));
            };
            let stored = match known.filter(|known| known.revision() == base) {
                Some(known) => known,
                None => Stored::fetch(&kubernetes).await?,
            };
            if stored.revision() != base {
                return Ok(Swap::Current(stored));
            }
            stored.swap(&kubernetes, stored.followed_by(&record, &names)?).await
        };
        timeout(CALL_TIMEOUT, call).map(|outcome| outcome?).boxed()
    }

    /// This member and those that it is connected to.
    fn present(&self, mesh: &Mesh) -> Vec<Seat> {
        let seat = |Hello { member, pod_uid, claim }: &Hello| Seat {
            id: member.id.0,
            pod: member.name.to_string(),
            pod_uid: pod_uid.clone(),
            claim: claim.clone(),
        };
        mesh.peers().into_values().chain([&self.me]).map(seat).collect()
    }

    /// The in-sync set of the Lease.
    fn listed(&self) -> &[Seat] {
        self.stored.as_ref().map_or(&[], |stored| &stored.record.in_sync)
    }
}
