# From the repository's root:
#   docker build --file deploy/Dockerfile --target router --tag NAME .
#   docker build --file deploy/Dockerfile --target worker --tag NAME .
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
RUN useradd --uid 10001 --user-group --create-home twostroke

FROM base AS wheel
COPY . /source
# A router imports neither torch, which would bring CUDA, nor Triton.
RUN pip wheel --no-deps --wheel-dir /dist /source && \
    python -c 'import tomllib; \
project = tomllib.load(open("/source/pyproject.toml", "rb"))["project"]; \
extras = project["optional-dependencies"]; \
wanted = project["dependencies"] + extras["kubernetes"] + extras["otel"]; \
print(*(each for each in wanted if not each.startswith(("torch", "triton"))), sep="\n")' > /dist/router.txt

FROM base AS router
RUN --mount=from=wheel,source=/dist,target=/dist \
    pip install --requirement /dist/router.txt && \
    pip install --no-deps /dist/*.whl
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["twostroke"]
CMD ["router", "--host", "0.0.0.0"]

FROM base AS worker
# Triton compiles its launchers with gcc. The rest is for Mooncake and NIXL. Debian keeps no old versions to pin.
# hadolint ignore=DL3008
RUN apt-get update && \
    apt-get install --yes --no-install-recommends gcc libc6-dev ibverbs-providers libibverbs1 libcurl4 libnuma1 && \
    rm -rf /var/lib/apt/lists/*
# torch's wheels bring CUDA's libraries. VARIANT names the file in constraints/ that suits that build.
ARG TORCH_VERSION=2.16.0
ARG TORCH_INDEX=https://pypi.org/simple
ARG VARIANT=cu13
RUN pip install --index-url "${TORCH_INDEX}" "torch==${TORCH_VERSION}"
RUN --mount=from=wheel,source=/dist,target=/dist --mount=source=constraints,target=/constraints \
    pip install --constraint "/constraints/${VARIANT}.txt" "$(echo /dist/*.whl)[mooncake-${VARIANT},nixl-${VARIANT},otel,redis]"
# For NVIDIA's container runtime, and for clusters that mount the driver by themselves.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
EXPOSE 30000
ENTRYPOINT ["twostroke"]
