//! Which errors are retried, or count against the circuit breaker.

use std::sync::Arc;

use crate::error::{Error, catch_panic};

/// The user's choice among errors. By default it matches all of them; if it panics, it does too.
#[derive(Clone, Default)]
pub(super) struct ErrorFilter(Option<Arc<Predicate>>);

type Predicate = dyn Fn(&Error) -> bool + Send + Sync;

impl ErrorFilter {
    pub(super) fn new(predicate: impl Fn(&Error) -> bool + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(predicate)))
    }

    pub(super) fn matches(&self, error: &Error) -> bool {
        self.0.as_ref().is_none_or(|predicate| {
            catch_panic("the predicate", || predicate(error)).unwrap_or(true)
        })
    }
}
