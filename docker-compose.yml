# Runs Tocsin on a single host. See docs/deploying.md.
#   docker compose up --build --wait
name: tocsin

x-environment: &environment
  TOCSIN_ENV: ${TOCSIN_ENV:-production}
  TOCSIN_PUBLIC_URL: ${TOCSIN_PUBLIC_URL:-http://localhost:${HTTP_PORT:-8700}}
  TOCSIN_INTERNAL_URL: http://proxy:8700
  TOCSIN_KAFKA__BOOTSTRAP_SERVERS: kafka:9092
  TOCSIN_KAFKA__PARTITIONS: ${TOCSIN_KAFKA__PARTITIONS:-4}
  # Mailpit is the only address in this stack that providers and webhooks may connect to.
  TOCSIN_OUTBOUND__ALLOW: ${MAIL_NETWORK:-172.31.251}.2/32,${TOCSIN_OUTBOUND__ALLOW:-}
  TOCSIN_METRICS_PORT: 9464
  TOCSIN_LOG_LEVEL: ${TOCSIN_LOG_LEVEL:-info}
  # These are ignored if empty.
  TOCSIN_SECRET_KEY: ${TOCSIN_SECRET_KEY:-}
  TOCSIN_OLD_SECRET_KEYS: ${TOCSIN_OLD_SECRET_KEYS:-}
  TOCSIN_SENDERS_PAUSED: ${TOCSIN_SENDERS_PAUSED:-}
  TOCSIN_OUTBOUND__AWS_ROLE_TENANTS: ${TOCSIN_OUTBOUND__AWS_ROLE_TENANTS:-}
  OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}

x-hardened: &hardened
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-tocsin: &tocsin
  <<: *hardened
  image: tocsin:local
  pull_policy: never
  volumes: ["secrets:/secrets:ro"]

x-health: &health
  interval: 30s
  timeout: 10s
  start_period: 2m
  start_interval: 3s

x-service: &service
  <<: *tocsin
  restart: unless-stopped
  stop_grace_period: 40s
  ulimits: {nofile: 32768}
  depends_on:
    migrate: {condition: service_completed_successfully}
  healthcheck:
    <<: *health
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8700/readyz')"]

x-sender: &sender
  <<: *service
  environment:
    <<: *environment
    TOCSIN_DATABASE_URL: postgresql://tocsin_sender@postgres:5432/tocsin
    TOCSIN_SETTINGS_FILE: /secrets/sender.env
  networks:
    default: {aliases: [sender]}
    mail:

