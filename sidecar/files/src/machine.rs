//! The files as the log sees them.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use futures::executor::block_on;
use futures::future::BoxFuture;
use understudy_log::{Entry, Index, Lane, Machine, Source};

use crate::change::{FORMAT, Part};
use crate::shared::{Shared, lock};

/// After a small batch, a replica lets the next gather for this long. Entries are safe once they
/// are in its log, and applying each by itself would take time from acknowledging the next.
const GATHERING: Duration = Duration::from_millis(10);
const FEW_BYTES: usize = 128 << 10;

pub(crate) struct FilesMachine(pub(crate) Arc<Shared>);

impl Machine for FilesMachine {
    fn apply(&self, entries: Vec<Entry>) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            // A primary has applied its own entries before it appends them.
            if entries.iter().all(|entry| self.0.gate.is_own(entry.epoch.term)) {
                return;
            }
            let few = entries.iter().map(|entry| entry.data.len()).sum::<usize>() < FEW_BYTES;
            let applying = self.0.applying.lock().await;
            let _ = self.0.call(move |engine| engine.apply(&entries)).await;
            drop(applying);
            if few {
                tokio::time::sleep(GATHERING).await;
            }
        })
    }

    fn save(&self, out: &mut dyn Write) -> io::Result<()> {
        let saved = block_on(self.0.call(|engine| {
            let outcome = engine.checkpoint();
            engine.heed(outcome.err().as_ref());
            engine.replica.save(&engine.store)
        }));
        out.write_all(&[FORMAT])?;
        io::copy(&mut saved.map_err(io::Error::other)?, out).map(drop)
    }

    fn restore(&self, state: Option<&mut dyn Read>, _: Index, source: Source) -> io::Result<()> {
        let restored = match (source, state) {
            (Source::Primary, _) => block_on(self.0.call(|engine| {
                engine.step_down()?;
                (engine.store.state.covers, engine.replica.delivered) = Default::default();
                let Ok((replica, store)) = engine.as_replica() else { return Ok(()) };
                replica.supersede(store)
            })),
            (Source::Own, None) => Ok(()),
            (Source::Own, Some(state)) => {
                let mut format = [0];
                state.read_exact(&mut format)?;
                if format != [FORMAT] {
                    return Err(io::Error::other(
                        "a newer version of Understudy wrote this volume",
                    ));
                }
                let mut saved = tempfile::tempfile_in(&self.0.directory)?;
                io::copy(state, &mut saved)?;
                block_on(self.0.call(|engine| engine.replica.restore(&mut engine.store, saved)))
            }
        };
        self.0.update_fitness(|fitness| fitness.doubts.clear());
        restored.map_err(io::Error::other)
    }

    fn received(&self, entries: &[Entry]) {
        let (tree, durable) = (self.0.tree.load(), lock(&self.0.fitness).durable);
        for entry in entries
            .iter()
            .filter(|it| it.lane == Some(Lane::Files) && (it.epoch.term, it.index) > durable)
        {
            let lacks_from = match Part::decode(&entry.data) {
                // Only applying it tells whether a new reign builds on what this member has.
                Ok((part, _)) if part.stamp.cut == 0 => entry.index + 1,
                Ok((part, _))
                    if part
                        .parcels
                        .iter()
                        .all(|id| tree.root(id.root).is_ok_and(|root| id.has_arrived(&root))) =>
                {
                    continue;
                }
                _ => entry.index,
            };
            self.0.update_fitness(|fitness| fitness.doubts.extend([(entry.index, lacks_from)]));
        }
    }

    fn discarded(&self, from: Index) {
        self.0.update_fitness(|fitness| drop(fitness.doubts.split_off(&from)));
    }
}
