//! What happens, in order. This is the only module that knows of all the parts.

mod batch;
mod fill;
mod filter;
mod job;
mod miss;
mod plan;
mod read;
#[cfg(feature = "redis")]
mod shared;
mod shutdown;
mod upkeep;
mod warm;
mod warm_up;
mod watch;
mod write;

use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub(crate) use self::job::Means;
use self::job::Outcome;
pub(crate) use self::read::{Answer, Mode};
pub use self::shutdown::{Shutdown, Undelivered};
use self::warm::WarmKeys;
pub use self::warm_up::WarmUp;
pub(crate) use self::write::Write;
use crate::clock::Clock;
use crate::daemon::Daemon;
use crate::entry::{Item, Key, Record};
use crate::error::{Error, ErrorKind, catch_panic};
use crate::flight::Flights;
use crate::guard::Bloom;
use crate::local::{Admission, L1};
use crate::observe::{Observer, Stats};
use crate::origin::{Demand, Loader, Origin};
use crate::policy::Policy;
#[cfg(feature = "redis")]
use crate::redis::L2;

/// Shorthand for the bounds on a key.
pub(crate) trait AnyKey: Hash + Eq + Clone + Send + Sync + 'static {}
impl<K: Hash + Eq + Clone + Send + Sync + 'static> AnyKey for K {}

/// Shorthand for the bounds on a value.
pub(crate) trait AnyValue: Send + Sync + 'static {}
impl<V: Send + Sync + 'static> AnyValue for V {}

/// One cache on one instance, shared by its handles and its fills.
pub(crate) struct Core<K, V> {
    pub(crate) name: Arc<str>,
    pub(crate) clock: Clock,
    pub(crate) policy: Policy,
    pub(crate) hooks: Hooks<K, V>,
    pub(crate) loader: Option<Loader<K, V>>,
    pub(crate) hot_keys_kept_warm: usize,
    pub(crate) bloom: Option<Arc<Bloom<K>>>,
    pub(crate) l1: L1<K, V>,
    #[cfg(feature = "redis")]
    pub(crate) l2: Option<L2<K, V>>,
    pub(crate) origin: Arc<Origin<K>>,
    pub(crate) observer: Arc<Observer<K>>,
    pub(crate) work: Work<K, V>,
}

/// What is going on in a cache.
pub(crate) struct Work<K, V> {
    flights: Flights<Key<K>, Outcome<V>, Demand>,
    warm: Arc<WarmKeys<K>>,
    #[cfg(feature = "redis")]
    lobbies: shared::Lobbies,
    upkeep: Daemon<()>,
    closed: AtomicBool,
}

impl<K: AnyKey, V: AnyValue> Work<K, V> {
    pub(crate) fn new() -> Self {
        Self {
            flights: Flights::new(),
            warm: Arc::new(WarmKeys::new()),
            #[cfg(feature = "redis")]
            lobbies: shared::Lobbies::default(),
            upkeep: Daemon::new(),
            closed: AtomicBool::new(false),
        }
    }
}

type Hook<A, B, T> = Option<Box<dyn Fn(&A, &B) -> T + Send + Sync>>;
type Validator<K> = Option<Box<dyn Fn(&K) -> bool + Send + Sync>>;

/// The user's functions. None is called under a lock, and each call is catch_panic from panics.
pub(crate) struct Hooks<K, V> {
    pub(crate) weigher: Hook<K, V, u32>,
    pub(crate) tags: Hook<K, V, Vec<String>>,
    pub(crate) ttl: Hook<K, V, Duration>,
    pub(crate) fallback: Hook<K, Error, Option<V>>,
    pub(crate) validator: Validator<K>,
}

impl<K, V> Default for Hooks<K, V> {
    fn default() -> Self {
        Self { weigher: None, tags: None, ttl: None, fallback: None, validator: None }
    }
}

impl<K: AnyKey, V: AnyValue> Core<K, V> {
    pub(crate) fn own_means(&self) -> Result<Means<K, V>, Error> {
        self.own_loader().map(|loader| Means::Loader(loader.clone()))
    }

    pub(crate) fn own_loader(&self) -> Result<&Loader<K, V>, Error> {
        self.loader.as_ref().ok_or_else(|| {
            Error::new(ErrorKind::InvalidOption, "the cache has no loader of its own")
        })
    }

    fn is_closed(&self) -> bool {
        self.work.closed.load(Ordering::Acquire)
    }

    fn accepts(&self, key: &K) -> Result<bool, Error> {
        self.hooks
            .validator
            .as_ref()
            .map_or(Ok(true), |accepts| catch_panic("the key validator", || accepts(key)))
    }

    fn validate(&self, key: &K) -> Result<(), Error> {
        let refusal = || Error::new(ErrorKind::InvalidKey, "the key validator refused the key");
        self.accepts(key)?.then_some(()).ok_or_else(refusal)
    }

    /// Refuses a key that could never be filled.
    fn check_key(&self, key: &K) -> Result<(), Error> {
        self.validate(key)?;
        #[cfg(feature = "redis")]
        self.l2.as_ref().map(|l2| l2.address(key)).transpose()?;
        Ok(())
    }

    /// Gives a new value its tags and its deadlines.
    fn seal(
        &self,
        key: &K,
        value: Option<V>,
        ttl: Option<Duration>,
        load_time: Duration,
    ) -> Result<Record<V>, Error> {
        let now = self.clock.now();
        let Some(value) = value else {
            return Ok(Record {
                content: None,
                deadlines: self.policy.for_absence(now, load_time),
            });
        };
        let ttl = match (ttl, &self.hooks.ttl) {
            (Some(ttl), _) => ttl,
            (None, Some(ttl)) => catch_panic("the `ttl_with` function", || ttl(key, &value))?,
            (None, None) => self.policy.ttl.load(),
        };
        let tags = match &self.hooks.tags {
            Some(tags) => catch_panic("the `tags` function", || tags(key, &value))?.into(),
            None => Box::default(),
        };
        let item = Item { value, tags, loaded_at: now, clock: self.clock.clone() };
        Ok(Record {
            content: Some(Arc::new(item)),
            deadlines: self.policy.for_value(now, ttl, load_time),
        })
    }

    fn admit(&self, key: &K, record: Record<V>) -> Result<Admission<V>, Error> {
        let weight = match (&self.hooks.weigher, &record.content) {
            // Entries of no weight would never be evicted.
            (Some(weigh), Some(item)) => {
                Some(catch_panic("the weigher", || weigh(key, &item.value))?.max(1))
            }
            _ => None,
        };
        let hit_until = self.policy.hit_until(|| self.clock.now(), &record.deadlines);
        let refresh_due = self.policy.refresh_due(&record.deadlines);
        Ok(Admission { record, weight, hit_until, refresh_due, load_time: None })
    }

    pub(crate) fn stats(&self) -> Stats {
        let mut stats = self.observer.snapshot();
        let now = self.clock.now();
        let (entries, weight) = self.l1.size();
        let (running, queued) = self.origin.limit.usage();
        stats.l1_entries = entries as u64;
        stats.l1_weight = weight;
        stats.flights = self.work.flights.len() as u64;
        stats.running_loads = running as u64;
        stats.queued_loads = queued as u64;
        stats.breaker = self.origin.breaker_state();
        stats.filter_active =
            self.l1.is_live(now) && self.bloom.as_ref().is_some_and(|bloom| bloom.is_trusted(now));
        #[cfg(feature = "redis")]
        if let Some(L2 { space, .. }) = &self.l2 {
            let (link, error) = space.link_state();
            stats.link = link;
            stats.last_link_error = error.map(|error| error.to_string());
            stats.leases_held = space.leases_held() as u64;
            stats.queued_writes = space.queued_writes() as u64;
        }
        stats
    }
}
