# UNTESTED: no Docker engine has built or run this file yet. From the project's root:
#   docker build -f packaging/Dockerfile -t leveret .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /built && strip /built/bin/*

FROM debian:bookworm-slim
# For shovels, federation and OAuth, which connect to others over TLS.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
RUN groupadd --system --gid 999 leveret \
    && useradd --system --uid 999 --gid 999 --home-dir /var/lib/leveret leveret \
    && install -d -o leveret -g leveret -m 0750 /var/lib/leveret
COPY --from=build /built/bin/ /usr/local/bin/
COPY packaging/container.toml /etc/leveret/leveret.toml
USER 999
# The broker and the admin commands, and so the health check, all read this file. Variables win over it.
ENV LEVERET_CONFIG=/etc/leveret/leveret.toml XDG_DATA_HOME=/var/lib
VOLUME /var/lib/leveret
# AMQP, the HTTP API with the console, metrics, and the other nodes of a cluster.
EXPOSE 5672 15672 15692 25672
HEALTHCHECK --interval=5s --timeout=15s --start-period=5m CMD ["leveret", "ping"]
ENTRYPOINT ["leveret"]
