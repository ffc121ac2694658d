# UNTESTED: no Docker engine has built or run this file yet. From the project's root:
#   docker build -f packaging/Dockerfile -t leveret .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /built && strip /built/bin/*

FROM debian:bookworm-slim
RUN useradd --system --uid 999 --user-group --home-dir /var/lib/leveret leveret \
    && install -d -o leveret -g leveret -m 0750 /var/lib/leveret
COPY --from=build /built/bin/ /usr/local/bin/
USER 999
ENV XDG_DATA_HOME=/var/lib
VOLUME /var/lib/leveret
EXPOSE 5672 15672
ENTRYPOINT ["leveret"]
CMD ["--amqp", "0.0.0.0:5672"]
