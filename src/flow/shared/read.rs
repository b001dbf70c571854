//! A read that never loads, once L1 has missed.

use super::claim::MAX_RESTARTS;
use crate::entry::{Freshness, Key, Source, Want};
use crate::flow::plan::Staleness;
use crate::flow::read::answer;
use crate::flow::{Answer, AnyKey, AnyValue, Core, Mode};
use crate::observe::Counter;
use crate::redis::{Finding, Intent, L2, Verdict};

impl<K: AnyKey, V: AnyValue> Core<K, V> {
    pub(in crate::flow) async fn read_shared(&self, l2: &L2<K, V>, key: &Key<K>) -> Answer<V> {
        let (address, call) = (l2.address(&key.value)?, self.call(Mode::Normal));
        for _ in 0..MAX_RESTARTS {
            if l2.space.prepare().await.is_err() {
                break;
            }
            let ticket = self.l1.ticket(key.hash);
            let ask = self.ask(key, &address, Want::Fresh);
            let Some(Finding { verdict, stale }) = l2.claim(&[ask], Intent::Read).await.pop()
            else {
                break;
            };
            match verdict {
                Verdict::Found(record) => {
                    self.observer.count(Counter::L2Hits);
                    self.copy(key, &ticket, record.clone());
                    return Ok(answer(record.content, Source::L2, Freshness::Fresh));
                }
                Verdict::Again => {}
                Verdict::Failed => break,
                Verdict::Bypass | Verdict::Won(_) | Verdict::Held(_) => {
                    self.observer.count(Counter::L2Misses);
                    if !stale.is_some_and(|stale| self.copy(key, &ticket, stale)) {
                        return Ok(None);
                    }
                    return Ok(self.serve_now(key.borrowed(), Mode::Normal).flatten());
                }
            }
        }
        Ok(self.stand_in(key, &call, Staleness::RedisDown))
    }
}
