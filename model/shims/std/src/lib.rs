//! The standard library, with atomics at which shuttle may switch threads.

pub use std::*;

pub mod sync {
    pub use shuttle::sync::atomic;
    pub use std::sync::*;
}
