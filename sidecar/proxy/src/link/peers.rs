use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::timeout;
use understudy_core::{Member, View};
use understudy_peer::Network;

use super::Link;
use super::watchdog::Watchdog;
use crate::balance::REPORT_LIFE;

/// How long a member that the view has dropped has to show that it lives.
const DROPPED_GRACE: Duration = Duration::from_millis(250);
/// The same for one that is still there but no longer primary, as after every planned move.
const REPLACED_GRACE: Duration = Duration::from_secs(1);

/// The same for a primary that the election has already waited for in vain.
const LAPSED_GRACE: Duration = Duration::from_millis(25);

/// Every member in `view` but this one.
pub(crate) fn others(view: &View) -> impl Iterator<Item = &Member> {
    let unlisted = |primary: &&Member| primary.id != view.me.id && !view.peers.contains(primary);
    view.peers.iter().chain(view.primary.iter().filter(unlisted))
}

/// The links to the members in the view.
pub(crate) struct Links {
    pub watchdog: Watchdog,
    network: Network,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    links: Vec<Arc<Link>>,
    primary: Option<Member>,
}

impl Links {
    pub(crate) fn new(network: Network) -> Self {
        Self { watchdog: Watchdog::default(), network, state: Mutex::default() }
    }

    pub(crate) fn to(&self, member: &Member) -> Arc<Link> {
        let mut state = self.state.lock();
        if let Some(link) = state.links.iter().find(|link| link.member == *member) {
            return link.clone();
        }
        let link = Arc::new(Link::new(member.clone(), self.network.clone(), self.watchdog.clone()));
        state.links.push(link.clone());
        link
    }

    /// Challenges the members that `view` has dropped or replaced, instead of waiting for TCP.
    pub(crate) fn follow(&self, view: &View) {
        let mut state = self.state.lock();
        let former = std::mem::replace(&mut state.primary, view.primary.clone());
        let replaced = former.filter(|former| view.primary.as_ref() != Some(former));
        state.links.retain(|link| {
            let present = others(view).any(|it| *it == link.member);
            if !present || replaced.as_ref() == Some(&link.member) {
                let grace = match present {
                    _ if view.lapsed == Some(link.member.id) => LAPSED_GRACE,
                    true => REPLACED_GRACE,
                    false => DROPPED_GRACE,
                };
                let link = link.clone();
                tokio::spawn(async move { link.challenge(grace).await });
            }
            present
        });
    }

    pub(crate) fn ask_for_reports(&self, view: &View) {
        for link in others(view).map(|member| self.to(member)) {
            tokio::spawn(async move { timeout(REPORT_LIFE, link.refresh()).await });
        }
    }

    pub(crate) fn close(&self) {
        self.state.lock().links.drain(..).for_each(|link| link.close());
    }
}
