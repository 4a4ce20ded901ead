//! Sends parcels from the engine's thread to every replica that is connected.
//!
//! A replica that misses one does not acknowledge the entry which names it, and fetches the content
//! itself. So nothing here can fail.

use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use understudy_core::{Instant, MemberId, Term};

use super::Reply;
use crate::blocks::{Hash, Layout, Run, sum};
use crate::change::ParcelId;
use crate::shared::{Shared, lock};
use crate::tree::RootId;

/// A replica that takes longer than this over one message is left out of the parcel.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long in-sync replicas have to connect to a new primary.
const GATHERING: Duration = Duration::from_secs(1);

/// A message, and who waits to hear that the parcel is on disk.
pub(super) type Delivery = (Reply, Option<oneshot::Sender<()>>);

#[derive(Default)]
pub(crate) struct Courier(Mutex<Vec<(MemberId, mpsc::Sender<Delivery>)>>);

impl Courier {
    pub(super) fn enlist(&self, member: MemberId) -> mpsc::Receiver<Delivery> {
        let (sender, deliveries) = mpsc::channel(4);
        let mut replicas = lock(&self.0);
        replicas.retain(|(id, sender)| *id != member && !sender.is_closed());
        replicas.push((member, sender));
        deliveries
    }

    fn connected(&self) -> Vec<(MemberId, mpsc::Sender<Delivery>)> {
        lock(&self.0).iter().filter(|(_, sender)| !sender.is_closed()).cloned().collect()
    }
}

pub(crate) struct Parcel {
    id: ParcelId,
    layout: Layout,
    replicas: Vec<mpsc::Sender<Delivery>>,
    sum: Hash,
}

impl Parcel {
    pub(crate) fn new(shared: &Shared, root: RootId, term: Term, layout: Layout) -> Self {
        let deadline = Instant::now() + GATHERING;
        let is_absent =
            |member: &MemberId| shared.courier.connected().iter().all(|it| it.0 != *member);
        while shared.log.awaited().iter().any(is_absent) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        let replicas = shared.courier.connected().into_iter().map(|(_, sender)| sender).collect();
        Self { id: ParcelId { root, term, nonce: rand::random() }, layout, replicas, sum: 0 }
    }

    /// `hashes` is the sum of the hashes of `runs`, as they were read.
    pub(crate) fn send(&mut self, shared: &Shared, runs: Vec<Run>, hashes: Hash) {
        self.sum = sum(self.sum, &[hashes]);
        let message = Reply::Runs { parcel: self.id, layout: self.layout, runs };
        self.replicas.retain(|replica| deliver(shared, replica, (message.clone(), None)));
    }

    /// Returns once every replica has the parcel on disk, or has been left out.
    pub(crate) fn seal(self, shared: &Shared) -> ParcelId {
        let seal = |replica| {
            let (stored, receipt) = oneshot::channel();
            deliver(shared, replica, (Reply::Seal(self.sum), Some(stored)));
            receipt
        };
        let receipts = futures::future::join_all(self.replicas.iter().map(seal));
        let _ = shared.runtime.block_on(async { timeout(PATIENCE, receipts).await });
        self.id
    }
}

fn deliver(shared: &Shared, replica: &mpsc::Sender<Delivery>, delivery: Delivery) -> bool {
    shared.runtime.block_on(async { replica.send_timeout(delivery, PATIENCE).await.is_ok() })
}
