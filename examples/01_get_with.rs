//! Wrap one query: a hundred callers miss together, and it runs once.

use std::time::Duration;

use herdless::{BoxError, Cache};
use tokio::task::JoinSet;

async fn query_name(id: u64) -> std::io::Result<Option<String>> {
    println!("querying {id}");
    tokio::time::sleep(Duration::from_millis(50)).await;
    Ok(Some(format!("user {id}")))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let names: Cache<u64, String> = Cache::builder("names").build()?;

    let mut callers = JoinSet::new();
    for _ in 0..100 {
        let names = names.clone();
        callers.spawn(async move { names.get_with(&42, || query_name(42)).await });
    }
    for answer in callers.join_all().await {
        assert_eq!(*answer?.ok_or("no such user")?, "user 42");
    }

    println!("100 callers, {} load", names.stats().loads);
    Ok(())
}
