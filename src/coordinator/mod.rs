//! What the two coordinators share.

pub mod fields;
mod names;

pub use fields::Unreadable;
pub(crate) use names::name_type;
pub use names::partition_for;

/// A record of an internal topic. One without a value is a tombstone.
pub trait InternalRecord: Sized {
    fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Self, Unreadable>;

    fn key(&self) -> Vec<u8>;

    fn value(&self) -> Option<Vec<u8>>;
}
