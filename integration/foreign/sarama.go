// Writes records with sarama, reads them back through a group, and prints what it read.
//
// Usage: sarama BROKERS TOPIC KAFKA_VERSION CODEC_NUMBER
package main

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/Shopify/sarama"
)

type printer struct{ done context.CancelFunc }

func (printer) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (printer) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (p printer) ConsumeClaim(
	session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim,
) error {
	for message := range claim.Messages() {
		fmt.Println(message.Offset, string(message.Value))
		session.MarkMessage(message, "")
		if message.Offset == records-1 {
			p.done()
		}
	}
	return nil
}

func main() {
	brokers, topic := strings.Split(os.Args[1], ","), os.Args[2]
	config := sarama.NewConfig()
	config.Version = must(sarama.ParseKafkaVersion(os.Args[3]))
	config.Producer.Compression = sarama.CompressionCodec(must(strconv.Atoi(os.Args[4])))
	config.Producer.RequiredAcks = sarama.WaitForAll
	config.Producer.Return.Successes = true
	config.Producer.Idempotent = config.Version.IsAtLeast(sarama.V0_11_0_0)
	config.Net.MaxOpenRequests = 1
	config.Consumer.Offsets.Initial = sarama.OffsetOldest

	producer := must(sarama.NewSyncProducer(brokers, config))
	for n := 0; n < records; n++ {
		value := sarama.StringEncoder(fmt.Sprint("value-", n))
		_, _, err := producer.SendMessage(&sarama.ProducerMessage{Topic: topic, Value: value})
		check(err)
	}
	check(producer.Close())

	group := must(sarama.NewConsumerGroup(brokers, topic, config))
	reading, done := context.WithCancel(context.Background())
	check(group.Consume(reading, []string{topic}, printer{done}))
	check(group.Close())
}
