//! Two instances share values and invalidations through Redis.
//!
//! It starts a throwaway server, so it needs `redis-server` on the PATH.

use herdless::{BoxError, Cache, Error, LoadingCache, Redis};

/// What each process of a service does at start-up.
async fn instance(url: &str) -> Result<LoadingCache<u64, String>, Error> {
    let names = Cache::builder("names").redis(Redis::open(url)?).build_with_loader(query_name)?;
    names.ready().await?;
    Ok(names)
}

async fn query_name(id: u64) -> std::io::Result<Option<String>> {
    Ok(Some(format!("user {id}")))
}

async fn show(instance: &str, names: &LoadingCache<u64, String>) -> Result<(), BoxError> {
    let name = names.get(&42).await?.ok_or("no such user")?;
    println!("{instance} reads {:?} from {:?}", *name, name.source());
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = testbed::Server::start().await;
    let (a, b) = (instance(&server.url()).await?, instance(&server.url()).await?);

    show("A", &a).await?;
    show("B", &b).await?;
    show("B", &b).await?;

    println!("A sets it: {:?}", a.set(42, "Ada".to_owned()).await?);
    // B hears of it a moment after A's call returns.
    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    show("B", &b).await?;

    a.shutdown().await;
    b.shutdown().await;
    Ok(())
}
