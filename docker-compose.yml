# The whole service on one machine. Only the two UIs are published, on 127.0.0.1.
# docs/compose.md explains it, and how to open it to other machines.
name: hpo

# `up` builds this image once, through `worker`, before it starts any service.
x-image: &image
  image: ${COMPOSE_PROJECT_NAME}-sweeps:cpu
  pull_policy: never
  init: true

# libpq reads the password from this file. `initialise` writes one into each role's own volume.
x-login: &login
  PGSERVICEFILE: /run/login/pg_service.conf
  PGSERVICE: hpo

x-stores: &stores
  <<: *login
  OPTUNA_STORAGE: postgresql://optuna@postgres:5432/optuna
  MLFLOW_TRACKING_URI: http://mlflow:5000
  HPO_MLFLOW_UI: http://127.0.0.1:${HPO_MLFLOW_PORT:-5000}  # for the links in the dashboard
  HPO_HOME: /tmp/hpo

x-worker: &worker
  environment: *stores
  volumes:
    - optuna-login:/run/login:ro
  restart: unless-stopped
  depends_on: &ready
    mlflow: {condition: service_healthy}
  healthcheck: {test: [CMD, hpo, list], interval: 60s, timeout: 20s}

x-gpu: &gpu
  <<: *image
  image: ${COMPOSE_PROJECT_NAME}-sweeps:gpu
  profiles: [gpu]
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  postgres:
    image: postgres:15
    command:
      - postgres
      - --hba_file=/etc/hpo/pg_hba.conf
      - --ident_file=/etc/hpo/pg_ident.conf
      - --max_connections=300
    environment:
      # The image demands a password for the administrator. No rule accepts it, so it is a random one that nobody keeps.
      POSTGRES_PASSWORD_FILE: /proc/sys/kernel/random/uuid
    volumes:
      - postgres:/var/lib/postgresql/data
      - socket:/var/run/postgresql
      - ./deploy:/etc/hpo:ro
    restart: unless-stopped
    healthcheck: {test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432"], interval: 2s, retries: 60}

  initialise:
    <<: *image
    command: [python, -m, hpo.servers.initialise, /run/logins]
    user: root
    environment:
      PGHOST: /var/run/postgresql
      PGUSER: postgres
      OPTUNA_STORAGE: postgresql://optuna@postgres:5432/optuna
    volumes:
      - socket:/var/run/postgresql
      - optuna-login:/run/logins/optuna
      - mlflow-login:/run/logins/mlflow
      - dashboard-login:/run/logins/dashboard
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}

  mlflow:
    <<: *image
    command: [mlflow, server]
    environment:
      <<: *login
      MLFLOW_HOST: 0.0.0.0
      MLFLOW_PORT: "5000"
      MLFLOW_WORKERS: ${HPO_MLFLOW_WORKERS:-2}
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg://mlflow@postgres:5432/mlflow
      MLFLOW_ARTIFACTS_DESTINATION: /artifacts
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:*,localhost:*,127.0.0.1:*
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      MLFLOW_DISABLE_TELEMETRY: "true"
      MLFLOW_MODEL_CATALOG_URI: ""
    volumes:
      - artifacts:/artifacts
      - mlflow-login:/run/login:ro
    ports: ["127.0.0.1:${HPO_MLFLOW_PORT:-5000}:5000"]
    restart: unless-stopped
    depends_on: &initialised
      initialise: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health', timeout=5)"]
      interval: 5s
      retries: 30

  dashboard:
    <<: *image
    command: [python, -m, hpo.servers.dashboard, 0.0.0.0, "8080"]
    environment:
      <<: *login
      OPTUNA_STORAGE: postgresql://dashboard@postgres:5432/optuna
    volumes:
      - dashboard-login:/run/login:ro
    ports: ["127.0.0.1:${HPO_DASHBOARD_PORT:-8080}:8080"]
    restart: unless-stopped
    depends_on: *initialised
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8080), 5)"]
      interval: 5s
      retries: 30

  # One trial at a time in each: add more with --scale worker=N.
  # The build is here because `cli` does not depend on this service, so `run cli` prints no build log.
  worker:
    <<: [*worker, *image]
    build: .
    pull_policy: build
    command: [hpo, worker, --workers, "1", --device, cpu]
    deploy: {replicas: 2}

  # A card that cannot be used fails `up` here, once. In `gpu-worker` it would be a restart without end.
  gpu-check:
    <<: *gpu
    build:
      context: .
      args:
        TORCH: ${HPO_TORCH:-cu130}
    pull_policy: build
    command: [python, -m, hpo.runtime.cards]
    restart: "no"

  gpu-worker:
    <<: [*worker, *gpu]
    command: [hpo, worker, --models, mlp, --device, cuda]
    depends_on:
      <<: *ready
      gpu-check: {condition: service_completed_successfully}

  # Builds the image for a `run cli` that comes before any `up`. It has no container.
  cli-image:
    <<: *image
    build: .
    profiles: [cli]
    deploy: {replicas: 0}

  # docker compose run --rm cli submit sweeps/...
  cli:
    <<: *image
    profiles: [cli]
    entrypoint: [as-folder-owner, hpo]
    command: [--help]
    environment: *stores
    user: ${HPO_UID:-root}
    working_dir: /project
    volumes:
      - .:/project
      - optuna-login:/run/login:ro
    depends_on:
      <<: *ready
      cli-image: {condition: service_started}

volumes:
  postgres:
  socket:
  artifacts:
  optuna-login:
  mlflow-login:
  dashboard-login:
