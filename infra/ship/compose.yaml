# hawser-ship.sh runs this. All three share the machine's network, and listen only on loopback.
x-container: &container
  pull_policy: never
  restart: unless-stopped
  network_mode: host
  read_only: true
  tmpfs: ["/tmp:exec"]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  stop_grace_period: 1m
  logging: {driver: json-file, options: {max-size: 10m}}

services:
  kafka:
    <<: *container
    image: ${HAWSER_CDC_IMAGE:?}
    command: [kafka]
    environment:
      HAWSER_KAFKA_PORT: ${HAWSER_KAFKA_PORT:?}
      HAWSER_CONTROLLER_PORT: ${HAWSER_CONTROLLER_PORT:?}
    volumes: ["./data/kafka:/var/lib/hawser"]
    mem_limit: ${KAFKA_MEMORY:-768m}
    cpus: ${KAFKA_CPUS:-1}

  capture:
    <<: *container
    image: ${HAWSER_CDC_IMAGE:?}
    command: [capture]
    environment:
      HAWSER_KAFKA_PORT: ${HAWSER_KAFKA_PORT:?}
      HAWSER_CONNECT_PORT: ${HAWSER_CONNECT_PORT:?}
      HAWSER_MYSQL_HOST: ${HAWSER_MYSQL_HOST:?}
      HAWSER_MYSQL_PORT: ${HAWSER_MYSQL_PORT:?}
      HAWSER_CAPTURE_PASSWORD: ${HAWSER_CAPTURE_PASSWORD:?fill it in}
      HAWSER_DATABASES: ${HAWSER_DATABASES:?}
      HAWSER_MYSQL_USER: ${HAWSER_MYSQL_USER:-}
      HAWSER_SERVER_ID: ${HAWSER_SERVER_ID:-}
    volumes: ["./data/capture:/var/lib/hawser"]
    mem_limit: ${CAPTURE_MEMORY:-1536m}
    cpus: ${CAPTURE_CPUS:-1}

  client:
    <<: *container
    image: ${HAWSER_SHIP_IMAGE:?}
    env_file: [settings.env]
    environment:
      HAWSER_GATEWAY_URL: ${HAWSER_GATEWAY_URL:?}
      HAWSER_MYSQL_DSN: ${HAWSER_MYSQL_DSN:-mysql://hawser@${HAWSER_MYSQL_HOST}:${HAWSER_MYSQL_PORT}}
      HAWSER_MYSQL_PASSWORD: ${HAWSER_MYSQL_PASSWORD:?fill it in}
      HAWSER_KAFKA: 127.0.0.1:${HAWSER_KAFKA_PORT}
      HAWSER_CAPTURE_URL: http://127.0.0.1:${HAWSER_CONNECT_PORT}
      HAWSER_CA_FILE: ${HAWSER_CA_FILE:-}
      HAWSER_KAFKA_DIR: /var/lib/kafka
    volumes: ["./data/client:/var/lib/hawser", "./data/kafka:/var/lib/kafka:ro", "./tls:/etc/hawser:ro"]
    mem_limit: ${CLIENT_MEMORY:-512m}
    cpus: ${CLIENT_CPUS:-1}
