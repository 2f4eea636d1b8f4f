# One image for the head, CPU and GPU nodes: torch's wheels include the CUDA libraries. A GPU node needs NVIDIA
# driver 580 or later.
#   docker build -f cluster/Dockerfile -t REGISTRY/zsvc:0.1.0 .
FROM python:3.14-slim-bookworm

# Java runs the n-gram metrics, torch.compile needs a C compiler, KubeRay's probes use wget,
# and `ray up` uses rsync, ssh and ps.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        default-jre-headless gcc libc6-dev openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/zsvc
COPY requirements.lock .
RUN pip install --no-cache-dir -r requirements.lock
COPY pyproject.toml README.md ./
COPY zsvc zsvc
COPY jobs jobs
RUN pip install --no-cache-dir --no-deps .

# GKE mounts the node's driver libraries here and does not add them to the loader's path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV HF_HOME=/opt/models RAY_USAGE_STATS_ENABLED=0
# With --build-arg PRESET=default the image contains that preset's weights, and nodes download nothing.
ARG PRESET=
RUN if [ -n "$PRESET" ]; then \
        python -c "import zsvc, zsvc.runtime.captioners as m; m.fetch_models(zsvc.load_settings('$PRESET'))"; \
    fi
