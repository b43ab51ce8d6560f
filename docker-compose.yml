# Six nodes in three zones, at http://127.0.0.1:7001 to 7006, and for Memcached at 11211 to 11216. See docs/operating/deploy.md.
name: kvstore

x-settings: &settings
  KVSTORE_JOIN: nodes:7001
  KVSTORE_EXPECT: "6"
  KVSTORE_MEMCACHED_LISTEN: 0.0.0.0:11211
  KVSTORE_SECRET_FILE: /secrets/cluster
  # Data needs no token here. Before you publish a port beyond 127.0.0.1, use KVSTORE_TOKENS_FILE instead.
  KVSTORE_ALLOW_ANONYMOUS: "true"
  # Or a web page could reach the data by pointing its own name at 127.0.0.1. Add the names that clients use.
  KVSTORE_ALLOW_HOST: localhost

x-confined: &confined
  image: ${COMPOSE_PROJECT_NAME:-kvstore}-node
  pull_policy: never # The `secret` service builds the image, once for all.
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

x-node: &node
  <<: *confined
  restart: unless-stopped
  networks:
    default: {aliases: [nodes]} # One name for all of them.
  stop_grace_period: 90s # Above the longest --drain, which is 60 s, and the seconds that follow it.
  # Founders become ready together, so none may wait for another's health check.
  depends_on:
    secret: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:7001/readyz')"]
    interval: 10s
    timeout: 5s
    start_period: 30s

services:
  # Generates the cluster secret on the first start, and exits.
  secret:
    <<: *confined
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args: [BASE_IMAGE]
    network_mode: none
    entrypoint: [sh, -ec]
    command:
      - |
        umask 077
        test -s /secrets/cluster || python -c 'import secrets; print(secrets.token_hex())' > /secrets/cluster
        sync /secrets/cluster
    volumes: ["secrets:/secrets"]

  n1:
    <<: *node
    environment: {<<: *settings, KVSTORE_NAME: n1, KVSTORE_ZONE: a, KVSTORE_ADVERTISE: "n1:7001"}
    ports: ["127.0.0.1:${N1_PORT:-7001}:7001", "127.0.0.1:${N1_MEMCACHED_PORT:-11211}:11211"]
    volumes: ["n1:/data", "secrets:/secrets:ro"]

  n2:
    <<: *node
    environment: {<<: *settings, KVSTORE_NAME: n2, KVSTORE_ZONE: b, KVSTORE_ADVERTISE: "n2:7001"}
    ports: ["127.0.0.1:${N2_PORT:-7002}:7001", "127.0.0.1:${N2_MEMCACHED_PORT:-11212}:11211"]
    volumes: ["n2:/data", "secrets:/secrets:ro"]

  n3:
    <<: *node
    environment: {<<: *settings, KVSTORE_NAME: n3, KVSTORE_ZONE: c, KVSTORE_ADVERTISE: "n3:7001"}
    ports: ["127.0.0.1:${N3_PORT:-7003}:7001", "127.0.0.1:${N3_MEMCACHED_PORT:-11213}:11211"]
    volumes: ["n3:/data", "secrets:/secrets:ro"]

  n4:
    <<: *node
    environment: {<<: *settings, KVSTORE_NAME: n4, KVSTORE_ZONE: a, KVSTORE_ADVERTISE: "n4:7001"}
    ports: ["127.0.0.1:${N4_PORT:-7004}:7001", "127.0.0.1:${N4_MEMCACHED_PORT:-11214}:11211"]
    volumes: ["n4:/data", "secrets:/secrets:ro"]

  n5:
    <<: *node
    environment: {<<: *settings, KVSTORE_NAME: n5, KVSTORE_ZONE: b, KVSTORE_ADVERTISE: "n5:7001"}
    ports: ["127.0.0.1:${N5_PORT:-7005}:7001", "127.0.0.1:${N5_MEMCACHED_PORT:-11215}:11211"]
    volumes: ["n5:/data", "secrets:/secrets:ro"]

  n6:
    <<: *node
    environment: {<<: *settings, KVSTORE_NAME: n6, KVSTORE_ZONE: c, KVSTORE_ADVERTISE: "n6:7001"}
    ports: ["127.0.0.1:${N6_PORT:-7006}:7001", "127.0.0.1:${N6_MEMCACHED_PORT:-11216}:11211"]
    volumes: ["n6:/data", "secrets:/secrets:ro"]

  # Joins with `docker compose up -d n7`.
  n7:
    <<: *node
    profiles: [extra]
    environment: {<<: *settings, KVSTORE_NAME: n7, KVSTORE_ZONE: a, KVSTORE_ADVERTISE: "n7:7001"}
    ports: ["127.0.0.1:${N7_PORT:-7007}:7001", "127.0.0.1:${N7_MEMCACHED_PORT:-11217}:11211"]
    volumes: ["n7:/data", "secrets:/secrets:ro"]

volumes:
  secrets:
  n1:
  n2:
  n3:
  n4:
  n5:
  n6:
  n7:
