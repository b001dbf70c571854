//! A value that a loader builds from other cached values ends when any of them does.

use herdless::{BoxError, Cache, Error, LoadingCache};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let prices: LoadingCache<&str, u32> =
        Cache::builder("prices").build_with_loader(query_price)?;

    let inputs = prices.clone();
    let totals: LoadingCache<Vec<&str>, u32> =
        Cache::builder("totals").build_with_loader(move |basket: Vec<&str>| {
            let prices = inputs.clone();
            async move {
                let found = prices.get_many(basket).await?;
                Ok::<_, Error>(Some(found.values().map(|price| **price).sum()))
            }
        })?;
    let show = async |when: &str| {
        let total = totals.get(&vec!["tea", "milk"]).await?.ok_or("no such basket")?;
        println!("{when}: {} from {:?}", *total, total.source());
        Ok::<_, BoxError>(())
    };
    show("at first").await?;

    // Only prices are written. Nothing here knows which baskets hold them.
    prices.set("cake", 400).await?;
    show("after a new price for cake").await?;
    prices.set("tea", 350).await?;
    show("after a new price for tea").await
}

async fn query_price(_item: &str) -> std::io::Result<Option<u32>> {
    Ok(Some(100))
}
