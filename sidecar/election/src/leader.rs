//! The holder of the Lease: it earns its mandate from promises, and keeps the in-sync set true.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use understudy_core::{Instant, MemberId, Reliance, Standing, Term};

use crate::context::Context;
use crate::settings::less_margin;
use crate::{Call, Cause, Heartbeat, Message, Profile, Record, Reply};

/// Heartbeats carry the followers' positions back, and a handover waits for those.
const HANDOVER_HEARTBEAT: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Leader {
    pub(crate) term: Term,
    pub(crate) handing_over: bool,
    cause: Cause,
    peers: BTreeMap<MemberId, Peer>,
    reliances: u32,
    last_heartbeat: Option<Instant>,
    /// The duration that heartbeats carry, and since when.
    duration: (Duration, Instant),
    /// The furthest that the mandate has ever reached. The supervisor may still be acting on it.
    granted_until: Instant,
    /// When an outsider may take over, if the Lease asks or may ask for renewal.
    renewed_until: Option<Instant>,
    /// When the write under way was sent.
    writing: Option<Instant>,
    last_written: Instant,
    /// Whether the last successful write of this leader's own left it alone in the in-sync set.
    confirmed_alone: bool,
    retry_at: Instant,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Peer {
    profile: Option<Profile>,
    promised_until: Instant,
    /// When the oldest heartbeat that it has not answered was sent.
    awaited_since: Option<Instant>,
    reliance: Option<Reliance>,
    /// It is in the Lease's in-sync set, or a write in doubt may put it there.
    listed: bool,
}

impl Peer {
    fn silence(&self, now: Instant) -> Duration {
        self.awaited_since.map_or(Duration::ZERO, |since| now - since)
    }
}

impl Leader {
    /// Takes office by a claim that was sent at `claimed` and is known to have landed.
    pub(crate) fn new(now: Instant, me: MemberId, record: Record, claimed: Instant) -> Self {
        let heir = Peer { reliance: Some(Reliance(0)), listed: true, ..Peer::default() };
        let followers = record.in_sync.iter().filter(|&&id| id != me);
        Self {
            term: record.term,
            handing_over: false,
            cause: record.cause,
            peers: followers.map(|&id| (id, heir.clone())).collect(),
            reliances: 0,
            last_heartbeat: None,
            duration: (Duration::ZERO, now),
            granted_until: Instant::ZERO,
            renewed_until: record.renewal.map(|renewal| claimed + less_margin(renewal)),
            writing: None,
            last_written: claimed,
            confirmed_alone: record.in_sync.len() == 1,
            retry_at: Instant::ZERO,
        }
    }

    /// When this member must stop acting, unless more promises come.
    pub(crate) fn mandate(&self) -> Instant {
        let Some(last_heartbeat) = self.last_heartbeat else { return Instant::ZERO };
        // Even a lone primary's mandate is short, so that a frozen sidecar stops the app.
        let own = last_heartbeat + less_margin(self.duration.0);
        let relied = self.peers.values().filter(|peer| peer.reliance.is_some());
        relied.map(|peer| peer.promised_until).chain(self.renewed_until).fold(own, Instant::min)
    }

    pub(crate) fn relied(&self) -> impl Iterator<Item = (MemberId, Reliance)> {
        self.peers.iter().filter_map(|(&id, peer)| Some((id, peer.reliance?)))
    }

    /// The followers that could take over now, the best first.
    pub(crate) fn successors(&self, now: Instant, cx: &Context) -> Vec<(MemberId, Profile)> {
        let in_sync = |id| cx.record().is_some_and(|record| record.in_sync.contains(id));
        let mut successors: Vec<_> = (self.peers.iter())
            .filter(|(id, peer)| in_sync(*id) && !self.is_silent(now, peer))
            .filter_map(|(&id, peer)| Some((id, peer.profile.filter(Profile::can_lead)?)))
            .collect();
        successors.sort_by_key(|(_, profile)| std::cmp::Reverse(profile.preference()));
        successors
    }

    pub(crate) fn on_promise(&mut self, from: MemberId, sent: Instant, profile: Profile) {
        let (duration, since) = self.duration;
        if sent < since {
            return;
        }
        let peer = self.peers.entry(from).or_default();
        peer.profile = Some(profile);
        peer.promised_until = peer.promised_until.max(sent + less_margin(duration));
        if peer.awaited_since.is_some_and(|awaited| awaited <= sent) {
            peer.awaited_since = self.last_heartbeat.filter(|&last| last > sent).map(|_| sent);
        }
    }

    pub(crate) fn on_reply(&mut self, now: Instant, cx: &Context, reply: Reply) {
        match (self.writing.take(), reply) {
            (Some(sent), Reply::Written(lease)) => self.on_written(sent, &lease.record),
            (_, Reply::Unknown) => self.retry_at = now + cx.settings.heartbeat_interval(),
            _ => {}
        }
    }

    /// Only a write of its own tells a leader that no earlier one can still land.
    fn on_written(&mut self, sent: Instant, record: &Record) {
        for (id, peer) in &mut self.peers {
            if peer.listed && !record.in_sync.contains(id) {
                (peer.listed, peer.reliance) = (false, None);
            }
        }
        self.renewed_until = record.renewal.map(|renewal| sent + less_margin(renewal));
        self.confirmed_alone = record.in_sync.len() == 1;
        self.last_written = sent;
    }

    pub(crate) fn is_deposed(&self, now: Instant, cx: &Context) -> bool {
        let Some(record) = cx.record() else { return true };
        match record.holder {
            _ if cx.memory.term > self.term => true,
            Some(holder) => holder != cx.me || record.term != self.term,
            // The Lease was replaced. Only a live mandate proves that nobody had won the old one.
            None => now >= self.mandate(),
        }
    }

    pub(crate) fn tick(&mut self, now: Instant, cx: &mut Context) {
        if now >= self.wake_at(cx) {
            self.heartbeat(now, cx);
        }
        self.review_newcomers(now, cx);
        if !cx.call_pending && now >= self.retry_at {
            self.update_lease(now, cx);
        }
        self.granted_until = self.granted_until.max(self.mandate());
    }

    pub(crate) fn wake_at(&self, cx: &Context) -> Instant {
        let usual = cx.settings.heartbeat_interval().min(self.duration.0 / 10);
        let interval = if self.handing_over { HANDOVER_HEARTBEAT.min(usual) } else { usual };
        self.last_heartbeat.map_or(Instant::ZERO, |last| last + interval)
    }

    fn heartbeat(&mut self, now: Instant, cx: &mut Context) {
        let duration = cx.settings.lease_duration;
        if duration != self.duration.0 {
            // A promise names its heartbeat by the time, so one instant has one duration.
            if self.last_heartbeat == Some(now) {
                return;
            }
            self.duration = (duration, now);
        }
        self.last_heartbeat = Some(now);
        for peer in self.peers.values_mut() {
            peer.awaited_since.get_or_insert(now);
        }
        cx.promise(now, duration);
        cx.broadcast(Message::Heartbeat(Heartbeat {
            term: self.term,
            sent: now,
            duration,
            acting: now < self.mandate(),
            handing_over: self.handing_over,
            lease: cx.lease.clone().unwrap_or_default(),
        }));
    }

    /// Early enough that the write which drops it lands before its promise runs out.
    fn is_silent(&self, now: Instant, peer: &Peer) -> bool {
        peer.silence(now) >= self.duration.0 * 2 / 5
    }

    fn standing(&self, cx: &Context, id: MemberId) -> Standing {
        let current = cx.progress.term == self.term;
        cx.progress.followers.get(&id).copied().filter(|_| current).unwrap_or_default()
    }

    fn is_fit(&self, cx: &Context, id: MemberId, peer: &Peer) -> bool {
        peer.profile.is_none_or(|profile| profile.can_follow())
            && self.standing(cx, id) != Standing::Stalled
    }

    /// Starts and stops relying on followers that no Lease lists, which needs no write.
    fn review_newcomers(&mut self, now: Instant, cx: &Context) {
        let mut peers = std::mem::take(&mut self.peers);
        peers.retain(|_, peer| peer.listed || !self.is_silent(now, peer));
        for (&id, peer) in peers.iter_mut().filter(|(_, peer)| !peer.listed) {
            let near = matches!(self.standing(cx, id), Standing::Near | Standing::Complete(_));
            if !self.is_fit(cx, id, peer) {
                peer.reliance = None;
            } else if near && peer.reliance.is_none() && now < peer.promised_until {
                self.reliances += 1;
                peer.reliance = Some(Reliance(self.reliances));
            }
        }
        self.peers = peers;
    }

    /// A primary that hears none of several followers is more likely cut off than they are dead.
    fn leaves_it_to_the_others(&self, now: Instant, cx: &Context) -> bool {
        let listed = || self.peers.values().filter(|peer| peer.listed);
        let least_silence = listed().map(|peer| peer.silence(now)).min().unwrap_or_default();
        let their_ballot = self.duration.0 * 3 / 2 + cx.settings.timeout;
        listed().count() >= 2 && (self.duration.0 / 5..their_ballot).contains(&least_silence)
    }

    fn wanted_in_sync(&self, now: Instant, cx: &Context) -> BTreeSet<MemberId> {
        let keep_silent = self.leaves_it_to_the_others(now, cx);
        let wanted = self.peers.iter().filter(|&(&id, peer)| {
            let complete = peer.reliance.map(Standing::Complete) == Some(self.standing(cx, id));
            // Once listed it may win, so its promise must cover all that was granted without it.
            let may_join = complete && peer.promised_until >= self.granted_until;
            let well = !self.is_silent(now, peer) && self.is_fit(cx, id, peer);
            (peer.listed && keep_silent) || ((peer.listed || may_join) && well)
        });
        wanted.map(|(&id, _)| id).chain([cx.me]).collect()
    }

    fn update_lease(&mut self, now: Instant, cx: &mut Context) {
        let Some(lease) = &cx.lease else { return };
        let in_sync = self.wanted_in_sync(now, cx);
        // Renewal starts only after the last follower is known to be dropped. If one write did
        // both, its timing out would make a whole, healthy group depend on the API server.
        let renews = in_sync.len() == 1 && self.confirmed_alone && !cx.settings.stateful;
        let lone_duration = cx.settings.lone_duration;
        let renewal = renews.then(|| lone_duration.max(self.granted_until - now));

        let needed = lease.record.holder.is_none()
            || lease.record.in_sync != in_sync
            || self.peers.iter().any(|(id, peer)| peer.listed != in_sync.contains(id))
            || renews != self.renewed_until.is_some()
            || (renews && now >= self.last_written + lone_duration / 5);
        if !needed {
            return;
        }
        // A write that is bound to fail would still leave its newcomers listed.
        if cx.last_call_failed {
            return cx.call(Call::Read);
        }
        for (id, peer) in &mut self.peers {
            peer.listed |= in_sync.contains(id);
        }
        let if_it_lands = renewal.map(|renewal| now + less_margin(renewal));
        self.renewed_until = self.renewed_until.into_iter().chain(if_it_lands).min();
        self.writing = Some(now);
        let (term, holder, cause) = (self.term, Some(cx.me), self.cause);
        let record = Record { term, holder, in_sync, renewal, replacement: false, cause };
        cx.call(Call::Write { base: lease.revision, record });
    }
}
