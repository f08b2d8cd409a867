//! Partitions on disk, in Kafka's files, names and bytes.
