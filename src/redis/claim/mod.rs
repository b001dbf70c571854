//! Read-or-lease: for each key, a value from Redis, or the lease, or a rival to wait for.
//!
//! The common cases take one exchange. An entry of another generation, one whose tags need
//! checking, and one that must be taken over each add an exchange, shared by the whole batch.

mod judge;
mod send;

use super::L2;
use super::envelope::Token;
use super::habits::Opening;
use super::keys::Address;
use super::lease::Lease;
use super::link::Offset;
use super::waiting::Rival;
use crate::clock::Time;
use crate::entry::{Record, Want};

pub(crate) struct Ask<'a> {
    pub(crate) address: &'a Address,
    pub(crate) want: Want,
    /// Whether L1 could use a value that falls short of `want`.
    pub(crate) takes_stale: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Intent {
    Read,
    /// A lease that is won is renewed until then at the latest.
    Lease {
        until: Time,
        opening: Opening,
    },
}

pub(crate) struct Finding<V> {
    pub(crate) verdict: Verdict<V>,
    pub(crate) stale: Option<Record<V>>,
}

pub(crate) enum Verdict<V> {
    Found(Record<V>),
    Won(Lease),
    Held(Rival),
    /// The entry or the generation changed under us.
    Again,
    /// Redis has nothing for us, and is not to be written: load into L1 only.
    Bypass,
    Failed,
}

impl<V> Verdict<V> {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Found(_) => "found",
            Self::Won(_) => "lease won",
            Self::Held(_) => "lease held",
            Self::Again => "changed",
            Self::Bypass => "bypassed",
            Self::Failed => "failed",
        }
    }
}

/// One key on its way through the steps.
struct Inquiry<'a, V> {
    ask: &'a Ask<'a>,
    token: Token,
    offset: Offset,
    /// False once Redis has refused a write.
    may_lease: bool,
    step: Step<V>,
    stale: Option<Record<V>>,
}

enum Step<V> {
    Read,
    ReadOrLease,
    Judge(Vec<u8>),
    Take { seen: Vec<u8>, old_value: OldValue },
    Done(Verdict<V>),
}

#[derive(Clone, Copy)]
enum OldValue {
    Keep,
    Replace,
}

impl<K, V: 'static> L2<K, V> {
    /// The caller has taken its L1 tickets already. One finding for each ask, in order.
    pub(crate) async fn claim(&self, asks: &[Ask<'_>], intent: Intent) -> Vec<Finding<V>> {
        let space = &self.space;
        let (failovers, covered) = {
            let backlog = space.backlog.lock();
            let covered: Vec<_> = asks.iter().map(|ask| backlog.covers(ask.address)).collect();
            (backlog.failovers(), covered)
        };
        let Ok(view) = space.view().await else {
            return asks
                .iter()
                .map(|_| Finding { verdict: Verdict::Failed, stale: None })
                .collect();
        };
        let mut inquiries: Vec<_> = asks
            .iter()
            .zip(covered)
            .map(|(ask, covered)| self.inquiry(ask, covered, intent))
            .collect();
        while inquiries.iter().any(|inquiry| !matches!(inquiry.step, Step::Done(_))) {
            self.exchange(&mut inquiries, view, intent).await;
            self.judge_all(&mut inquiries, view).await;
        }
        // A new primary may hold what one of our own writes removed, until that is replayed.
        let settled = space.backlog.lock().failovers() == failovers;
        let finding = |inquiry: Inquiry<'_, V>| match inquiry.step {
            Step::Done(verdict) if settled => Finding { verdict, stale: inquiry.stale },
            Step::Done(verdict @ (Verdict::Won(_) | Verdict::Failed)) => {
                Finding { verdict, stale: None }
            }
            _ => Finding { verdict: Verdict::Again, stale: None },
        };
        let findings: Vec<_> = inquiries.into_iter().map(finding).collect();
        self.habits
            .note_hits(findings.iter().map(|finding| matches!(finding.verdict, Verdict::Found(_))));
        findings
    }

    fn inquiry<'a>(&self, ask: &'a Ask<'a>, covered: bool, intent: Intent) -> Inquiry<'a, V> {
        let offset = self.space.link.offset(&ask.address.0);
        let may_lease = intent != Intent::Read;
        let step = match offset {
            Err(_) => Step::Done(Verdict::Failed),
            Ok(_) if covered => Step::Done(Verdict::Bypass),
            Ok(_) if matches!(intent, Intent::Lease { opening: Opening::Lease, .. }) => {
                Step::ReadOrLease
            }
            Ok(_) => Step::Read,
        };
        Inquiry {
            ask,
            token: self.space.token(),
            offset: offset.unwrap_or_default(),
            may_lease,
            step,
            stale: None,
        }
    }
}
