//! Settings: one table of names, types and defaults, and the values in force.
