# docker build -t manta:cpu .
# docker build -t manta:gpu --build-arg EXTRAS=cuda,torch .
#
# CUDA's libraries come as wheels and the driver comes from the node, so both share a base.
ARG BASE=python:3.14-slim
FROM ${BASE}

# KubeRay starts Ray with bash, and the probes that it adds call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends bash wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --user-group --create-home manta

# Where GKE mounts the driver's libraries. Other runtimes register them with the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# No virtual environment: KubeRay can use a login shell, which resets PATH.
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /opt/manta

# First the dependencies, through a package with no code, so that editing the code keeps this layer.
ARG EXTRAS=
COPY pyproject.toml constraints.txt ./
RUN mkdir -p serve_app/core \
    && echo '__version__ = "0"' > serve_app/core/version.py \
    && touch README.md \
    && pip install -c constraints.txt ".${EXTRAS:+[$EXTRAS]}" \
    && rm -rf serve_app build ./*.egg-info

COPY README.md ./
COPY serve_app serve_app
COPY deployments deployments
COPY triton_python_backend_utils triton_python_backend_utils
RUN pip install --no-deps . && rm -rf build ./*.egg-info

COPY --chown=1000:1000 examples/digits/models /models

# A number, because Kubernetes cannot check a name against runAsNonRoot.
USER 1000:1000
WORKDIR /home/manta
EXPOSE 8000 8001 8002

# For `docker run`. KubeRay replaces the command.
CMD ["manta", "serve", "--model-repository=/models", "--http-address=0.0.0.0", "--grpc-address=0.0.0.0"]
