"""zurau beside, against and in place of Apache Kafka 2.4.1, found at KAFKA_HOME."""
