"""Each public function of these modules takes a `Side`, and is played to Kafka and to zurau."""
