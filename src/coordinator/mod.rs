//! What the two coordinators share.
