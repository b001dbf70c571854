//! Invalidate a group of values without knowing their keys.

use std::convert::Infallible;

use herdless::{BoxError, Cache, LoadingCache};

// With Redis it would derive serde's traits, and other instances would get only what serde writes:
// a field under `#[serde(skip)]` or `skip_serializing` reaches them as its default.
struct Post {
    author: &'static str,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let posts: LoadingCache<u64, Post> = Cache::builder("posts")
        .tags(|_, post: &Post| vec![format!("author:{}", post.author)])
        .build_with_loader(|id| async move {
            Ok::<_, Infallible>(Some(Post { author: if id % 2 == 0 { "ada" } else { "bob" } }))
        })?;
    posts.get_many(1..=4).await?;

    posts.invalidate_tag("author:ada").await?;

    for id in 1..=4 {
        let post = posts.get(&id).await?.ok_or("no such post")?;
        println!("post {id} by {} came from {:?}", post.author, post.source());
    }
    Ok(())
}
