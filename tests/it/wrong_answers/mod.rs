//! Ways in which an old or altered value could pass for a fresh one.

mod data;
mod link;
mod reads;
