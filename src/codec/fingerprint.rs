//! Compares two values by what they show to serde, since a cached type need not be `PartialEq`.
//!
//! Each node of a value is hashed with the path that leads to it, and the hashes are added up. A
//! path holds no position in a sequence or a map, because a `HashSet` or a `HashMap` that is read
//! back iterates in another order.

use std::collections::BTreeMap;
use std::fmt::Error;
use std::hash::{BuildHasher, Hash};

use foldhash::quality::FixedState;
use serde::ser::{self, Serialize, Serializer};

type Name = &'static str;

#[derive(Default, PartialEq)]
pub(super) struct Fingerprint {
    /// Types, field names, variants and `Some`s.
    shape: u64,
    /// The same, with the numbers and the text.
    content: u64,
    /// `content` by the nearest field's name. Only an error message needs it.
    fields: Option<BTreeMap<Name, u64>>,
}

impl Fingerprint {
    pub(super) fn of(value: &impl Serialize) -> Self {
        Self::default().with(value)
    }

    pub(super) fn has_shape_of(&self, other: &Self) -> bool {
        self.shape == other.shape
    }

    /// The name of a field in which the two differ.
    pub(super) fn changed_field<V: Serialize>(one: &V, other: &V) -> Option<Name> {
        let by_field =
            |value| Self { fields: Some(BTreeMap::new()), ..Self::default() }.with(value);
        let (one, other) = (by_field(one).fields?, by_field(other).fields?);
        let mut names = one.keys().chain(other.keys()).copied();
        names.find(|name| !name.is_empty() && one.get(name) != other.get(name))
    }

    fn with(mut self, value: &impl Serialize) -> Self {
        // A value that fails part of the way is compared as far as it got.
        let _ = value.serialize(Node { sums: &mut self, path: 0, field: "" });
        self
    }
}

/// A place in a value.
struct Node<'a> {
    sums: &'a mut Fingerprint,
    path: u64,
    field: Name,
}

impl Node<'_> {
    #[inline]
    fn hash(&self, step: impl Hash) -> u64 {
        FixedState::default().hash_one((self.path, step))
    }

    /// Counts this node, and leads to what it holds.
    #[inline]
    fn add(mut self, kind: impl Hash, content: impl Hash) -> Result<Self, Error> {
        self.path = self.hash(kind);
        let content = self.hash(content);
        self.sums.shape = self.sums.shape.wrapping_add(self.path);
        self.sums.content = self.sums.content.wrapping_add(content);
        if let Some(fields) = &mut self.sums.fields {
            let sum = fields.entry(self.field).or_default();
            *sum = sum.wrapping_add(content);
        }
        Ok(self)
    }

    #[inline]
    fn next_position(&mut self) -> u64 {
        self.path = self.path.wrapping_add(1);
        self.path
    }

    #[inline]
    fn enter_field(&mut self, name: Name) -> u64 {
        self.field = name;
        self.hash(name)
    }
}

/// Writes `Serializer`'s methods for values that hold no others.
macro_rules! leaves {
    ($($method:ident($($argument:ident: $type:ty),*) => $content:expr;)*) => {$(
        #[inline]
        fn $method(self, $($argument: $type),*) -> Result<(), Error> {
            self.add(stringify!($method), $content).map(drop)
        }
    )*};
}

/// Writes `Serializer`'s methods that open a collection, a tuple or a struct.
macro_rules! branches {
    ($($compound:ident $method:ident($($argument:tt: $type:ty),*) => $kind:expr;)*) => {$(
        type $compound = Self;

        #[inline]
        fn $method(self, $($argument: $type),*) -> Result<Self, Error> {
            self.add($kind, ())
        }
    )*};
}

impl Serializer for Node<'_> {
    type Ok = ();
    type Error = Error;

    leaves! {
        serialize_i8(v: i8) => v; serialize_i16(v: i16) => v; serialize_i32(v: i32) => v;
        serialize_u8(v: u8) => v; serialize_u16(v: u16) => v; serialize_u32(v: u32) => v;
        serialize_i64(v: i64) => v; serialize_i128(v: i128) => v; serialize_bool(v: bool) => v;
        serialize_u64(v: u64) => v; serialize_u128(v: u128) => v; serialize_char(v: char) => v;
        serialize_str(v: &str) => v; serialize_bytes(v: &[u8]) => v;
        serialize_f32(v: f32) => (!v.is_nan()).then_some(v.to_bits());
        serialize_f64(v: f64) => (!v.is_nan()).then_some(v.to_bits());
        serialize_none() => (); serialize_unit() => (); serialize_unit_struct(name: Name) => name;
        serialize_unit_variant(name: Name, index: u32, _variant: Name) => (name, index);
    }

    branches! {
        SerializeSeq serialize_seq(_: Option<usize>) => "sequence";
        SerializeMap serialize_map(_: Option<usize>) => "map";
        SerializeTuple serialize_tuple(_: usize) => "tuple";
        SerializeStruct serialize_struct(name: Name, _: usize) => name;
        SerializeTupleStruct serialize_tuple_struct(name: Name, _: usize) => name;
        SerializeTupleVariant serialize_tuple_variant(name: Name, index: u32, _: Name, _: usize)
            => (name, index);
        SerializeStructVariant serialize_struct_variant(name: Name, index: u32, _: Name, _: usize)
            => (name, index);
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<(), Error> {
        value.serialize(self.add("some", ())?)
    }

    fn serialize_newtype_struct<T>(self, name: Name, value: &T) -> Result<(), Error>
    where
        T: Serialize + ?Sized,
    {
        value.serialize(self.add(name, ())?)
    }

    fn serialize_newtype_variant<T>(self, name: Name, at: u32, _: Name, v: &T) -> Result<(), Error>
    where
        T: Serialize + ?Sized,
    {
        v.serialize(self.add((name, at), ())?)
    }
}

/// Implements serde's traits for the members of a branch. Each method gives its member's path.
macro_rules! members {
    ($($compound:ident { $($method:ident($node:ident $(, $name:ident)?) $path:block)+ })*) => {$(
        impl ser::$compound for Node<'_> {
            type Ok = ();
            type Error = Error;

            $(#[inline]
            fn $method<T>(&mut self, $($name: Name,)? value: &T) -> Result<(), Error>
            where
                T: Serialize + ?Sized,
            {
                let $node = self;
                let path = $path;
                value.serialize(Node { sums: $node.sums, path, field: $node.field })
            })+

            fn end(self) -> Result<(), Error> {
                Ok(())
            }
        }
    )*};
}

members! {
    SerializeSeq { serialize_element(node) { node.path } }
    SerializeMap { serialize_key(node) { node.path } serialize_value(node) { node.hash(0) } }
    SerializeTuple { serialize_element(node) { node.next_position() } }
    SerializeTupleStruct { serialize_field(node) { node.next_position() } }
    SerializeTupleVariant { serialize_field(node) { node.next_position() } }
    SerializeStruct { serialize_field(node, name) { node.enter_field(name) } }
    SerializeStructVariant { serialize_field(node, name) { node.enter_field(name) } }
}