services:
  # Generates the secret key and the database passwords on the first start.
  secrets:
    image: postgres:18
    entrypoint: [sh, /etc/tocsin/secrets.sh, /secrets]
    network_mode: none
    volumes: ["secrets:/secrets", "./deploy/compose/secrets.sh:/etc/tocsin/secrets.sh:ro"]

  postgres:
    image: postgres:18
    restart: unless-stopped
    command:
      - postgres
      - --max_connections=300
      - --shared_buffers=256MB
      - --max_wal_size=2GB
      - --autovacuum_naptime=10s
      # Error details include row values, which may contain addresses or message content.
      - --log_error_verbosity=terse
    environment:
      POSTGRES_USER: tocsin
      POSTGRES_DB: tocsin
      POSTGRES_PASSWORD_FILE: /secrets/postgres
    shm_size: 256m
    volumes: ["postgres:/var/lib/postgresql", "secrets:/secrets:ro"]
    depends_on:
      secrets: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      # Check over TCP, because the temporary server used for initialization listens only on a Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tocsin]

  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://0.0.0.0:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      # After a crash, the broker cannot register again until its old session expires.
      KAFKA_BROKER_SESSION_TIMEOUT_MS: 4000
      KAFKA_BROKER_HEARTBEAT_INTERVAL_MS: 500
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 4
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      # The broker has no replica, so it must flush before each acknowledgement to survive a power failure.
      KAFKA_LOG_FLUSH_INTERVAL_MESSAGES: 1
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      <<: *health
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:9092"]
      timeout: 20s

  migrate:
    <<: *tocsin
    build: .
    pull_policy: build
    command: [migrate]
    environment:
      <<: *environment
      TOCSIN_DATABASE_URL: postgresql://tocsin@postgres:5432/tocsin
      TOCSIN_SETTINGS_FILE: /secrets/migrate.env
    depends_on:
      postgres: {condition: service_healthy}
      kafka: {condition: service_healthy}

  ingestion:
    <<: *service
    command: [serve, ingestion]
    environment:
      <<: *environment
      TOCSIN_DATABASE_URL: postgresql://tocsin_ingestion@postgres:5432/tocsin
      TOCSIN_SETTINGS_FILE: /secrets/ingestion.env

  policy:
    <<: *service
    command: [serve, policy]
    environment:
      <<: *environment
      TOCSIN_DATABASE_URL: postgresql://tocsin_policy@postgres:5432/tocsin
      TOCSIN_SETTINGS_FILE: /secrets/policy.env

  scheduler:
    <<: *service
    command: [serve, scheduler]
    environment:
      <<: *environment
      TOCSIN_DATABASE_URL: postgresql://tocsin_scheduler@postgres:5432/tocsin
      TOCSIN_SETTINGS_FILE: /secrets/scheduler.env

  renderer:
    <<: *service
    command: [serve, renderer]
    environment:
      <<: *environment
      TOCSIN_DATABASE_URL: postgresql://tocsin_renderer@postgres:5432/tocsin
      TOCSIN_SETTINGS_FILE: /secrets/renderer.env

  inbox:
    <<: *service
    command: [serve, inbox]
    environment:
      <<: *environment
      TOCSIN_DATABASE_URL: postgresql://tocsin_inbox@postgres:5432/tocsin
      TOCSIN_SETTINGS_FILE: /secrets/inbox.env

  ledger:
    <<: *service
    command: [serve, ledger]
    environment:
      <<: *environment
      TOCSIN_DATABASE_URL: postgresql://tocsin_ledger@postgres:5432/tocsin
      TOCSIN_SETTINGS_FILE: /secrets/ledger.env
      TOCSIN_AUDIT_RETENTION: ${TOCSIN_AUDIT_RETENTION:-}

  admin:
    <<: *service
    command: [serve, admin]
    environment:
      <<: *environment
      TOCSIN_DATABASE_URL: postgresql://tocsin_admin@postgres:5432/tocsin
      TOCSIN_SETTINGS_FILE: /secrets/admin.env
      TOCSIN_OIDC__ISSUER: ${TOCSIN_OIDC__ISSUER:-}
      TOCSIN_OIDC__CLIENT_ID: ${TOCSIN_OIDC__CLIENT_ID:-}
      TOCSIN_OIDC__CLIENT_SECRET: ${TOCSIN_OIDC__CLIENT_SECRET:-}
      TOCSIN_OIDC__SCOPES: ${TOCSIN_OIDC__SCOPES:-}
      TOCSIN_OIDC__GROUPS_CLAIM: ${TOCSIN_OIDC__GROUPS_CLAIM:-}

  # `make generate` updates the --channels lists from the channel registry.
  sender-email:
    <<: *sender
    command: [serve, sender, --channels, "email"]

  sender-mobile:
    <<: *sender
    command: [serve, sender, --channels, "sms,whatsapp,push,web_push"]

  sender-hooks:
    <<: *sender
    command: [serve, sender, --channels, "slack,teams,telegram,webhook,console"]

  proxy:
    <<: *hardened
    image: nginx:1.29-alpine
    restart: unless-stopped
    user: "101:101"
    entrypoint: [nginx, -p, /tmp, -c, /etc/tocsin/nginx.conf, -e, stderr]
    volumes: ["./deploy/compose/nginx.conf:/etc/tocsin/nginx.conf:ro"]
    ports: ["${HTTP_ADDRESS:-127.0.0.1}:${HTTP_PORT:-8700}:8700"]
    depends_on:
      admin: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8700/readyz"]

  mailpit:
    image: axllent/mailpit:v1.30.1
    restart: unless-stopped
    environment: {MP_DISABLE_VERSION_CHECK: "true"}
    ports: ["127.0.0.1:8025:8025"]
    networks:
      mail: {ipv4_address: "${MAIL_NETWORK:-172.31.251}.2"}
    healthcheck:
      <<: *health
      test: [CMD, /mailpit, readyz]

  jaeger:
    profiles: [observe]
    image: jaegertracing/jaeger:2.17.0
    command: ["--set=receivers.otlp.protocols.http.endpoint=0.0.0.0:4318"]
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    profiles: [observe]
    image: prom/prometheus:v3.2.1
    volumes:
      - ./deploy/compose/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/helm/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    profiles: [observe]
    image: grafana/grafana:12.1.0
    environment: {GF_AUTH_ANONYMOUS_ENABLED: "true", GF_AUTH_BASIC_ENABLED: "false", GF_AUTH_DISABLE_LOGIN_FORM: "true"}
    volumes:
      - ./deploy/compose/grafana-sources.yaml:/etc/grafana/provisioning/datasources/tocsin.yaml:ro
      - ./deploy/compose/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/tocsin.yaml:ro
      - ./deploy/helm/files/dashboard.json:/etc/grafana/dashboards/tocsin.json:ro
    ports: ["127.0.0.1:3000:3000"]

networks:
  mail:
    ipam:
      config:
        # Dynamic addresses come from the upper half of the subnet, so they cannot collide with Mailpit's.
        - subnet: ${MAIL_NETWORK:-172.31.251}.0/24
          ip_range: ${MAIL_NETWORK:-172.31.251}.128/25
          gateway: ${MAIL_NETWORK:-172.31.251}.1

volumes:
  secrets:
  postgres:
  kafka:
