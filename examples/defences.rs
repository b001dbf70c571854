//! Breakdown, penetration and avalanche, each with its defence and without it.
//!
//! ```sh
//! cargo run --release --features test-util --example defences [breakdown|penetration|avalanche]
//! ```
//!
//! It needs `redis-server` on the PATH. The integration tests run the same scenarios and assert
//! their counts.

#[cfg(feature = "redis")]
#[path = "defences"]
mod scenarios {
    pub(crate) mod avalanche;
    pub(crate) mod breakdown;
    pub(crate) mod penetration;
    pub(crate) mod report;
}

#[cfg(feature = "redis")]
#[tokio::main]
async fn main() -> Result<(), herdless::BoxError> {
    if !testbed::server_is_installed() {
        return Err("this example needs redis-server on the PATH".into());
    }
    scenarios::report::print(std::env::args().nth(1).as_deref()).await
}

#[cfg(not(feature = "redis"))]
fn main() {
    println!("This example needs the `redis` feature.");
}
