//! Replicas, rollbacks and dropped notices: a link that has no proof of hearing every write.
