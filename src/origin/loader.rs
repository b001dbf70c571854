//! The kinds of loader, and the one call that runs any of them.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use tokio::time::Instant;

use super::batch::BatchLoader;
use super::call::{Origin, WithInputs};
use super::waiters::Waiters;
use crate::entry::{AnyKey, AnyValue};
use crate::error::{BoxError, Error};

type Load<V> = BoxFuture<'static, Result<Option<V>, BoxError>>;

/// How a fill reaches the origin.
pub(crate) enum Loader<K, V> {
    /// The future of one `get_with`, for a fill of one key.
    Once(Load<V>),
    Shared(SharedLoader<K, V>),
}

/// A loader that can be called again and again.
pub(crate) enum SharedLoader<K, V> {
    Single(Arc<dyn Fn(K) -> Load<V> + Send + Sync>),
    Batch(Arc<BatchLoader<K, V>>),
}

pub(crate) fn boxed<V, E: Into<BoxError>>(
    load: impl Future<Output = Result<Option<V>, E>> + Send + 'static,
) -> Load<V> {
    load.map_err(|error| error.into()).boxed()
}

impl<K, V> SharedLoader<K, V> {
    pub(crate) fn share(&self) -> Loader<K, V> {
        Loader::Shared(match self {
            Self::Single(loader) => Self::Single(loader.clone()),
            Self::Batch(loader) => Self::Batch(loader.clone()),
        })
    }
}

impl<K: AnyKey, V: AnyValue> Loader<K, V> {
    pub(crate) fn takes_batches(&self) -> bool {
        matches!(self, Self::Shared(SharedLoader::Batch(_)))
    }

    /// One result for each key, in order. Only a loader that takes batches is given several keys.
    /// `flights` has each key's waiters.
    pub(crate) async fn load(
        self,
        origin: &Arc<Origin<K>>,
        (keys, flights): (Vec<Arc<K>>, Vec<Arc<Waiters>>),
        deadline: Instant,
    ) -> Result<WithInputs<Vec<Option<V>>>, Error> {
        let one = |(value, inputs)| (vec![value], inputs);
        match self {
            Self::Once(load) => origin.call_once(&flights, deadline, load).await.map(one),
            Self::Shared(SharedLoader::Single(loader)) => {
                let load = || async { loader(K::clone(&keys[0])).await };
                origin.call(None, &flights, deadline, load).await.map(one)
            }
            Self::Shared(SharedLoader::Batch(loader)) => {
                let keys = keys.iter().map(|key| K::clone(key)).collect();
                Box::pin(loader.load(origin, keys, flights, deadline)).await
            }
        }
    }
}
