//! Tells whether an encoded value reads back as it was, and why not, without quoting it.

use std::any::type_name;
use std::mem::discriminant;

use serde::Serialize;

use super::fingerprint::Fingerprint;
use crate::error::BoxError;

/// Copies in a row that must be alike to show that a type always serialises the same way. Those of
/// a two-element `HashSet` that is written as one string are alike half the time.
const COPIES: usize = 16;

const USUAL_CAUSES: &str = "look for `Some(None)`, `Some(())`, NaN in JSON, a field that is not \
    deserialised, or an untagged variant that fits an earlier one";

/// serde's messages that hold only names from the type.
const QUOTE_NO_VALUE: [&str; 7] = [
    "missing field `",
    "duplicate field `",
    "data did not match any variant of untagged enum",
    "u128 is not supported",
    "i128 is not supported",
    "the value is nested too deeply",
    "recursion limit exceeded",
];

pub(super) fn check<V: Serialize>(
    value: &V,
    decode: impl Fn() -> Result<V, BoxError>,
) -> Result<(), BoxError> {
    let copy = decode().map_err(unreadable)?;
    // serde does not name an untagged variant. A `Cow` is the same value in either of its two.
    if discriminant(value) != discriminant(&copy)
        && !type_name::<V>().starts_with("alloc::borrow::Cow")
    {
        return Err(format!("it reads back as another variant; {USUAL_CAUSES}").into());
    }
    let (written, read) = (Fingerprint::of(value), Fingerprint::of(&copy));
    // Output that holds a nonce, the time or a hash order can be judged only by its shape.
    let varies = || (0..COPIES).any(|_| decode().is_ok_and(|it| Fingerprint::of(&it) != read));
    if written == read || (written.has_shape_of(&read) && varies()) {
        return Ok(());
    }
    let field = Fingerprint::changed_field(value, &copy);
    let part = field.map_or("it".to_owned(), |name| format!("the field `{name}`"));
    Err(format!("{part} reads back changed; {USUAL_CAUSES}").into())
}

/// Keeps as much of a decoder's error as is sure not to quote the value.
pub(super) fn unreadable(error: BoxError) -> BoxError {
    let message = error.to_string();
    let is_mismatch =
        message.starts_with("invalid type: ") || message.starts_with("invalid value: ");
    let cause = match message.rsplit_once(", expected ") {
        Some((_, expected)) if is_mismatch => format!("expected {expected}"),
        _ if QUOTE_NO_VALUE.iter().any(|start| message.starts_with(start)) => message,
        _ => "its error is left out, since it may quote the value".to_owned(),
    };
    format!("the codec cannot read back what it wrote: {cause}").into()
}
