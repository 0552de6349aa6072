#!/usr/bin/env bash
# Writes fresh secrets to deploy/.env, or to the file named. Compose reads that file.
set -euo pipefail

file=${1:-$(dirname "$0")/.env}
if [ -e "$file" ]; then
  echo "Error: $file exists, and the servers' data may depend on its secrets." >&2
  exit 1
fi
umask 077
{
  for name in RAY_AUTH_TOKEN INSONIFY_TOKEN AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY \
    MLFLOW_TRACKING_PASSWORD MLFLOW_FLASK_SERVER_SECRET_KEY POSTGRES_PASSWORD; do
    echo "$name=$(od -An -N20 -tx1 /dev/urandom | tr -d ' \n')"
  done
  echo MLFLOW_TRACKING_USERNAME=admin
} >"$file"
echo "Wrote $file."
