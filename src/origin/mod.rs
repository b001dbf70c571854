//! Calling the loader: under the limit, through the breaker, within the deadline, with retries.

mod batch;
mod breaker;
mod demand;
mod limit;
mod pace;
mod retry;

use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use backon::BackoffBuilder;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

pub(crate) use self::batch::Batcher;
pub use self::breaker::CircuitBreaker;
use self::breaker::{Circuit, Health, Pass};
pub(crate) use self::demand::{Demand, NestedWait};
use self::demand::{RUNNING, Running, Upstream};
pub use self::limit::OriginLimit;
use self::limit::Permit;
use self::pace::Pace;
pub use self::retry::Retry;
use crate::clock::{Clock, Time, deadline_after};
use crate::error::{BoxError, Error, ErrorKind, catch_panic, catch_panic_async};
use crate::observe::{BreakerState, Counter, Event, Observer};

pub(crate) type Load<V> = BoxFuture<'static, Result<Option<V>, BoxError>>;
pub(crate) type LoadFn<K, V> = dyn Fn(K) -> Load<V> + Send + Sync;

/// A loader that can be called again and again.
pub(crate) enum Loader<K, V> {
    Single(Arc<LoadFn<K, V>>),
    Batch(Arc<Batcher<K, V>>),
}

impl<K, V> Clone for Loader<K, V> {
    fn clone(&self) -> Self {
        match self {
            Self::Single(loader) => Self::Single(loader.clone()),
            Self::Batch(batcher) => Self::Batch(batcher.clone()),
        }
    }
}

pub(crate) fn boxed<V, E: Into<BoxError>>(
    load: impl Future<Output = Result<Option<V>, E>> + Send + 'static,
) -> Load<V> {
    load.map_err(|error| error.into()).boxed()
}

pub(crate) struct Origin<K> {
    pub(crate) limit: OriginLimit,
    pub(crate) max_batch_size: usize,
    retry: Option<Retry>,
    breaker: Option<(CircuitBreaker, Arc<Mutex<Circuit>>)>,
    pace: Pace,
    load_timeout: Duration,
    clock: Clock,
    observer: Arc<Observer<K>>,
}

/// The builder's options for the origin.
pub(crate) struct OriginOptions {
    pub(crate) shared_limit: Option<OriginLimit>,
    pub(crate) max_concurrent_loads: Option<usize>,
    pub(crate) max_queued_loads: Option<usize>,
    pub(crate) max_batch_size: usize,
    pub(crate) retry: Option<Retry>,
    pub(crate) breaker: Option<CircuitBreaker>,
}

impl Default for OriginOptions {
    fn default() -> Self {
        Self {
            shared_limit: None,
            max_concurrent_loads: None,
            max_queued_loads: None,
            max_batch_size: 500,
            retry: None,
            breaker: None,
        }
    }
}

