#!/usr/bin/env bash
# Installs what the cluster tests start, on Debian and as root.
set -euo pipefail
cd "$(dirname "$0")/../.."

apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
  iproute2 util-linux munge slurmctld slurmd slurm-client shellcheck
./run exec true
PATH=$PATH:.bootstrap/env/bin micromamba create --yes --quiet --prefix "$PWD/build/servers" \
  --override-channels --channel conda-forge postgresql seaweedfs docker-compose
