# Ray, MLflow on PostgreSQL, an S3 store and the sampler. Run deploy/secrets.sh first.
# Ports are published on this machine's loopback only.
name: insonify

x-service: &service
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-insonify: &insonify
  <<: *service
  image: insonify
  pull_policy: never
  user: "1000:1000"
  shm_size: 2gb

x-keys: &keys
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?run deploy/secrets.sh}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?run deploy/secrets.sh}

x-client: &client
  <<: *keys
  AWS_ENDPOINT_URL: http://s3:8333
  MLFLOW_TRACKING_URI: http://mlflow:5000
  MLFLOW_TRACKING_USERNAME: admin
  MLFLOW_TRACKING_PASSWORD: ${MLFLOW_TRACKING_PASSWORD:?run deploy/secrets.sh}

x-node: &node
  <<: *client
  INSONIFY_STORAGE: s3://insonify
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?run deploy/secrets.sh}

services:
  postgres:
    <<: *service
    image: postgres:17
    user: postgres
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run deploy/secrets.sh}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 3s
      retries: 40

  s3:
    <<: *service
    image: chrislusf/seaweedfs:4.18
    user: "1000:1000"
    entrypoint: [weed]
    # Only the S3 gateway asks for keys, so the other parts stay on the container's loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment: *keys
    volumes: ["s3:/data"]
    ports: ["127.0.0.1:8333:8333"]

  mlflow:
    <<: *insonify
    command: [/opt/insonify/deploy/mlflow.sh]
    environment:
      <<: *keys
      AWS_ENDPOINT_URL: http://s3:8333
      BUCKET: insonify
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://mlflow:${POSTGRES_PASSWORD}@postgres/mlflow
      MLFLOW_AUTH_ADMIN_USERNAME: admin
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_TRACKING_PASSWORD}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_FLASK_SERVER_SECRET_KEY:?run deploy/secrets.sh}
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:*,127.0.0.1:*
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
      s3: {condition: service_started}
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=-, "http://127.0.0.1:5000/health"]
      interval: 3s
      retries: 60

  head:
    <<: *insonify
    command: [insonify, head, --cores=0]
    environment: *node
    ports: ["127.0.0.1:8265:8265"]
    depends_on:
      mlflow: {condition: service_healthy}

  worker:
    <<: *insonify
    command: [insonify, join, "head:6379"]
    environment: *node
    depends_on: [head]

  sampler:
    <<: *insonify
    profiles: [sampler]
    command: [insonify, serve, "${MODEL:-inclusion}", --host=0.0.0.0]
    environment:
      <<: *client
      INSONIFY_TOKEN: ${INSONIFY_TOKEN:?run deploy/secrets.sh}
    ports: ["127.0.0.1:8000:8000"]
    stop_grace_period: 2m
    depends_on:
      mlflow: {condition: service_healthy}

volumes:
  postgres:
  s3:
