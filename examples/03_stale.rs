//! When the origin fails, an expired value stands in, and says that it is stale.

use std::io;
use std::time::Duration;

use herdless::{BoxError, Cache};

const TTL: Duration = Duration::from_millis(100);

async fn broken_origin() -> io::Result<Option<f64>> {
    Err(io::Error::other("connection refused"))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let rates: Cache<&str, f64> =
        Cache::builder("rates").ttl(TTL).stale_if_error(Duration::from_secs(60)).build()?;
    rates.set("EUR", 1.08).await?;
    tokio::time::sleep(2 * TTL).await;

    let rate = rates.get_with(&"EUR", broken_origin).await?.ok_or("no such currency")?;
    println!("a normal read: {}, stale: {}, age: {:.0?}", *rate, rate.is_stale(), rate.age());

    if let Err(error) = rates.get_strict_with(&"EUR", broken_origin).await {
        println!("a strict read: {error}");
    }
    Ok(())
}
