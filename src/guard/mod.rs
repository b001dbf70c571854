//! Guards that answer "absent" for keys that cannot exist, before Redis or the origin is asked.

mod bloom;

pub(crate) use self::bloom::Bloom;
pub use self::bloom::BloomFilter;
