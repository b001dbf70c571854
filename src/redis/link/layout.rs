//! Which primary owns each slot, with something known about each primary.

use std::ops::RangeInclusive;
use std::sync::Arc;

const SLOTS: u16 = 16_384;
const EVERY_SLOT: RangeInclusive<u16> = 0..=SLOTS - 1;

#[derive(Clone, PartialEq)]
pub(super) struct Layout<T> {
    /// In order, each with the index of its primary.
    ranges: Arc<[(RangeInclusive<u16>, usize)]>,
    primaries: Arc<[T]>,
}

impl<T> Default for Layout<T> {
    fn default() -> Self {
        Self { ranges: Arc::default(), primaries: Arc::default() }
    }
}

impl<T> Layout<T> {
    /// One primary that owns every key.
    pub(super) fn single(primary: T) -> Self {
        Self { ranges: [(EVERY_SLOT, 0)].into(), primaries: [primary].into() }
    }

    #[cfg(feature = "cluster")]
    pub(super) fn new(mut owners: Vec<(RangeInclusive<u16>, T)>) -> Self
    where
        T: Ord + Clone,
    {
        owners.sort_by_key(|(slots, _)| *slots.start());
        let distinct: std::collections::BTreeSet<_> = owners.iter().map(|(_, it)| it).collect();
        let primaries: Arc<[T]> = distinct.into_iter().cloned().collect();
        let index = |owner| primaries.partition_point(|primary| *primary < owner);
        let ranges = owners.into_iter().map(|(slots, owner)| (slots, index(owner))).collect();
        Self { ranges, primaries }
    }

    pub(super) fn primaries(&self) -> &[T] {
        &self.primaries
    }

    pub(super) fn map<U>(&self, describe: impl FnMut(&T) -> U) -> Layout<U> {
        Layout {
            ranges: self.ranges.clone(),
            primaries: self.primaries.iter().map(describe).collect(),
        }
    }

    #[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
    pub(super) fn owner(&self, key: &[u8]) -> Option<&T> {
        // Our keys hold no braces, so there is no hash tag to look for.
        #[cfg(feature = "cluster")]
        if !matches!(&*self.ranges, [(slots, _)] if *slots == EVERY_SLOT) {
            return self.slot_owner(crc16::State::<crc16::XMODEM>::calculate(key) % SLOTS);
        }
        self.primaries.first()
    }

    /// Each pair of a primary here and a primary of `next` that have a slot in common.
    pub(super) fn successions<'a>(
        &'a self,
        next: &'a Self,
    ) -> impl Iterator<Item = (&'a T, &'a T)> {
        let starts = self.ranges.iter().chain(&*next.ranges).map(|(slots, _)| *slots.start());
        starts.filter_map(|slot| self.slot_owner(slot).zip(next.slot_owner(slot)))
    }

    fn slot_owner(&self, slot: u16) -> Option<&T> {
        let position = self.ranges.partition_point(|(slots, _)| *slots.end() < slot);
        let (slots, index) = self.ranges.get(position)?;
        self.primaries.get(*index).filter(|_| slots.contains(&slot))
    }
}
