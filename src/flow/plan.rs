//! The whole read decision, as pure functions of an entry and the time.

use crate::clock::Time;
use crate::local::{Entry, Standing};
use crate::observe::Counter;
use crate::policy::Policy;

/// Whether this read may be given a stale value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tolerance {
    Stale,
    FreshOnly,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Plan {
    /// Answer now, with a value that is fresh or an absence that holds.
    Serve(Refresh),
    ServeStale(Staleness, Refresh),
    /// The origin has been failing. One caller tries it again when that falls due, and the others
    /// take the stale value.
    Retry,
    Fill,
}

/// Whether to refresh in the background, if that has fallen due.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Refresh {
    IfDue,
    No,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Staleness {
    Revalidating,
    RedisDown,
    OriginFailed,
    SoftTimeout,
}

impl Staleness {
    pub(super) fn counter(self) -> Counter {
        match self {
            Self::Revalidating => Counter::StaleRevalidating,
            Self::RedisDown => Counter::StaleRedisDown,
            Self::OriginFailed => Counter::StaleOriginFailed,
            Self::SoftTimeout => Counter::StaleSoftTimeout,
        }
    }
}

pub(super) fn plan<V>(
    entry: &Entry<V>,
    standing: Standing,
    tolerance: Tolerance,
    policy: &Policy,
    now: Time,
) -> Plan {
    let expired = now >= entry.deadlines.fresh_until;
    if standing == Standing::Current && now < entry.hit_until {
        // A failed fill makes a refresh fall due sooner, which is no reason to refresh this early.
        let due = now >= policy.refresh_due(&entry.deadlines);
        return Plan::Serve(if due { Refresh::IfDue } else { Refresh::No });
    }
    if tolerance == Tolerance::FreshOnly {
        return Plan::Fill;
    }
    if entry.content.is_none() {
        return if standing == Standing::CutOff && !expired {
            Plan::Serve(Refresh::No)
        } else {
            Plan::Fill
        };
    }
    let revalidating = expired && within(entry, policy.stale_while_revalidate, now);
    match standing {
        // An outage by itself adds no origin load: a value is reloaded only once it has expired.
        Standing::CutOff if revalidating || may_stand_in(entry, policy, now) => {
            let refresh = if expired { Refresh::IfDue } else { Refresh::No };
            Plan::ServeStale(Staleness::RedisDown, refresh)
        }
        Standing::Current if revalidating => {
            Plan::ServeStale(Staleness::Revalidating, Refresh::IfDue)
        }
        _ if entry.is_covering() && may_stand_in(entry, policy, now) => Plan::Retry,
        _ => Plan::Fill,
    }
}

/// Whether the entry may be served, as stale, when Redis or the origin fails.
pub(super) fn may_stand_in<V>(entry: &Entry<V>, policy: &Policy, now: Time) -> bool {
    entry.content.is_some() && within(entry, policy.stale_if_error, now)
}

/// The entry's own deadline binds too, since an instance with a shorter window may have loaded it.
fn within<V>(entry: &Entry<V>, window: std::time::Duration, now: Time) -> bool {
    now < (entry.deadlines.fresh_until + window).min(entry.deadlines.stale_until)
}
