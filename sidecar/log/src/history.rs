use serde::{Deserialize, Serialize};

use crate::{Entry, Epoch, Index};

/// A member that has missed more terms than this is taken to have diverged.
const MAX_EPOCHS: usize = 1024;

/// Who wrote which part of a log, including the parts that were compacted away.
///
/// Two logs that have an entry of the same epoch at the same index agree up to that index.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    /// Each epoch with its last index, oldest first.
    spans: Vec<(Epoch, Index)>,
}

impl History {
    pub(crate) fn last(&self) -> Index {
        self.tip().1
    }

    pub(crate) fn tip(&self) -> (Epoch, Index) {
        self.spans.last().copied().unwrap_or_default()
    }

    pub(crate) fn extend(&mut self, entry: &Entry) {
        match self.spans.last_mut() {
            Some((epoch, last)) if *epoch == entry.epoch => *last = entry.index,
            _ => self.spans.push((entry.epoch, entry.index)),
        }
        if self.spans.len() > MAX_EPOCHS {
            self.spans.remove(0);
        }
    }

    pub(crate) fn contains(&self, epoch: Epoch, index: Index) -> bool {
        self.spans.iter().rev().any(|span| span.0 == epoch && index <= span.1)
    }

    /// The history of the first `last` entries.
    pub(crate) fn prefix(&self, last: Index) -> Self {
        let whole = self.spans.partition_point(|span| span.1 < last);
        let cut = self.spans.get(whole).filter(|_| last > 0).map(|span| (span.0, last));
        Self { spans: self.spans[..whole].iter().copied().chain(cut).collect() }
    }

    /// How many leading entries the two logs share.
    pub(crate) fn agreement(&self, other: &Self) -> Index {
        let shared = self.spans.iter().rev().find_map(|(epoch, last)| {
            let theirs = other.spans.iter().rev().find(|span| span.0 == *epoch)?;
            Some(theirs.1.min(*last))
        });
        shared.unwrap_or(0)
    }
}

impl<'a> FromIterator<&'a Entry> for History {
    fn from_iter<Entries: IntoIterator<Item = &'a Entry>>(entries: Entries) -> Self {
        let mut history = Self::default();
        entries.into_iter().for_each(|entry| history.extend(entry));
        history
    }
}

#[cfg(test)]
mod tests {
    use understudy_core::Term;

    use super::*;

    fn history(nonces: &[u64]) -> History {
        let mut history = History::default();
        for (index, &nonce) in (1..).zip(nonces) {
            let epoch = Epoch { term: Term(1), nonce };
            history.extend(&Entry { index, epoch, lane: None, data: Default::default() });
        }
        history
    }

    #[test]
    fn logs_agree_as_far_as_both_have_their_last_shared_epoch() {
        let ours = history(&[1, 1, 2, 2, 4]);
        assert_eq!(ours.agreement(&history(&[1, 1, 2, 2, 2, 2])), 4);
        assert_eq!(ours.agreement(&history(&[1, 1, 1, 3])), 2);
        assert_eq!(ours.agreement(&history(&[1])), 1);
        assert_eq!(ours.agreement(&history(&[9, 9])), 0);
    }

    #[test]
    fn a_prefix_is_the_history_of_the_shorter_log() {
        let nonces = [1, 1, 2, 2, 4];
        for last in 0..=nonces.len() {
            assert_eq!(history(&nonces).prefix(last as Index), history(&nonces[..last]));
        }
    }
}
