//! penetration
