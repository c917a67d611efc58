# The whole shore on one machine, beside its business MySQL. See docs/installing.md.
name: hawser-shore

x-ours: &ours
  restart: unless-stopped
  network_mode: host
  read_only: true
  tmpfs: ["/tmp:exec"]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  stop_grace_period: 1m
  logging: &logging {driver: json-file, options: {max-size: 50m}}

x-settings: &settings
  HAWSER_MYSQL_DSN: ${HAWSER_MYSQL_DSN:-mysql://hawser@${HAWSER_MYSQL_HOST}:${HAWSER_MYSQL_PORT}}
  HAWSER_MYSQL_PASSWORD: ${HAWSER_MYSQL_PASSWORD:?fill it in}
  HAWSER_POSTGRES_DSN: postgresql://hawser:${POSTGRES_HAWSER_PASSWORD:?fill it in}@127.0.0.1:${POSTGRES_PORT:?}/hawser
  HAWSER_EVIDENCE_KEY: ${HAWSER_EVIDENCE_KEY:?fill it in}
  HAWSER_KAFKA: 127.0.0.1:${HAWSER_KAFKA_PORT:?}
  HAWSER_CAPTURE_URL: http://127.0.0.1:${HAWSER_CONNECT_PORT:?}
  HAWSER_TEMPORAL_ADDRESS: 127.0.0.1:${TEMPORAL_PORT:?}
  HAWSER_TEMPORAL_UI_URL: ${HAWSER_TEMPORAL_UI_URL:-http://127.0.0.1:${TEMPORAL_UI_PORT}}
  HAWSER_TLS_CERT_FILE: /etc/hawser/tls/tls.crt
  HAWSER_TLS_KEY_FILE: /etc/hawser/tls/tls.key
  HAWSER_GATEWAY_PORT: ${HAWSER_GATEWAY_PORT:?}
  HAWSER_API_PORT: ${HAWSER_API_PORT:?}

x-role: &role
  <<: *ours
  image: ${HAWSER_SHORE_IMAGE:?add the lines of dist/images.env}
  # Settings other than those above, such as HAWSER_WEBHOOK_URL.
  env_file: [{path: hawser.env, required: false}]
  volumes: ["./tls:/etc/hawser/tls:ro"]
  mem_limit: 1g
  depends_on: {init: {condition: service_completed_successfully}}

services:
  gateway:
    <<: *role
    command: [serve, gateway]
    environment: {<<: *settings, HAWSER_HEALTH_PORT: "${GATEWAY_HEALTH_PORT:?}"}

  api:
    <<: *role
    command: [serve, api]
    environment: {<<: *settings, HAWSER_HEALTH_PORT: "${API_HEALTH_PORT:?}"}

  worker:
    <<: *role
    command: [serve, worker]
    environment: {<<: *settings, HAWSER_HEALTH_PORT: "${WORKER_HEALTH_PORT:?}", HAWSER_LISTEN_HOST: 127.0.0.1}
    # For temporary files only, while rules with `follows` have a backlog.
    volumes: ["./tls:/etc/hawser/tls:ro", "worker:/var/lib/hawser"]

  init:
    <<: *role
    command: [shore, init, --no-token]
    restart: "no"
    healthcheck: {disable: true}
    environment:
      <<: *settings
      HAWSER_POSTGRES_OWNER_DSN: postgresql://hawser_owner:${POSTGRES_OWNER_PASSWORD:?fill it in}@127.0.0.1:${POSTGRES_PORT}/hawser
    depends_on: {temporal: {condition: service_healthy}}

  kafka:
    <<: *ours
    image: ${HAWSER_CDC_IMAGE:?add the lines of dist/images.env}
    command: [kafka]
    environment:
      HAWSER_KAFKA_PORT: ${HAWSER_KAFKA_PORT}
      HAWSER_CONTROLLER_PORT: ${HAWSER_CONTROLLER_PORT:?}
    volumes: ["kafka:/var/lib/hawser"]
    mem_limit: 1g

  capture:
    <<: *ours
    image: ${HAWSER_CDC_IMAGE}
    command: [capture]
    environment:
      HAWSER_KAFKA_PORT: ${HAWSER_KAFKA_PORT}
      HAWSER_CONNECT_PORT: ${HAWSER_CONNECT_PORT}
      HAWSER_MYSQL_HOST: ${HAWSER_MYSQL_HOST:?}
      HAWSER_MYSQL_PORT: ${HAWSER_MYSQL_PORT:?}
      HAWSER_CAPTURE_PASSWORD: ${HAWSER_CAPTURE_PASSWORD:?fill it in}
      HAWSER_DATABASES: ${HAWSER_DATABASES:?}
      HAWSER_MYSQL_USER: ${HAWSER_MYSQL_USER:-}
      HAWSER_SERVER_ID: ${HAWSER_SERVER_ID:-}
    volumes: ["capture:/var/lib/hawser"]
    mem_limit: 2g

  postgres:
    image: postgres:17.6-alpine@sha256:ef257d85f76e48da1c64832459b59fcaba1a4dac97bf5d7450c77753542eee94
    command: [postgres, --max_connections=200]
    restart: unless-stopped
    logging: *logging
    shm_size: 256m
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_ADMIN_PASSWORD:?fill it in}
      POSTGRES_OWNER_PASSWORD: ${POSTGRES_OWNER_PASSWORD}
      POSTGRES_HAWSER_PASSWORD: ${POSTGRES_HAWSER_PASSWORD}
      POSTGRES_TEMPORAL_PASSWORD: ${POSTGRES_TEMPORAL_PASSWORD:?fill it in}
    ports: ["127.0.0.1:${POSTGRES_PORT}:5432"]
    volumes: ["postgres:/var/lib/postgresql/data", "./postgres.sql:/docker-entrypoint-initdb.d/hawser.sql:ro"]
    # The check uses TCP, on which PostgreSQL does not listen until postgres.sql has run.
    healthcheck: {test: [CMD, pg_isready, --host=127.0.0.1], interval: 5s, retries: 60}

  temporal:
    image: temporalio/auto-setup:1.29.1@sha256:5b3502a3b685f9eff1b925af90c57c9e3dbeccbef367cc28a2a9712c63379312
    restart: unless-stopped
    logging: *logging
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: ${POSTGRES_TEMPORAL_PASSWORD}
      SKIP_DB_CREATE: "true"
      SKIP_DEFAULT_NAMESPACE_CREATION: "true"
      SKIP_ADD_CUSTOM_SEARCH_ATTRIBUTES: "true"
    ports: ["127.0.0.1:${TEMPORAL_PORT}:7233"]
    healthcheck: {test: [CMD, temporal, operator, cluster, health, "--address=temporal:7233"], interval: 10s, retries: 30}
    depends_on: {postgres: {condition: service_healthy}}

  temporal-ui:
    image: temporalio/ui:2.34.0@sha256:cb17ea423d76a8a19a269d0bcd81fc12eee1f6365acd2a56b590dafb35696a95
    restart: unless-stopped
    logging: *logging
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_DEFAULT_NAMESPACE: hawser
      # Otherwise Temporal's UI could signal and end workflows, and bypass Hawser's audit trail.
      TEMPORAL_DISABLE_WRITE_ACTIONS: "true"
    ports: ["127.0.0.1:${TEMPORAL_UI_PORT}:8080"]
    depends_on: [temporal]

volumes:
  kafka:
  capture:
  postgres:
  worker:
