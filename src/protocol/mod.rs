//! The wire: framing, versions, the shape guard and error codes.
