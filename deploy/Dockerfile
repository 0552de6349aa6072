# From the root of a checkout:
#   docker build -f deploy/Dockerfile -t insonify .
FROM debian:bookworm-slim AS base
# KubeRay's health probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates wget \
    && rm -rf /var/lib/apt/lists/*

FROM base AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv
WORKDIR /opt/insonify
COPY . .
# PyTorch brings the CUDA libraries, and the host has the driver.
RUN ./run --help && rm -rf .bootstrap

FROM base
COPY --from=build /opt/insonify /opt/insonify
RUN useradd --create-home --uid 1000 insonify
USER 1000:1000
WORKDIR /home/insonify
# KubeRay starts Ray itself. These keep its head from calling cloud metadata addresses or reporting.
RUN echo '{}' >ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    HOME=/home/insonify \
    PATH=/opt/insonify/.conda/bin:$PATH
CMD ["insonify", "--help"]
