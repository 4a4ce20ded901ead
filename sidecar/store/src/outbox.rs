use std::collections::VecDeque;

use bytes::Bytes;
use understudy_core::Instant;

use crate::{Command, limits};

/// A proposal ends once it has reached this size.
const PROPOSAL_BYTES: usize = 128 << 10;
/// What a waiting command costs beyond its own bytes.
const OVERHEAD_BYTES: usize = 256;

/// One member's commands on their way to the primary, each with the `R` that awaits its outcome.
///
/// All of them are sent again to each new primary, in order. The store skips those that it has
/// seen, so each takes effect once.
#[derive(Debug)]
pub struct Outbox<R> {
    origin: u64,
    waiting: VecDeque<(Vec<u8>, Instant, R)>,
    bytes: usize,
    /// The serial of the first that waits.
    first: u64,
    /// The first serial that the present primary has not been sent.
    unsent: u64,
    /// The first serial that no primary has been sent.
    never_sent: u64,
}

impl<R> Outbox<R> {
    pub fn new(origin: u64) -> Self {
        Self { origin, waiting: VecDeque::new(), bytes: 0, first: 0, unsent: 0, never_sent: 0 }
    }

    pub fn origin(&self) -> u64 {
        self.origin
    }

    /// Hands `reply` back if too much is waiting already.
    pub fn push(&mut self, command: &Command, reply: R, now: Instant) -> Result<(), R> {
        if self.bytes >= limits::PENDING_BYTES {
            return Err(reply);
        }
        let encoded = postcard::to_stdvec(command).expect("a command can always be encoded");
        self.bytes += encoded.len() + OVERHEAD_BYTES;
        self.waiting.push_back((encoded, now, reply));
        Ok(())
    }

    /// The next [`Proposal`](crate::Proposal) to send, encoded.
    pub fn next_proposal(&mut self) -> Option<Bytes> {
        let first = self.unsent.max(self.first);
        let (mut count, mut commands) = (0usize, Vec::new());
        for (command, ..) in self.waiting.range((first - self.first) as usize..) {
            if commands.len() >= PROPOSAL_BYTES {
                break;
            }
            commands.extend_from_slice(command);
            count += 1;
        }
        if count == 0 {
            return None;
        }
        self.unsent = first + count as u64;
        self.never_sent = self.never_sent.max(self.unsent);
        let mut proposal = postcard::to_stdvec(&(Some(self.origin), first, count)).ok()?;
        proposal.append(&mut commands);
        Some(proposal.into())
    }

    /// What was sent may have been lost.
    pub fn rewind(&mut self) {
        self.unsent = self.first;
    }

    /// The command with this serial has been applied.
    pub fn settle(&mut self, serial: u64) -> Option<R> {
        (serial == self.first).then(|| self.pop()).flatten()
    }

    pub fn waiting_since(&self) -> Option<Instant> {
        self.waiting.front().map(|(_, since, _)| *since)
    }

    /// Gives up on the commands before `serial`. With each comes whether it may yet take effect.
    pub fn abandon(&mut self, serial: u64) -> impl Iterator<Item = (R, bool)> {
        std::iter::from_fn(move || {
            let in_doubt = self.first < self.never_sent;
            (self.first < serial).then(|| self.pop()).flatten().map(|reply| (reply, in_doubt))
        })
    }

    fn pop(&mut self) -> Option<R> {
        let (command, _, reply) = self.waiting.pop_front()?;
        self.first += 1;
        self.bytes -= command.len() + OVERHEAD_BYTES;
        Some(reply)
    }
}
