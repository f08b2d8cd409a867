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
ENV CLASSPATH=/usr/share/java/zookeeper.jar:/usr/share/java/slf4j-simple.jar

FROM ${RUST_IMAGE} AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY config config
COPY integration/bench integration/bench
COPY zk zk
COPY src src
RUN cargo build --release --locked && mv target/release/zurau / && rm -r target

FROM ${BASE_IMAGE} AS broker
RUN useradd --system --user-group zurau && install -d -o zurau -g zurau /data
COPY --from=build /zurau /usr/local/bin/zurau
COPY config/server.properties /etc/zurau/server.properties
USER zurau
VOLUME /data
EXPOSE 9092
ENTRYPOINT ["zurau"]
CMD ["server", "/etc/zurau/server.properties", "--override", "log.dirs=/data"]
