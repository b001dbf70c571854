//! Keeps a payload from choosing how much stack, memory or time its decoding takes.
//!
//! bincode has no depth limit and allocates what a length claims. rmp-serde's limit leaves out
//! enums. No format counts `Option`s, and serde reserves up to 1 MiB for every nested collection
//! that claims to be long. So each step of serde's protocol is wrapped here, for all of them.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;

use serde::Deserialize;
use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess, VariantAccess, Visitor,
};

/// Each struct, collection, enum and `Some` is a level.
const MAX_DEPTH: usize = 256;
/// An element starts at a byte of its own, unless it takes none, as `()` does in bincode.
const MAX_EMPTY_ELEMENTS: usize = 4096;

/// How many more elements the collections of one payload may claim.
pub(super) struct Budget(Cell<usize>);

impl Budget {
    pub(super) fn of(payload: &[u8]) -> Self {
        Self(Cell::new(payload.len() + MAX_EMPTY_ELEMENTS))
    }

    /// Reads a `V` within this budget.
    pub(super) fn seed<'de, V: Deserialize<'de>>(&self) -> impl DeserializeSeed<'de, Value = V> {
        Limits { budget: self, depth: 0, length: Length::Claimed }.on(PhantomData)
    }
}

#[derive(Clone, Copy)]
struct Limits<'a> {
    budget: &'a Budget,
    depth: usize,
    length: Length,
}

/// Where the length of the collection that is being read comes from.
#[derive(Clone, Copy, PartialEq)]
enum Length {
    Claimed,
    /// A struct or a tuple, which reads what its type says.
    Fixed,
}

struct Bounded<'a, T> {
    inner: T,
    limits: Limits<'a>,
}

impl<'a> Limits<'a> {
    #[inline]
    fn on<T>(self, inner: T) -> Bounded<'a, T> {
        Bounded { inner, limits: self }
    }

    #[inline]
    fn fixed(self) -> Self {
        Self { length: Length::Fixed, ..self }
    }

    #[inline]
    fn descend<E: Error>(self, elements: Option<usize>) -> Result<Self, E> {
        if self.depth == MAX_DEPTH {
            return Err(E::custom("the value is nested too deeply"));
        }
        if let (Length::Claimed, Some(elements)) = (self.length, elements) {
            let left = self.budget.0.get().checked_sub(elements);
            self.budget.0.set(left.ok_or_else(|| E::custom("a length exceeds the payload"))?);
        }
        Ok(Self { depth: self.depth + 1, length: Length::Claimed, ..self })
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Bounded<'_, S> {
    type Value = S::Value;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(self.limits.on(reader))
    }
}

/// Methods that pass their visitor on, under the limits as `$limits` adjusts them.
macro_rules! pass_visitor {
    ($limits:expr => $($method:ident($($argument:ident: $type:ty),*))*) => {$(
        #[inline]
        fn $method<V>(self, $($argument: $type,)* visitor: V) -> Result<V::Value, Self::Error>
        where
            V: Visitor<'de>,
        {
            self.inner.$method($($argument,)* $limits(self.limits).on(visitor))
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Bounded<'_, D> {
    type Error = D::Error;

    pass_visitor! { std::convert::identity =>
        deserialize_any() deserialize_ignored_any() deserialize_identifier()
        deserialize_bool() deserialize_char() deserialize_f32() deserialize_f64()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_str() deserialize_bytes() deserialize_unit() deserialize_option()
        deserialize_seq() deserialize_map()
        deserialize_unit_struct(name: &'static str)
        deserialize_newtype_struct(name: &'static str)
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }

    pass_visitor! { Limits::fixed =>
        deserialize_tuple(len: usize)
        deserialize_tuple_struct(name: &'static str, len: usize)
        deserialize_struct(name: &'static str, fields: &'static [&'static str])
    }

    // The borrowing forms find their bytes before anything is allocated for them.
    #[inline]
    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.deserialize_str(visitor)
    }

    #[inline]
    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.deserialize_bytes(visitor)
    }

    fn is_human_readable(&self) -> bool {
        self.inner.is_human_readable()
    }
}

macro_rules! pass_leaf {
    ($($method:ident($($argument:ident: $type:ty)?))*) => {$(
        #[inline]
        fn $method<E: Error>(self $(, $argument: $type)?) -> Result<V::Value, E> {
            self.inner.$method($($argument)?)
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Bounded<'_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    pass_leaf! {
        visit_none() visit_unit() visit_bool(v: bool) visit_char(v: char)
        visit_f32(v: f32) visit_f64(v: f64)
        visit_i8(v: i8) visit_i16(v: i16) visit_i32(v: i32) visit_i64(v: i64) visit_i128(v: i128)
        visit_u8(v: u8) visit_u16(v: u16) visit_u32(v: u32) visit_u64(v: u64) visit_u128(v: u128)
        visit_str(v: &str) visit_borrowed_str(v: &'de str) visit_string(v: String)
        visit_bytes(v: &[u8]) visit_borrowed_bytes(v: &'de [u8]) visit_byte_buf(v: Vec<u8>)
    }

    fn visit_some<D: Deserializer<'de>>(self, reader: D) -> Result<V::Value, D::Error> {
        self.inner.visit_some(self.limits.descend(None)?.on(reader))
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, reader: D) -> Result<V::Value, D::Error> {
        self.inner.visit_newtype_struct(self.limits.descend(None)?.on(reader))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, elements: A) -> Result<V::Value, A::Error> {
        self.inner.visit_seq(self.limits.descend(elements.size_hint())?.on(elements))
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        self.inner.visit_map(self.limits.descend(entries.size_hint())?.on(entries))
    }

    fn visit_enum<A: EnumAccess<'de>>(self, variant: A) -> Result<V::Value, A::Error> {
        self.inner.visit_enum(self.limits.descend(None)?.on(variant))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Bounded<'_, A> {
    type Error = A::Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_element_seed(self.limits.on(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Bounded<'_, A> {
    type Error = A::Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_key_seed(self.limits.on(seed))
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.next_value_seed(self.limits.on(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'a, 'de, A: EnumAccess<'de>> EnumAccess<'de> for Bounded<'a, A> {
    type Error = A::Error;
    type Variant = Bounded<'a, A::Variant>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), A::Error> {
        let (name, content) = self.inner.variant_seed(self.limits.on(seed))?;
        Ok((name, self.limits.on(content)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Bounded<'_, A> {
    type Error = A::Error;

    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.newtype_variant_seed(self.limits.on(seed))
    }

    pass_visitor! { Limits::fixed =>
        tuple_variant(len: usize)
        struct_variant(fields: &'static [&'static str])
    }
}
