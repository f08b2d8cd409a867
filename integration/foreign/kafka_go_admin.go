// Administers a topic with kafka-go, which does not look for the controller itself.
//
// Usage: kafka_go_admin CONTROLLER TOPIC create|describe|delete
package main

import (
	"fmt"
	"os"
	"time"

	"github.com/segmentio/kafka-go"
)

func main() {
	controller, topic := must(kafka.Dial("tcp", os.Args[1])), os.Args[2]
	check(controller.SetDeadline(time.Now().Add(time.Minute)))
	switch os.Args[3] {
	case "create":
		retention := []kafka.ConfigEntry{{ConfigName: "retention.ms", ConfigValue: "9000"}}
		check(controller.CreateTopics(kafka.TopicConfig{
			Topic: topic, NumPartitions: 2, ReplicationFactor: 3, ConfigEntries: retention,
		}))
	case "describe":
		if partitions := must(controller.ReadPartitions(topic)); len(partitions) > 0 {
			fmt.Println(len(partitions), "partitions of", len(partitions[0].Replicas), "replicas")
		}
	case "delete":
		check(controller.DeleteTopics(topic))
	}
}
