// Writes records with kafka-go, reads them back through a group, and prints what it read.
//
// Usage: kafka_go BROKERS TOPIC CODEC
package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/gzip"
	"github.com/segmentio/kafka-go/lz4"
	"github.com/segmentio/kafka-go/snappy"
)

var codecs = map[string]kafka.CompressionCodec{
	"gzip":   gzip.NewCompressionCodec(),
	"snappy": snappy.NewCompressionCodec(),
	"lz4":    lz4.NewCompressionCodec(),
}

func main() {
	brokers, topic, forever := strings.Split(os.Args[1], ","), os.Args[2], context.Background()
	writer := kafka.NewWriter(kafka.WriterConfig{
		Brokers: brokers, Topic: topic, BatchSize: records, CompressionCodec: codecs[os.Args[3]],
	})
	var messages []kafka.Message
	for n := 0; n < records; n++ {
		messages = append(messages, kafka.Message{Value: []byte(fmt.Sprint("value-", n))})
	}
	check(writer.WriteMessages(forever, messages...))
	check(writer.Close())

	reader := kafka.NewReader(kafka.ReaderConfig{
		Brokers: brokers, Topic: topic, GroupID: topic,
		MinBytes: 1, MaxBytes: 1 << 20, MaxWait: time.Second,
	})
	for n := 0; n < records; n++ {
		message := must(reader.ReadMessage(forever))
		fmt.Println(message.Offset, string(message.Value))
	}
	check(reader.Close())
}
