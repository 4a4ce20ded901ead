//! How a member starts, takes office and leaves it.

use std::time::Duration;

use tracing::{info, warn};
use understudy_core::{Instant, Term};

use crate::Error;
use crate::blocks::hash;
use crate::change::{Kind, Stamp};
use crate::engine::Engine;
use crate::error::Result;
use crate::index::{Index, Led};
use crate::primary::{Outbox, Primary};
use crate::replica::{Occasion, Replica, carry_out, publish};

/// After its node has rebooted, a former primary may lack what the app wrote and did not sync. For
/// this long it leaves the role to the replicas, which did sync it.
const REBOOT_GRACE: Duration = Duration::from_secs(30);
/// The election never picks a member that has been impaired for this long, so a person did.
const FORCED_AFTER: Duration = Duration::from_secs(3);
/// How often a promotion tries to publish a database that the app's readers keep locked.
const PROMOTION_ATTEMPTS: u32 = 10;

impl Engine {
    pub(crate) fn start(&mut self) -> Result {
        let (state, boot) = (&self.store.state, &self.store.shared.boot);
        let rebooted = |led: &Option<Led>| led.as_ref().is_some_and(|led| led.boot != *boot);
        if rebooted(&state.led) || rebooted(&state.unsynced) {
            self.store.index.distrust_fingerprints()?;
        }
        if rebooted(&state.led) {
            self.yields_until = Instant::now() + REBOOT_GRACE;
        }
        if state.unsynced.is_some() {
            self.store.sync_in_background();
        }
        self.resume()?;
        self.take_stock()?;
        self.heed(None);
        self.impaired_since = self.impaired_since.map(|_| Instant::ZERO);
        Ok(())
    }

    /// Picks up from the last checkpoint.
    pub(crate) fn resume(&mut self) -> Result {
        self.store.adopt_tree()?;
        carry_out(&mut self.store)?;
        let delivered = self.replica.delivered;
        self.replica = Replica::new(self.store.clear_strays()?);
        self.replica.delivered = delivered;
        Ok(())
    }

    /// A member with no history indexes what it has, so that the election can compare that with
    /// what others have, and so that it need not fetch what is the same.
    fn take_stock(&mut self) -> Result {
        if self.store.state.lineage.head().is_some() {
            return Ok(());
        }
        let mut stocktaking = Primary::new(Outbox::silent());
        stocktaking.absorb(&mut self.store)?;
        stocktaking.cut(&mut self.store, false)?;
        stocktaking.retire(&mut self.store);
        self.store.checkpoint()?;

        let (index, mut digest) = (&self.store.index, None);
        index.each(Index::names_after, |name| {
            let version = index.object(name.object)?.map(|object| object.version);
            if let Some(version) = version.filter(|version| version.kind != Kind::Directory) {
                let file =
                    postcard::to_stdvec(&(name.path, version.kind, version.size, version.digest))?;
                digest = Some(hash(&file, digest.unwrap_or(0)) as u64);
            }
            Ok(())
        })?;
        self.store.shared.update_fitness(|fitness| fitness.digest = digest);
        Ok(())
    }

    /// Publishes all that is staged, and begins a reign. The log has applied every earlier entry.
    pub(crate) fn take_office(&mut self, term: Term) -> Result {
        self.check_health()?;
        if self.primary.as_ref().is_some_and(|primary| primary.term() == term) {
            return Ok(());
        }
        self.step_down()?;
        let forced =
            self.impaired_since.is_some_and(|since| Instant::now() - since >= FORCED_AFTER);
        if self.store.state.led.is_none() && self.store.state.adrift && !forced {
            return Err(Error::Incomplete);
        }
        if !self.store.is_sovereign() {
            self.promote(forced)?;
        }
        self.take_stock()?;

        let (store, reign) = (&mut self.store, rand::random());
        let (state, boot) = (&mut store.state, store.shared.boot.clone());
        // Replicas may have what this member has lost. In a new history, they set that aside.
        if state.led.as_ref().is_some_and(|led| state.adrift || led.boot != boot) {
            state.lineage = Default::default();
        }
        let parent = state.lineage.head();
        state.lineage.advance(Stamp { reign, cut: 0 });
        (state.led, state.adrift, state.covers) = (Some(Led { reign, boot }), false, (term, 0));
        store.checkpoint()?;
        store.shared.gate.begin_term(term);
        store.shared.update_fitness(|fitness| fitness.doubts.clear());
        self.yields_until = Instant::ZERO;

        let primary = self.primary.insert(Primary::new(Outbox::begin(store, term, reign, parent)?));
        if let Some(delays) = store.tree.longest_delays() {
            primary.schedule.others_changed(delays, Instant::now());
        }
        primary.absorb(store)?;
        primary.cut(store, false)?;
        info!(%term, founded = parent.is_none(), "replicating files");
        self.report();
        Ok(())
    }

    fn promote(&mut self, forced: bool) -> Result {
        let (replica, store) = (&mut self.replica, &mut self.store);
        replica.audit(store)?;
        if store.state.adrift || !store.index.is_complete()? {
            replica.verify_staged(store)?;
        }
        replica.tainted = false;
        if !store.index.is_complete()? && !forced {
            return Err(Error::Incomplete);
        }
        let mut attempts = 1..PROMOTION_ATTEMPTS;
        while publish(store, Occasion::Promotion)? {
            attempts.next().ok_or(Error::Incomplete)?;
            replica.audit(store)?;
        }
        // This takes the events of its own publishing, which would pass for the app's changes.
        replica.audit(store)?;
        if !store.index.is_complete()? {
            if !forced {
                return Err(Error::Incomplete);
            }
            warn!("leading by force without all of the group's files");
            store.index.clear()?;
            store.state.lineage = Default::default();
            store.checkpoint()?;
            store.clear_strays()?;
            store.survey.rescan_all(&store.tree);
        }
        Ok(())
    }

    pub(crate) fn step_down(&mut self) -> Result {
        let Some(primary) = self.primary.take() else { return Ok(()) };
        self.store.shared.gate.close();
        // Half a cut is in the index, so from here on this member has a state that no other has.
        if let Some(stamp) = primary.outbox.unfinished() {
            self.store.state.lineage.advance(stamp);
            self.store.state.adrift = true;
            self.store.survey.rescan_all(&self.store.tree);
        }
        primary.retire(&mut self.store);
        self.store.sweep()?;
        self.report();
        self.store.checkpoint()
    }
}
