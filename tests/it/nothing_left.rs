//! nothing_left
