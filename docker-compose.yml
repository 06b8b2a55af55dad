# The whole service on one machine. Only the two UIs are published, on 127.0.0.1.
# docs/workers.md explains it, and how to open it to other machines.
name: hpo

x-image: &image
  build: .
  image: hpo-sweeps
  pull_policy: build
  init: true

x-stores: &stores
  OPTUNA_STORAGE: postgresql://optuna@postgres:5432/optuna
  MLFLOW_TRACKING_URI: http://mlflow:5000
  HPO_MLFLOW_UI: http://127.0.0.1:5000  # for the links in the dashboard
  HPO_HOME: /tmp/hpo

x-worker: &worker
  <<: *image
  environment: *stores
  restart: unless-stopped
  depends_on: &ready
    mlflow: {condition: service_healthy}
  healthcheck: {test: [CMD, hpo, list], interval: 60s, timeout: 20s}

services:
  postgres:
    image: postgres:15
    command: [postgres, -c, hba_file=/etc/hpo/private.conf, -c, max_connections=300]
    environment:
      POSTGRES_HOST_AUTH_METHOD: trust  # lets the image start with no administrator password; hba_file decides
    volumes:
      - postgres:/var/lib/postgresql/data
      - socket:/var/run/postgresql
      - ./deploy:/etc/hpo:ro
    restart: unless-stopped
    healthcheck: {test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432"], interval: 2s, retries: 60}

  initialise:
    <<: *image
    command: [python, -m, hpo.initialise]
    environment:
      PGHOST: /var/run/postgresql
      PGUSER: postgres
      OPTUNA_STORAGE: postgresql://optuna@postgres:5432/optuna
    volumes:
      - socket:/var/run/postgresql
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}

  mlflow:
    <<: *image
    command: [mlflow, server]
    environment:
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
    ports: ["127.0.0.1:5000:5000"]
    restart: unless-stopped
    depends_on: &initialised
      initialise: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health', timeout=5)"]
      interval: 5s
      retries: 30

  dashboard:
    <<: *image
    command: [python, -m, hpo.dashboard, 0.0.0.0, "8080"]
    environment:
      OPTUNA_STORAGE: postgresql://dashboard@postgres:5432/optuna
    ports: ["127.0.0.1:8080:8080"]
    restart: unless-stopped
    depends_on: *initialised
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8080), 5)"]
      interval: 5s
      retries: 30

  # One trial at a time in each: add more with --scale worker=N.
  worker:
    <<: *worker
    command: [hpo, worker, --workers, "1", --device, cpu]
    deploy: {replicas: 2}

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    command: [hpo, worker, --models, mlp, --device, cuda]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  # docker compose run --rm cli submit sweeps/...
  cli:
    <<: *image
    profiles: [cli]
    entrypoint: [hpo]
    command: [--help]
    environment: *stores
    user: ${HPO_UID:-1000}
    working_dir: /project
    volumes:
      - .:/project
    depends_on: *ready

volumes:
  postgres:
  socket:
  artifacts:
