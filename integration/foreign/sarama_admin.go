// Administers a topic with sarama.
//
// Usage: sarama_admin BROKER TOPIC create|describe|alter|delete
package main

import (
	"fmt"
	"os"

	"github.com/Shopify/sarama"
)

func retention(milliseconds string) map[string]*string {
	return map[string]*string{"retention.ms": &milliseconds}
}

func main() {
	config := sarama.NewConfig()
	config.Version = sarama.MaxVersion
	admin, topic := must(sarama.NewClusterAdmin(os.Args[1:2], config)), os.Args[2]
	switch os.Args[3] {
	case "create":
		detail := sarama.TopicDetail{
			NumPartitions: 2, ReplicationFactor: 3, ConfigEntries: retention("9000"),
		}
		check(admin.CreateTopic(topic, &detail, false))
	case "describe":
		detail := must(admin.ListTopics())[topic]
		fmt.Println(detail.NumPartitions, "partitions of", detail.ReplicationFactor, "replicas")
	case "alter":
		check(admin.CreatePartitions(topic, 3, nil, false))
		check(admin.AlterConfig(sarama.TopicResource, topic, retention("7000"), false))
	case "delete":
		check(admin.DeleteTopic(topic))
	}
}
