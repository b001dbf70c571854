//! Three caches, each with the policy that suits its data.

use std::time::Duration;

use herdless::{Cache, Error, LoadingCache, OriginLimit, Redis};

use crate::db::{CONNECTIONS, Db, Page, Product};

pub(crate) const MAX_CATEGORY_LENGTH: usize = 64;

#[derive(Clone)]
pub(crate) struct Caches {
    pub(crate) products: LoadingCache<i64, Product>,
    /// Ids only, so that a change to a product leaves the pages that list it valid.
    pub(crate) pages: LoadingCache<Page, Vec<i64>>,
    pub(crate) stock: LoadingCache<i64, u32>,
}

impl Caches {
    pub(crate) fn new(db: &Db, redis: Option<Redis>) -> Result<Self, Error> {
        // The caches share one pool, so they share one limit.
        let limit = OriginLimit::new(CONNECTIONS as usize, 1_000);

        let origin = db.clone();
        let products = Cache::builder("products")
            .ttl(Duration::from_secs(300))
            .stale_if_error(Duration::from_secs(3600))
            .key_validator(|id: &i64| *id > 0)
            .keep_hot_keys_warm(20)
            .origin_limit(limit.clone())
            .optional_redis(redis.clone())
            .build_with_batch_loader(move |ids: Vec<i64>| {
                let db = origin.clone();
                async move { db.products(&ids).await }
            })?;

        let origin = db.clone();
        let pages = Cache::builder("pages")
            .ttl(Duration::from_secs(60))
            .stale_while_revalidate(Duration::from_secs(300))
            .key_validator(|page: &Page| {
                page.number > 0 && page.category.len() <= MAX_CATEGORY_LENGTH
            })
            .tags(|page, _| vec![page.category.clone()])
            .origin_limit(limit.clone())
            .optional_redis(redis.clone())
            .build_with_loader(move |page| {
                let db = origin.clone();
                // An empty page is a value. As an absence it would have no tag to invalidate it by.
                async move { db.page(&page).await.map(Some) }
            })?;

        let origin = db.clone();
        let stock = Cache::builder("stock")
            .ttl(Duration::from_secs(5))
            .strict()
            .key_validator(|id: &i64| *id > 0)
            .origin_limit(limit)
            .optional_redis(redis)
            .build_with_loader(move |id| {
                let db = origin.clone();
                async move { db.stock(id).await }
            })?;

        Ok(Self { products, pages, stock })
    }

    pub(crate) async fn ready(&self) -> Result<(), Error> {
        tokio::try_join!(self.products.ready(), self.pages.ready(), self.stock.ready()).map(drop)
    }

    pub(crate) async fn shutdown(&self) {
        let (products, pages, stock) =
            tokio::join!(self.products.shutdown(), self.pages.shutdown(), self.stock.shutdown());
        let lost = products.undelivered.len() + pages.undelivered.len() + stock.undelivered.len();
        if lost > 0 {
            tracing::error!(lost, "invalidations never reached Redis; clear the caches");
        }
    }
}
