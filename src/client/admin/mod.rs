//! The admin client.
