# A cluster of three nodes on one host. UNTESTED: `docker compose config` accepts this file, but no Docker engine has run it.
#   export LEVERET_CLUSTER_SECRET=$(openssl rand -hex 32) LEVERET_DEFAULT_PASS=change-me
#   docker compose -f packaging/compose.yaml up --build --wait

name: leveret

x-node: &node
  image: leveret
  # The image is the one that node a builds, and none of that name from a registry.
  pull_policy: never
  restart: unless-stopped
  stop_grace_period: 1m

x-settings: &settings
  LEVERET_PEERS: a=a:25672,b=b:25672,c=c:25672
  LEVERET_PEER_LISTEN: 0.0.0.0:25672
  LEVERET_CLUSTER_SECRET: ${LEVERET_CLUSTER_SECRET:?make one with openssl rand -hex 32}
  LEVERET_DEFAULT_USER: ${LEVERET_DEFAULT_USER:-admin}
  LEVERET_DEFAULT_PASS: ${LEVERET_DEFAULT_PASS:?choose a password for the first user}
  # The three share one machine's memory.
  LEVERET_MEMORY_LIMIT: 20%

# No node may wait for another to be healthy, since at the first start none is ready until all run.
services:
  a:
    <<: *node
    build:
      context: ..
      dockerfile: packaging/Dockerfile
    environment:
      <<: *settings
      LEVERET_NODE: a
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:15672:15672"]
    volumes: ["a:/var/lib/leveret"]
  b:
    <<: *node
    environment:
      <<: *settings
      LEVERET_NODE: b
    ports: ["127.0.0.1:5673:5672", "127.0.0.1:15673:15672"]
    volumes: ["b:/var/lib/leveret"]
  c:
    <<: *node
    environment:
      <<: *settings
      LEVERET_NODE: c
    ports: ["127.0.0.1:5674:5672", "127.0.0.1:15674:15672"]
    volumes: ["c:/var/lib/leveret"]

volumes:
  a:
  b:
  c:
