"""The `configs` tools of Kafka 3.9 and of zurau print the same."""

from .java import Release, kafka_tool, needs

pytestmark = needs(Release.V3_9, "its tool reaches topics and users through the brokers")


def test_both_tools_print_the_same(new_cluster):
    cluster = new_cluster(size=1)
    topic = cluster.create_topic(config={"retention.ms": 5000})

    def kafkas(*flags):
        return kafka_tool("configs", "--bootstrap-server", cluster.bootstrap, *flags).stdout

    def ours(*flags):
        return cluster.tool("configs", *flags).stdout

    for setting in ["SCRAM-SHA-512=[iterations=8192,password=x]", "producer_byte_rate=10485760"]:
        change = ["--alter", "--user", "CN=ann lee", "--add-config", setting]
        assert kafkas(*change) == ours(*change)
    for entity in [["--entity-type", "users"], ["--topic", topic, "--all"]]:
        assert kafkas("--describe", *entity) == ours("--describe", *entity) != ""
