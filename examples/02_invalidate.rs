//! Give the cache a loader, and invalidate after each write. "Does not exist" is cached too.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use herdless::{Cache, Error, LoadingCache};
use tokio::sync::RwLock;

#[tokio::main]
async fn main() -> Result<(), Error> {
    let db = Arc::new(RwLock::new(HashMap::new()));

    let origin = db.clone();
    let prices: LoadingCache<String, u32> =
        Cache::builder("prices").build_with_loader(move |item| {
            let db = origin.clone();
            async move { Ok::<_, Infallible>(db.read().await.get(&item).copied()) }
        })?;
    println!("before the insert:  {:?}", prices.get("tea").await?.as_deref());

    db.write().await.insert("tea".to_owned(), 350);
    println!("after the insert:   {:?}", prices.get("tea").await?.as_deref());

    prices.invalidate("tea").await?;
    println!("after `invalidate`: {:?}", prices.get("tea").await?.as_deref());
    Ok(())
}
