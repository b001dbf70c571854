//! The in-process tier.
//!
//! An entry is served as fresh only while three things hold: its own deadline has not passed, the
//! [ledger] has nothing against it, and the link has recently proved that notices arrive.
//! Values come in by [`Ticket`], so none can overtake an invalidation.

#[cfg(feature = "redis")]
mod doorkeeper;
mod entry;
mod index;
mod ledger;
mod tickets;

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::quality::RandomState;

pub(crate) use self::entry::{Admission, Entry};
pub(crate) use self::index::Capacity;
use self::index::Index;
use self::ledger::Ledger;
pub(crate) use self::ledger::{Seq, Validity};
pub(crate) use self::tickets::Ticket;
use self::tickets::Tickets;
use crate::clock::{AtomicTime, Time};
use crate::entry::{Content, Key, KeyHash, KeyRef, tags_of};

pub(crate) struct L1<K, V> {
    hasher: RandomState,
    index: Index<K, V>,
    /// Until when notices are known to arrive. Readers check it, so a stalled link fails safe.
    live_until: AtomicTime,
    ledger: Ledger,
    tickets: Tickets,
    /// The [`Seq`] at which the last whole sweep began.
    swept: AtomicU64,
    #[cfg(feature = "redis")]
    doorkeeper: crossbeam_utils::CachePadded<doorkeeper::Doorkeeper>,
}

/// How far an entry that has not been invalidated here can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    /// Any invalidation would have reached it.
    Current,
    /// The link is back after a gap. Redis can tell whether it still holds.
    Unverified,
    /// The link is down.
    CutOff,
}

impl<K, V> L1<K, V>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Send + Sync + 'static,
{
    pub(crate) fn new(capacity: Capacity, max_absences: u64) -> Self {
        Self {
            hasher: RandomState::default(),
            index: Index::new(capacity, max_absences),
            live_until: AtomicTime::new(Time::NEVER),
            ledger: Ledger::default(),
            tickets: Tickets::new(),
            swept: AtomicU64::new(0),
            #[cfg(feature = "redis")]
            doorkeeper: Default::default(),
        }
    }

