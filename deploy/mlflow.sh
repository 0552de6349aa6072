#!/usr/bin/env bash
# An MLflow server with a login, on the database in MLFLOW_BACKEND_STORE_URI, whose artifacts go
# to the bucket in BUCKET. It makes that bucket if need be.
set -euo pipefail

export MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI='' AWS_EC2_METADATA_DISABLED=true
export MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false

python - <<'PYTHON'
import os

import boto3
from botocore.config import Config

store = boto3.client("s3", config=Config(retries={"max_attempts": 12}))
if os.environ["BUCKET"] not in [bucket["Name"] for bucket in store.list_buckets()["Buckets"]]:
    store.create_bucket(Bucket=os.environ["BUCKET"])
PYTHON

MLFLOW_AUTH_CONFIG_PATH=$(mktemp)
export MLFLOW_AUTH_CONFIG_PATH
cat >"$MLFLOW_AUTH_CONFIG_PATH" <<INI
[mlflow]
default_permission = NO_PERMISSIONS
database_uri = ${MLFLOW_BACKEND_STORE_URI//%/%%}
auth_cache_ttl_seconds = 60
INI
exec mlflow server --app-name basic-auth --host 0.0.0.0 --workers 1 \
  --artifacts-destination "s3://$BUCKET/mlflow"
