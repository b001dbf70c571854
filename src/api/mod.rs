//! The public handles. They are thin, and [`parts`] wires a cache together.

mod builder;
mod cache;
mod loading;
mod parts;
mod singleflight;
mod warm_up;

pub use self::builder::Builder;
pub use self::cache::Cache;
pub use self::loading::LoadingCache;
pub use self::singleflight::Singleflight;
pub use self::warm_up::WarmUp;
