# Three ZooKeepers and three brokers. Clients on the host use 127.0.0.1:9092, 9093 and 9094;
# clients in this network use broker-1:19092 and so on. docs/demo.md has the rest.

x-base-images: &base-images
  RUST_IMAGE: ${RUST_IMAGE:-rust:1.95-bookworm}
  BASE_IMAGE: ${BASE_IMAGE:-debian:bookworm-slim}

x-zookeeper: &zookeeper
  build: { context: ., target: zookeeper, args: *base-images }
  init: true
  restart: unless-stopped
  command:
    - sh
    - -c
    - |
      echo "$$ID" > /data/myid
      cat > /data/zoo.cfg <<END
      dataDir=/data
      clientPort=2181
      tickTime=1000
      initLimit=10
      syncLimit=5
      admin.enableServer=false
      autopurge.purgeInterval=1
      quorumListenOnAllIPs=true
      server.1=zookeeper-1:2888:3888
      server.2=zookeeper-2:2888:3888
      server.3=zookeeper-3:2888:3888
      END
      exec java -Xmx512m org.apache.zookeeper.server.quorum.QuorumPeerMain /data/zoo.cfg

x-broker: &broker
  build: { context: ., target: broker, args: *base-images }
  restart: unless-stopped
  stop_grace_period: 1m
  depends_on: [zookeeper-1, zookeeper-2, zookeeper-3]
  entrypoint:
    - sh
    - -c
    - >-
      exec zurau server /etc/zurau/server.properties
      --override broker.id=$$ID
      --override log.dirs=/data
      --override zookeeper.connect=zookeeper-1:2181,zookeeper-2:2181,zookeeper-3:2181
      --override listeners=INTERNAL://:19092,HOST://:9092
      --override advertised.listeners=INTERNAL://broker-$$ID:19092,HOST://127.0.0.1:$$PORT
      --override listener.security.protocol.map=INTERNAL:PLAINTEXT,HOST:PLAINTEXT
      --override inter.broker.listener.name=INTERNAL
      --override default.replication.factor=3
      --override offsets.topic.replication.factor=3
      --override transaction.state.log.replication.factor=3
      --override transaction.state.log.min.isr=2

services:
  zookeeper-1:
    <<: *zookeeper
    environment: { ID: 1 }
    ports: ["127.0.0.1:${ZOOKEEPER_1_PORT:-2181}:2181"]
    volumes: ["zookeeper-1:/data"]
  zookeeper-2:
    <<: *zookeeper
    environment: { ID: 2 }
    ports: ["127.0.0.1:${ZOOKEEPER_2_PORT:-2182}:2181"]
    volumes: ["zookeeper-2:/data"]
  zookeeper-3:
    <<: *zookeeper
    environment: { ID: 3 }
    ports: ["127.0.0.1:${ZOOKEEPER_3_PORT:-2183}:2181"]
    volumes: ["zookeeper-3:/data"]

  broker-1:
    <<: *broker
    environment: { ID: 1, PORT: "${BROKER_1_PORT:-9092}" }
    ports: ["127.0.0.1:${BROKER_1_PORT:-9092}:9092"]
    volumes: ["broker-1:/data"]
  broker-2:
    <<: *broker
    environment: { ID: 2, PORT: "${BROKER_2_PORT:-9093}" }
    ports: ["127.0.0.1:${BROKER_2_PORT:-9093}:9092"]
    volumes: ["broker-2:/data"]
  broker-3:
    <<: *broker
    environment: { ID: 3, PORT: "${BROKER_3_PORT:-9094}" }
    ports: ["127.0.0.1:${BROKER_3_PORT:-9094}:9092"]
    volumes: ["broker-3:/data"]

# The two kinds belong together: a broker refuses data that ZooKeeper knows nothing of.
volumes:
  zookeeper-1:
  zookeeper-2:
  zookeeper-3:
  broker-1:
  broker-2:
  broker-3:
