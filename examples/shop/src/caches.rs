//! Four caches, each with the policy that suits its data.

use std::time::Duration;

use herdless::{BoxError, Cache, Error, LoadingCache, OriginLimit, Redis};
use serde::{Deserialize, Serialize};

use crate::db::{CONNECTIONS, Db, Page, Product};

pub(crate) const MAX_CATEGORY_LENGTH: usize = 64;

/// One line of a listing.
#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    id: i64,
    name: String,
    stock: u32,
}

#[derive(Clone)]
pub(crate) struct Caches {
    pub(crate) products: LoadingCache<i64, Product>,
    /// Ids only, so that a change to a product leaves the pages that list it valid.
    pub(crate) pages: LoadingCache<Page, Vec<i64>>,
    pub(crate) stock: LoadingCache<i64, u32>,
    /// Built from the other three, so nothing ever has to invalidate it.
    pub(crate) listings: LoadingCache<Page, Vec<Offer>>,
}

impl Caches {
    pub(crate) fn new(db: &Db, redis: Option<Redis>) -> Result<Self, Error> {
        // The caches that query the database share one pool, so they share one limit.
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
            .key_validator(may_exist)
            .tags(|page, _| vec![page.category.clone()])
            .origin_limit(limit.clone())
            .optional_redis(redis.clone())
            .build_with_loader(move |page| {
                let db = origin.clone();
                // An empty page is a value. As an absence it would have no tag to invalidate it by.
                async move { db.page(&page).await.map(Some) }
            })?;

        let origin = (db.clone(), products.clone());
        let stock = Cache::builder("stock")
            .ttl(Duration::from_secs(5))
            .strict()
            .key_validator(|id: &i64| *id > 0)
            .origin_limit(limit)
            .optional_redis(redis.clone())
            .build_with_loader(move |id| {
                let (db, products) = origin.clone();
                async move {
                    // The product is now an input, so creating it ends a remembered absence here.
                    let Some(_) = products.get(&id).await? else { return Ok(None) };
                    Ok::<_, BoxError>(db.stock(id).await?)
                }
            })?;

        let inputs = (pages.clone(), products.clone(), stock.clone());
        let listings = Cache::builder("listings")
            // It does not expire with its inputs, so this bounds the age of the counts that it shows.
            .ttl(Duration::from_secs(30))
            .key_validator(may_exist)
            .optional_redis(redis)
            .build_with_loader(move |page| {
                let (pages, products, stock) = inputs.clone();
                async move {
                    let Some(ids) = pages.get(&page).await? else { return Ok(None) };
                    let products = products.get_many(ids.iter().copied()).await?;
                    let stock = stock.get_many(ids.iter().copied()).await?;
                    let offer = |id: &i64| {
                        let name = products.get(id)?.name.clone();
                        Some(Offer { id: *id, name, stock: **stock.get(id)? })
                    };
                    let offers: Vec<_> = ids.iter().filter_map(offer).collect();
                    Ok::<_, Error>((!offers.is_empty()).then_some(offers))
                }
            })?;

        Ok(Self { products, pages, stock, listings })
    }

    pub(crate) async fn ready(&self) -> Result<(), Error> {
        let Self { products, pages, stock, listings } = self;
        tokio::try_join!(products.ready(), pages.ready(), stock.ready(), listings.ready()).map(drop)
    }

    pub(crate) async fn shutdown(&self) {
        // First, since its loader reads the others. It is never written, so it has nothing to lose.
        self.listings.shutdown().await;
        let (products, pages, stock) =
            tokio::join!(self.products.shutdown(), self.pages.shutdown(), self.stock.shutdown());
        let lost = products.undelivered.len() + pages.undelivered.len() + stock.undelivered.len();
        if lost > 0 {
            tracing::error!(lost, "invalidations never reached Redis; clear the caches");
        }
    }
}

fn may_exist(page: &Page) -> bool {
    page.number > 0 && page.category.len() <= MAX_CATEGORY_LENGTH
}
