//! A cluster as a client sees it.
