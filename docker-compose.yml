# Three ZooKeepers, three brokers and the console. Clients on the host use 127.0.0.1:9092, 9093 and
# 9094; clients in this network use broker-1:19092 and so on. docs/containers.md has the rest.
# `--profile monitoring` adds Prometheus and Grafana.

x-base-images: &base-images
  RUST_IMAGE: ${RUST_IMAGE:-rust:1.95-bookworm}
  BASE_IMAGE: ${BASE_IMAGE:-debian:bookworm-slim}

x-service: &service
  restart: unless-stopped
  # They look up only each other. Docker would ask the host's resolver for one that is down.
  dns: 127.0.0.1

x-zookeeper: &zookeeper
  <<: *service
  build: { context: ., target: zookeeper, args: *base-images }
  init: true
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
  <<: *service
  build: &zurau { context: ., target: broker, args: *base-images }
  stop_grace_period: 1m
  depends_on:
    zookeeper-1: { condition: service_healthy }
    zookeeper-2: { condition: service_healthy }
    zookeeper-3: { condition: service_healthy }

x-settings: &settings
  KAFKA_ZOOKEEPER_CONNECT: &ensemble zookeeper-1:2181,zookeeper-2:2181,zookeeper-3:2181
  KAFKA_ZOOKEEPER_CONNECTION_TIMEOUT_MS: 300000
  KAFKA_LISTENERS: INTERNAL://:19092,HOST://:9092
  KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,HOST:PLAINTEXT
  KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
  KAFKA_DEFAULT_REPLICATION_FACTOR: 3
  KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
  # The console reads each broker's decisions here, and Prometheus its metrics.
  KAFKA_ZURAU_HTTP_LISTENER: 0.0.0.0:9404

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
    environment:
      <<: *settings
      KAFKA_BROKER_ID: 1
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://broker-1:19092,HOST://127.0.0.1:${BROKER_1_PORT:-9092}
    ports: ["127.0.0.1:${BROKER_1_PORT:-9092}:9092"]
    volumes: ["broker-1:/data"]
  broker-2:
    <<: *broker
    environment:
      <<: *settings
      KAFKA_BROKER_ID: 2
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://broker-2:19092,HOST://127.0.0.1:${BROKER_2_PORT:-9093}
    ports: ["127.0.0.1:${BROKER_2_PORT:-9093}:9092"]
    volumes: ["broker-2:/data"]
  broker-3:
    <<: *broker
    environment:
      <<: *settings
      KAFKA_BROKER_ID: 3
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://broker-3:19092,HOST://127.0.0.1:${BROKER_3_PORT:-9094}
    ports: ["127.0.0.1:${BROKER_3_PORT:-9094}:9092"]
    volumes: ["broker-3:/data"]

  console:
    <<: *service
    build: *zurau
    depends_on: [broker-1, broker-2, broker-3]
    environment: { ZOOKEEPER: *ensemble, PASSWORD: "${CONSOLE_PASSWORD:-}" }
    ports: ["127.0.0.1:${CONSOLE_PORT:-8048}:8048"]
    # Other containers can reach it, so it has a password. Unless given one it prints its own.
    entrypoint:
      - sh
      - -c
      - |
        umask 077
        echo "$$PASSWORD" > /tmp/password
        [ -n "$$PASSWORD" ] || echo "password=$$(tee /tmp/password < /proc/sys/kernel/random/uuid)"
        exec zurau console --zookeeper "$$ZOOKEEPER" \
          --listen 0.0.0.0:8048 --password-file /tmp/password
    healthcheck:
      test: [CMD, curl, --silent, --fail, "http://127.0.0.1:8048/api/session"]

  prometheus:
    <<: *service
    profiles: [monitoring]
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v2.53.4}
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - ./config/prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./config/prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    <<: *service
    profiles: [monitoring]
    image: ${GRAFANA_IMAGE:-grafana/grafana:11.6.0}
    depends_on: [prometheus]
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    # Everybody may look, and there is no administrator whose default password could be guessed.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/zurau.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./config/grafana/datasources.yml:/etc/grafana/provisioning/datasources/zurau.yml:ro
      - ./config/grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/zurau.yml:ro
      - ./config/grafana/zurau.json:/etc/grafana/dashboards/zurau.json:ro

# The first two kinds belong together: a broker refuses data that ZooKeeper knows nothing of.
volumes:
  zookeeper-1:
  zookeeper-2:
  zookeeper-3:
  broker-1:
  broker-2:
  broker-3:
  prometheus:
