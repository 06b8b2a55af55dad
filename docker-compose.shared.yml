# Opens the database and both UIs to other machines, each behind a password. See docs/compose.md.
#   docker compose -f docker-compose.yml -f docker-compose.shared.yml up

x-client: &client
  environment:
    MLFLOW_TRACKING_USERNAME: admin
    MLFLOW_TRACKING_PASSWORD: &mlflow ${HPO_MLFLOW_PASSWORD:?set it in .env, 12 characters or more}
    HPO_MLFLOW_UI: &mlflow-ui http://${HPO_HOST:?set it in .env to the name by which others reach this machine}:${HPO_MLFLOW_PORT:-5000}

services:
  postgres:
    ports: ["${HPO_BIND:+${HPO_BIND}:}${HPO_DB_PORT:-5432}:5432"]

  initialise:
    environment:
      HPO_DB_PASSWORD: ${HPO_DB_PASSWORD:?set it in .env}
      HPO_DASHBOARD_PASSWORD: &dashboard ${HPO_DASHBOARD_PASSWORD:?set it in .env}

  mlflow:
    command: [mlflow, server, --app-name, basic-auth]
    environment:
      MLFLOW_AUTH_CONFIG_PATH: /etc/hpo/mlflow-auth.ini
      MLFLOW_AUTH_ADMIN_PASSWORD: *mlflow
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${HPO_SECRET_KEY:?set it in .env to a long random string}
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:*,localhost:*,127.0.0.1:*,${HPO_HOST}:*
      MLFLOW_SERVER_CORS_ALLOWED_ORIGINS: *mlflow-ui
    volumes:
      - ./deploy:/etc/hpo:ro
    ports: !override ["${HPO_BIND:+${HPO_BIND}:}${HPO_MLFLOW_PORT:-5000}:5000"]

  dashboard:
    environment:
      HPO_HOST: ${HPO_HOST}
      HPO_DASHBOARD_PASSWORD: *dashboard
    ports: !override ["${HPO_BIND:+${HPO_BIND}:}${HPO_DASHBOARD_PORT:-8080}:8080"]

  worker: *client
  gpu-worker: *client
  cli: *client
