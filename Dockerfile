# The modelkiln server, with CPU torch: building a model needs no GPU, whatever it is trained on.
#
#   docker build -t modelkiln:0.2.0 .
#   docker build -t modelkiln:0.2.0 --build-arg EXTRAS=server,onnx,hf .

# Any Debian-like image with Python 3.11 or later and its venv module.
ARG BASE_IMAGE=docker.io/library/python:3.11-slim

FROM ${BASE_IMAGE} AS build

# pip reads these, for a mirror or a folder of wheels.
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_NO_INDEX
ENV PATH=/opt/modelkiln/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# torch comes first and by itself: PyPI's build would bring gigabytes of CUDA, and this step is seldom run again.
# Its C++ headers and test programs are of no use to a server.
ARG TORCH_VERSION=2.13.0
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
RUN python3 -m venv /opt/modelkiln \
    && pip install --index-url "${TORCH_INDEX_URL}" "torch==${TORCH_VERSION}" \
    && rm -rf /opt/modelkiln/lib/python*/site-packages/torch/include /opt/modelkiln/lib/python*/site-packages/torch/test

ARG EXTRAS=server
COPY . /src
# pip leaves bytecode, which a read-only root could not cache later.
RUN pip install "/src[${EXTRAS}]"

FROM ${BASE_IMAGE}

LABEL org.opencontainers.image.title="modelkiln" org.opencontainers.image.licenses="Apache-2.0"

# Group 0 may write too, for platforms that choose the user themselves.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp --shell /usr/sbin/nologin modelkiln \
    && install -d -o 10001 -g 0 -m 0775 /var/cache/modelkiln
COPY --from=build /opt/modelkiln /opt/modelkiln
COPY examples /usr/share/modelkiln/examples

# The server writes only in its cache and in /tmp. It will not start on this address until it is given tokens, a
# certificate or MODELKILN_ALLOW_INSECURE. HF_HOME stays unset: it would move downloads to where nothing prunes them.
ENV PATH=/opt/modelkiln/bin:$PATH \
    HOME=/tmp \
    USER=modelkiln \
    MODELKILN_LISTEN=0.0.0.0:50051 \
    MODELKILN_HEALTH_LISTEN=0.0.0.0:50052 \
    MODELKILN_METRICS_LISTEN=0.0.0.0:9464 \
    MODELKILN_CACHE_DIR=/var/cache/modelkiln \
    HF_XET_CACHE=/var/cache/modelkiln/xet

# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 50051 50052 9464
ENTRYPOINT ["modelkiln"]
CMD ["serve"]
