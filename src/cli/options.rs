//! The flags that tools share.
