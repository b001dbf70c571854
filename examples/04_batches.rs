//! Read many keys at once. Only the missing ones reach the origin, in one query.

use std::collections::HashMap;

use herdless::{Cache, Error};

async fn query_names(mut ids: Vec<u64>) -> std::io::Result<HashMap<u64, String>> {
    ids.sort();
    println!("SELECT id, name FROM users WHERE id IN {ids:?}");
    Ok(ids.into_iter().filter(|id| *id < 100).map(|id| (id, format!("user {id}"))).collect())
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let names = Cache::builder("names").build_with_batch_loader(query_names)?;

    for ids in [[1, 2, 3], [2, 3, 4], [4, 5, 404], [1, 5, 404]] {
        println!("{ids:?}: {} found", names.get_many(ids).await?.len());
    }
    Ok(())
}
