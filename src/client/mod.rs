//! Kafka clients, for brokers and tools alike.
