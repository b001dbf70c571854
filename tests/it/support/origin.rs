//! A database that counts its loads, and holds or fails them when told to.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use herdless::Builder;
use tokio::sync::watch;

use super::Instance;

/// Every row exists, at version 1, until it is written.
#[derive(Clone, Default)]
pub(crate) struct Origin {
    rows: Arc<Mutex<HashMap<u64, Option<u64>>>>,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    loads: usize,
    /// The loads, counted from 1, that wait before they return.
    held: std::ops::Range<usize>,
    failing: bool,
}

impl Origin {
    /// Builds the cache with this origin as its loader, and waits for its link.
    pub(crate) async fn serve(&self, builder: Builder<u64, u64>) -> Instance {
        let cache = self.attach(builder);
        cache.ready().await.unwrap();
        cache
    }

    /// [`Self::serve`], leaving the link untouched.
    pub(crate) fn attach(&self, builder: Builder<u64, u64>) -> Instance {
        let origin = self.clone();
        builder.build_with_loader(move |key| origin.clone().load(key)).unwrap()
    }

    /// Reads the row first and is held afterwards, like a slow query on a snapshot.
    pub(crate) async fn load(self, key: u64) -> io::Result<Option<u64>> {
        let row = self.rows.lock().unwrap().get(&key).copied().unwrap_or(Some(1));
        let mut number = 0;
        self.state.send_modify(|state| {
            state.loads += 1;
            number = state.loads;
        });
        let mut state = self.state.subscribe();
        let failing = state.wait_for(|state| !state.held.contains(&number)).await.unwrap().failing;
        if failing { Err(io::Error::other("the origin is down")) } else { Ok(row) }
    }

    /// `None` deletes the row.
    pub(crate) fn write(&self, key: u64, version: impl Into<Option<u64>>) {
        self.rows.lock().unwrap().insert(key, version.into());
    }

    /// Holds the next `loads` loads until [`Self::release`].
    pub(crate) fn hold_next(&self, loads: usize) {
        self.state.send_modify(|state| {
            state.held = state.loads + 1..(state.loads + 1).saturating_add(loads)
        });
    }

    pub(crate) fn release(&self) {
        self.state.send_modify(|state| state.held = 0..0);
    }

    pub(crate) fn set_failing(&self, failing: bool) {
        self.state.send_modify(|state| state.failing = failing);
    }

    /// How many loads have begun.
    pub(crate) fn loads(&self) -> usize {
        self.state.borrow().loads
    }

    pub(crate) async fn until_loads(&self, loads: usize) {
        testbed::eventually("the origin is asked", || async { self.loads() >= loads }).await;
    }
}
