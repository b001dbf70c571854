//! Keys, values and URLs that could be misread.

mod keys;
mod types;
mod urls;
mod values;
