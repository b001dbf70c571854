//! Guards that answer "absent" for keys that cannot exist, before Redis or the origin is asked.

mod bloom;

use std::sync::Arc;

pub(crate) use self::bloom::Bloom;
pub use self::bloom::BloomFilter;
use crate::error::{Error, ErrorKind, catch_panic};

pub(crate) type Validator<K> = Box<dyn Fn(&K) -> bool + Send + Sync>;

pub(crate) struct Guards<K> {
    validator: Option<Validator<K>>,
    bloom: Option<Arc<Bloom<K>>>,
}

impl<K> Guards<K> {
    pub(crate) fn new(
        validator: Option<Validator<K>>,
        bloom: Option<BloomFilter<K>>,
    ) -> Result<Self, Error> {
        Ok(Self { validator, bloom: bloom.map(Bloom::new).transpose()?.map(Arc::new) })
    }

    pub(crate) fn bloom(&self) -> Option<&Arc<Bloom<K>>> {
        self.bloom.as_ref()
    }

    /// What the key validator says.
    pub(crate) fn accepts(&self, key: &K) -> Result<bool, Error> {
        let Some(accepts) = &self.validator else { return Ok(true) };
        catch_panic("the key validator", || accepts(key))
    }

    /// [`Self::accepts`], for a call to which a refused key is an error.
    pub(crate) fn validate(&self, key: &K) -> Result<(), Error> {
        let refusal = || Error::new(ErrorKind::InvalidKey, "the key validator refused the key");
        self.accepts(key)?.then_some(()).ok_or_else(refusal)
    }
}
