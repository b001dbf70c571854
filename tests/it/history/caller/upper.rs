//! The calls on the upper levels.

use std::time::Duration;

use fastrand::Rng;
use herdless::{Cached, Error, Source};

use super::Caller;
use crate::history::levels::{Built, Input, Level, Levels, Loaders, ROWS_PER_KEY};
use crate::history::record::{ReadKind, UpperRead};

impl Caller {
    pub(super) async fn call_above(&self, levels: &Levels, rng: &mut Rng) {
        let (level, cache) =
            if rng.bool() { (Level::Middle, &levels.middle) } else { (Level::Top, &levels.top) };
        let (key, start) = (self.key(rng) / ROWS_PER_KEY, self.recorder.now());
        let note = |key, kind, result| self.note_above(level, key, start, kind, result);
        match rng.u8(..200) {
            0 => _ = levels.middle.invalidate(&key).await.unwrap(),
            1..20 => {
                let keys = self.some_keys(rng).into_iter().map(|key| key / ROWS_PER_KEY);
                for (key, result) in cache.get_each(keys).await.unwrap() {
                    note(key, ReadKind::Normal, result);
                }
            }
            20..40 => note(key, ReadKind::Strict, cache.get_strict(&key).await),
            40..80 => match cache.get_cached(&key).await {
                Ok(None) => {}
                result => note(key, ReadKind::Peek, result),
            },
            _ => note(key, ReadKind::Normal, cache.get(&key).await),
        }
    }

    fn note_above(
        &self,
        level: Level,
        key: u64,
        start: Duration,
        kind: ReadKind,
        result: Result<Option<Cached<Built>>, Error>,
    ) {
        let (instance, span) = (self.instance, self.recorder.since(start));
        let (built, stale, from_redis) = match result {
            Ok(Some(it)) => (Built::clone(&it), Some(it.is_stale()), it.source() == Source::L2),
            Ok(None) => {
                // No top key is ever absent, so `RightKey` reports one that is.
                let inputs = vec![Input::of_absent_middle(&self.origin, key)];
                (Built { level: Level::Middle, key, inputs, from_stale: false }, None, false)
            }
            Err(error) => {
                let (origin, recorder) = (self.origin.clone(), self.recorder.clone());
                return Loaders { instance, origin, recorder }.note_failure(start, &error);
            }
        };
        let kind = self.as_configured(kind);
        let read = UpperRead { instance, level, key, span, kind, built, stale, from_redis };
        self.recorder.note(|history| history.upper_reads.push(read));
    }
}
