//! The names that clients choose, and which partition of an internal topic each belongs to.

/// Defines a string newtype that is cheap to clone, and prints and serialises as the bare text.
macro_rules! name_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
        pub struct $name(std::sync::Arc<str>);

        impl $name {
            pub fn new(name: &str) -> Self {
                Self(name.into())
            }
        }

        impl std::ops::Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }

        /// Quoted and escaped, so that a client's name cannot break a line of the log.
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}
pub(crate) use name_type;

/// The partition that holds a group or transactional id, by Java's `String.hashCode`.
pub fn partition_for(name: &str, partitions: i32) -> i32 {
    let step = |hash: i32, unit: u16| hash.wrapping_mul(31).wrapping_add(unit.into());
    let hash = name.encode_utf16().fold(0, step);
    hash.checked_abs().unwrap_or(0) % partitions
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lie_where_a_java_broker_put_them() {
        let found = ["java-group", "txn-group", "txn-a", "txn-b", "txn-c"];
        assert_eq!(found.map(|name| partition_for(name, 5)), [0, 4, 3, 4, 0]);
    }

    #[test]
    fn the_hash_counts_utf_16_units() {
        assert_eq!(partition_for("😀", i32::MAX), 0xd83d * 31 + 0xde00);
    }

    #[test]
    fn the_hash_without_an_absolute_value_goes_to_the_first_partition() {
        assert_eq!(partition_for("polygenelubricants", 50), 0);
    }
}