    #[inline]
    pub(crate) fn key_ref<'a, Q: Hash + ?Sized>(&self, key: &'a Q) -> KeyRef<'a, Q> {
        KeyRef { hash: KeyHash(self.hasher.hash_one(key)), value: key }
    }

    /// Hashes keys as L1 does, for a task that must not keep the cache alive.
    pub(crate) fn hasher(&self) -> impl Fn(&K) -> KeyHash + Send + Sync + use<K, V> {
        let hasher = self.hasher.clone();
        move |key| KeyHash(hasher.hash_one(key))
    }

    pub(crate) fn key(&self, key: K) -> Key<K> {
        Key { hash: self.key_ref(&key).hash, value: Arc::new(key) }
    }

    /// The key that has this hash, if it has an entry.
    pub(crate) fn key_with(&self, hash: KeyHash) -> Option<K> {
        self.index.key_with(hash)
    }

    /// The content, if it is fresh and nothing is due. Anything else is left to [`Self::inspect`].
    #[inline]
    pub(crate) fn hit<Q>(&self, key: KeyRef<'_, Q>, now: Time) -> Option<Content<V>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        self.index.find(key, Some(now), |entry| {
            // Liveness is read first: a new link records its gap before it says that it is live.
            let plain = self.is_live(now)
                && now < entry.hit_until
                && now < entry.refresh_due.get()
                && self.validity(entry) == Validity::Valid;
            plain.then(|| entry.content.clone())
        })
    }

    /// Looks at the key's entry, unless it has been invalidated.
    pub(crate) fn inspect<Q, T>(
        &self,
        key: KeyRef<'_, Q>,
        now: Time,
        look: impl FnOnce(&Entry<V>, Standing) -> Option<T>,
    ) -> Option<T>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        self.index.find(key, None, |entry| {
            let standing = match (self.is_live(now), self.validity(entry)) {
                (_, Validity::Invalidated) => return None,
                (false, _) => Standing::CutOff,
                (true, Validity::Unverified) => Standing::Unverified,
                (true, Validity::Valid) => Standing::Current,
            };
            look(entry, standing)
        })
    }

    #[inline]
    fn validity(&self, entry: &Entry<V>) -> Validity {
        let checked = Seq(entry.checked.load(Ordering::Relaxed));
        if checked >= self.ledger.latest_event() {
            Validity::Valid
        } else {
            self.recheck(entry, checked)
        }
    }

    #[cold]
    fn recheck(&self, entry: &Entry<V>, checked: Seq) -> Validity {
        let (validity, as_of) = self.ledger.judge(checked, tags_of(&entry.content));
        if validity == Validity::Valid {
            entry.checked.store(as_of.0, Ordering::Relaxed);
        }
        validity
    }

    #[inline]
    pub(crate) fn is_live(&self, now: Time) -> bool {
        now < self.live_until.get()
    }

    /// Any ticket that is issued from now on has a greater number.
    pub(crate) fn now(&self) -> Seq {
        self.ledger.current()
    }

    pub(crate) fn ticket(&self, hash: KeyHash) -> Ticket {
        self.tickets.issue(hash, self.ledger.next())
    }

    /// What tags, `clear` and gaps have made of content whose ticket had this number.
    pub(crate) fn judge(&self, issued: Seq, content: &Content<V>) -> Validity {
        self.ledger.judge(issued, tags_of(content)).0
    }

    /// Whether [`Self::store`] would take this content now.
    #[cfg(feature = "redis")]
    pub(crate) fn honours(&self, key: &Key<K>, ticket: &Ticket, content: &Content<V>) -> bool {
        self.tickets.desk(key.hash).honours(ticket)
            && self.judge(ticket.issued(), content) != Validity::Invalidated
    }

    /// Whether a value for this key is not worth storing: L1 is full, holds nothing that the value
    /// would replace, and has not been asked for the key lately.
    #[cfg(feature = "redis")]
    pub(crate) fn would_reject(&self, key: &Key<K>, admission: &Admission<V>) -> bool {
        admission.record.content.is_some()
            && self.index.is_full_for(admission.weight.unwrap_or(1))
            && self.index.find(key.borrowed(), None, |_| Some(())).is_none()
            && self.doorkeeper.is_stranger(key.hash, || self.index.len())
    }

    /// Stores what a fill found, and returns false if an invalidation has overtaken it.
    pub(crate) fn store(&self, key: &Key<K>, ticket: &Ticket, admission: &Admission<V>) -> bool {
        let desk = self.tickets.desk(key.hash);
        let born = ticket.issued();
        if !desk.honours(ticket)
            || self.judge(born, &admission.record.content) == Validity::Invalidated
        {
            return false;
        }
        let newer = |held: &Entry<V>| (held.born > born).then_some(());
        if self.index.find(key.borrowed(), None, newer).is_none() {
            self.put(key, admission, born);
        }
        true
    }

    /// Invalidates the key and, in the same step, stores the value of a `set` whose ticket holds.
    /// A `set` that had no wait in which to be overtaken needs no ticket.
    pub(crate) fn overwrite(
        &self,
        key: &Key<K>,
        ticket: Option<&Ticket>,
        admission: &Admission<V>,
    ) {
        let mut desk = self.tickets.desk(key.hash);
        let born = match ticket {
            Some(ticket) => desk.honours(ticket).then(|| ticket.issued()),
            None => Some(self.ledger.next()),
        };
        desk.revoke();
        match born {
            Some(born) => self.put(key, admission, born),
            None => self.index.remove_if(key.borrowed(), |_| true),
        }
    }

    fn put(&self, key: &Key<K>, admission: &Admission<V>, born: Seq) {
        if admission.record.deadlines.span().is_zero() {
            self.index.remove_if(key.borrowed(), |_| true);
        } else {
            self.index.insert(key, Entry::new(admission, born), admission.weight);
        }
    }

    pub(crate) fn invalidate(&self, key: &Key<K>) {
        let mut desk = self.tickets.desk(key.hash);
        desk.revoke();
        self.index.remove_if(key.borrowed(), |_| true);
    }

    /// Removes the key's entry if it is from before this ticket.
    #[cfg(feature = "redis")]
    pub(crate) fn discard_older(&self, key: &Key<K>, ticket: &Ticket) {
        let _desk = self.tickets.desk(key.hash);
        self.index.remove_if(key.borrowed(), |entry| entry.born < ticket.issued());
    }

    pub(crate) fn invalidate_tag(&self, tag: &str) {
        self.ledger.invalidate_tag(tag);
    }

    pub(crate) fn clear(&self) {
        self.ledger.clear();
    }

    /// Notices may have been missed: every entry and ticket so far becomes unverified.
    #[cfg(feature = "redis")]
    pub(crate) fn note_gap(&self) {
        self.ledger.gap();
    }

    pub(crate) fn set_live_until(&self, until: Time) {
        self.live_until.set(until);
    }

    /// The upkeep of one second.
    pub(crate) fn maintain(&self) {
        self.index.run_pending_tasks();
        self.index.ease_pressure();
    }

    /// Whether a `clear` has left entries behind, which keep new keys out of a full L1.
    pub(crate) fn awaits_sweep(&self) -> bool {
        self.ledger.last_clear().0 > self.swept.load(Ordering::Acquire)
    }

    /// Frees the entries that can never be served again.
    pub(crate) async fn sweep(&self, now: Time) {
        let dead = |entry: &Entry<V>| {
            now >= entry.deadlines.stale_until || self.validity(entry) == Validity::Invalidated
        };
        let visit = |key: KeyRef<'_, K>, entry: &Entry<V>| {
            if dead(entry) {
                let _desk = self.tickets.desk(key.hash);
                self.index.remove_if(key, dead);
            }
        };
        let began = self.now();
        self.index.scan(visit).await;
        self.index.run_pending_tasks();
        self.swept.fetch_max(began.0, Ordering::Release);
    }

    pub(crate) fn len(&self) -> usize {
        self.index.len()
    }

    /// The number of entries and the weight of the values, once moka has caught up.
    pub(crate) fn size(&self) -> (usize, u64) {
        self.index.run_pending_tasks();
        (self.index.len(), self.index.weight())
    }
}