impl<K: Clone + Send + Sync + 'static> Origin<K> {
    pub(crate) fn new(
        options: OriginOptions,
        load_timeout: Duration,
        clock: Clock,
        observer: Arc<Observer<K>>,
    ) -> Result<Self, Error> {
        let OriginOptions {
            shared_limit,
            max_concurrent_loads,
            max_queued_loads,
            max_batch_size,
            retry,
            breaker,
        } = options;
        Error::require(
            shared_limit.is_none() || max_concurrent_loads.or(max_queued_loads).is_none(),
            "origin_limit",
            "replaces `max_concurrent_loads` and `max_queued_loads`; give one or the other",
        )?;
        Error::require(max_batch_size > 0, "max_batch_size", crate::policy::NOT_ZERO)?;
        let limit = shared_limit.unwrap_or_else(|| {
            OriginLimit::new(
                max_concurrent_loads.unwrap_or(128),
                max_queued_loads.unwrap_or(10_000),
            )
        });
        limit.check()?;
        breaker.as_ref().map_or(Ok(()), CircuitBreaker::check)?;
        let breaker = breaker.map(|rule| (rule, Arc::new(Mutex::new(Circuit::HEALTHY))));
        let pace = Pace::new(load_timeout);
        Ok(Self { limit, max_batch_size, retry, breaker, pace, load_timeout, clock, observer })
    }

    /// Waits for a permit, unless the load is bound to be refused.
    async fn admit(&self, demands: &[Arc<Demand>], deadline: Instant) -> Result<Permit, Error> {
        let refused = self
            .breaker
            .as_ref()
            .is_some_and(|(_, circuit)| circuit.lock().refuses(self.clock.now()));
        if refused && !self.probe_waits_for(demands) {
            return Err(self.circuit_open());
        }
        if let Some(permit) = self.limit.try_acquire() {
            return Ok(permit);
        }
        let in_time = || self.pace.allows(deadline.saturating_duration_since(Instant::now()));
        let permit = match timeout_at(deadline, Box::pin(self.limit.acquire(demands))).await {
            Ok(Ok(permit)) if in_time() => Ok(permit),
            Ok(Ok(_)) | Err(_) => Err(Error::timeout()),
            Ok(Err(overloaded)) => Err(overloaded),
        };
        permit.inspect_err(|_| self.observer.count(Counter::LoadsShed))
    }

    /// Such a load is part of the probe. Were it refused, a loader that reads its own cache could
    /// never close the circuit.
    fn probe_waits_for(&self, demands: &[Arc<Demand>]) -> bool {
        let Some((_, circuit)) = &self.breaker else { return false };
        let loaders = Upstream::of(demands).loaders;
        loaders.iter().flat_map(|loader| &loader.probes).any(|probed| Arc::ptr_eq(probed, circuit))
    }

    pub(crate) async fn call_once<T>(
        &self,
        demands: &[Arc<Demand>],
        deadline: Instant,
        load: impl Future<Output = Result<T, BoxError>>,
    ) -> Result<T, Error> {
        let running = self.begin(None, demands, deadline).await?;
        self.run(running, deadline, load).await
    }

    /// Calls the loader, and again as the retry policy says. `permit` is one that is held already.
    /// A retry that cannot start, for whatever reason, leaves the loader's own error standing.
    pub(crate) async fn call<T, F: Future<Output = Result<T, BoxError>>>(
        &self,
        permit: Option<Permit>,
        demands: &[Arc<Demand>],
        deadline: Instant,
        load: impl Fn() -> F,
    ) -> Result<T, Error> {
        // Boxed, so that the task of a load with no retries stays small.
        let mut retry = self.retry.as_ref().map(|retry| (retry, Box::new(retry.delays.build())));
        let mut running = self.begin(permit, demands, deadline).await?;
        loop {
            let error = match self.run(running, deadline, load()).await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let due = retry
                .as_mut()
                .filter(|(retry, _)| retry.covers(&error))
                .and_then(|(_, delays)| delays.next().map(deadline_after));
            let Some(due) = due.filter(|due| *due < deadline) else { return Err(error) };
            tokio::time::sleep_until(due).await;
            running = self.begin(None, demands, deadline).await.map_err(|_| error)?;
            self.observer.count(Counter::LoadRetries);
        }
    }

    /// Takes one call of the loader past the limit and the breaker.
    async fn begin(
        &self,
        permit: Option<Permit>,
        demands: &[Arc<Demand>],
        deadline: Instant,
    ) -> Result<Arc<Running>, Error> {
        let permit = match permit {
            Some(permit) => permit,
            None => self.admit(demands, deadline).await?,
        };
        // The circuit may have opened while this load was queued.
        let pass = self
            .with_circuit(|_, circuit, now| circuit.admit(now, self.load_timeout))
            .unwrap_or(Some(Pass::Ordinary))
            .or_else(|| self.probe_waits_for(demands).then_some(Pass::Ordinary))
            .ok_or_else(|| self.circuit_open())?;
        let probed = self.breaker.as_ref().filter(|_| pass == Pass::Probe);
        Ok(Arc::new(Running {
            permit,
            loan: LazyLock::new(|| Arc::new(Semaphore::new(1))),
            serves: demands.to_vec(),
            probes: probed.map(|(_, circuit)| circuit.clone()),
        }))
    }

    async fn run<T>(
        &self,
        running: Arc<Running>,
        deadline: Instant,
        load: impl Future<Output = Result<T, BoxError>>,
    ) -> Result<T, Error> {
        let started = Time::now();
        self.observer.count(Counter::Loads);
        let load = pin!(async {
            timeout_at(deadline, load).await.map(|result| result.map_err(Error::loader))
        });
        let result =
            match catch_panic_async("the loader", RUNNING.scope(running.clone(), load)).await {
                Ok(Ok(result)) => result,
                Ok(Err(_elapsed)) => Err(Error::timeout()),
                Err(panic) => Err(panic),
            };
        let took = Time::now().since(started);
        self.observer.load_ended(took, result.as_ref().err());
        // The permit is held until these two know, or the next in the queue would slip through.
        self.pace.record(took);
        let pass = if running.probes.is_some() { Pass::Probe } else { Pass::Ordinary };
        self.report_to_breaker(pass, result.as_ref().err());
        result
    }

    fn report_to_breaker(&self, pass: Pass, error: Option<&Error>) {
        let Some((rule, _)) = &self.breaker else { return };
        let health = if error.is_some_and(|error| rule.when.matches(error)) {
            Health::Failed
        } else {
            Health::Answered
        };
        self.with_circuit(|rule, circuit, now| circuit.record(rule, pass, health, now));
    }

    fn with_circuit<T>(
        &self,
        step: impl FnOnce(&CircuitBreaker, &mut Circuit, Time) -> T,
    ) -> Option<T> {
        let (rule, circuit) = self.breaker.as_ref()?;
        let mut circuit = circuit.lock();
        let before = circuit.state();
        let result = step(rule, &mut circuit, self.clock.now());
        let state = circuit.state();
        drop(circuit);
        if state != before {
            self.observer.emit(Event::BreakerChanged { state });
        }
        Some(result)
    }

    pub(crate) fn breaker_state(&self) -> BreakerState {
        self.breaker.as_ref().map_or(BreakerState::Closed, |(_, circuit)| circuit.lock().state())
    }

    fn circuit_open(&self) -> Error {
        self.observer.count(Counter::LoadsBlocked);
        Error::new(ErrorKind::CircuitOpen, "the origin's circuit breaker is open")
    }
}

/// The user's choice among errors. By default it matches all of them; if it panics, it does too.
#[derive(Clone, Default)]
struct ErrorFilter(Option<Arc<Predicate>>);

type Predicate = dyn Fn(&Error) -> bool + Send + Sync;

impl ErrorFilter {
    fn new(predicate: impl Fn(&Error) -> bool + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(predicate)))
    }

    fn matches(&self, error: &Error) -> bool {
        self.0.as_ref().is_none_or(|predicate| {
            catch_panic("the predicate", || predicate(error)).unwrap_or(true)
        })
    }
}
