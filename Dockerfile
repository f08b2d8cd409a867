# Two images: `zookeeper`, and `broker` (the default), whose entry point is the zurau binary.

ARG RUST_IMAGE=rust:1.95-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BASE_IMAGE} AS zookeeper
RUN apt-get update \
    && apt-get install --yes --no-install-recommends zookeeper \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o zookeeper -g zookeeper /data
USER zookeeper
VOLUME /data
EXPOSE 2181
ENV CLASSPATH=/usr/share/java/zookeeper.jar:/usr/share/java/slf4j-simple.jar:/usr/share/java/netty-codec.jar
# A server names its mode only while it is part of a quorum.
HEALTHCHECK --interval=5s --start-period=2m \
    CMD ["bash", "-c", "exec 3<>/dev/tcp/127.0.0.1/2181 && echo srvr >&3 && grep Mode: <&3"]

FROM ${RUST_IMAGE} AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY config config
COPY zk zk
COPY src src
RUN cargo build --release --locked && mv target/release/zurau / && rm -r target

FROM ${BASE_IMAGE} AS broker
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl libssl3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system --uid 999 --user-group zurau \
    && install -d -o zurau -g zurau /data \
    && install -D -m 644 /dev/null /etc/zurau/server.properties
COPY --from=build /zurau /usr/local/bin/zurau
USER 999
VOLUME /data
EXPOSE 9092
ENV ZURAU_DEFAULT_LOG_DIRS=/data KAFKA_ZURAU_HTTP_LISTENER=127.0.0.1:9404
HEALTHCHECK --interval=5s --start-period=5m \
    CMD curl --silent --fail-with-body "http://127.0.0.1:${KAFKA_ZURAU_HTTP_LISTENER##*:}/ready"
ENTRYPOINT ["zurau"]
CMD ["server", "/etc/zurau/server.properties", "--from-environment"]
