//! Ways in which an old or altered value could pass for a fresh one.

mod data;
mod edges;
mod link;
mod reads;
