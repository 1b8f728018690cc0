# Builds the router image and the worker image. Run these in the repository's root:
#   docker build --file deploy/Dockerfile --target router --tag NAME .
#   docker build --file deploy/Dockerfile --target worker --tag NAME .
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
RUN useradd --uid 10001 --user-group --create-home twostroke

FROM base AS wheel
COPY . /source
# The router imports neither torch nor Triton, so its image omits them and their CUDA libraries.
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
# Triton needs gcc to compile its launchers, and Mooncake and NIXL need the other packages.
# The versions are not pinned, because Debian removes old ones from its mirrors.
# hadolint ignore=DL3008
RUN apt-get update && \
    apt-get install --yes --no-install-recommends gcc libc6-dev ibverbs-providers libibverbs1 libcurl4 libnuma1 && \
    rm -rf /var/lib/apt/lists/*
# torch's wheels include the CUDA libraries. VARIANT names the file in constraints/ that matches their version.
ARG TORCH_VERSION=2.16.0
ARG TORCH_INDEX=https://pypi.org/simple
ARG VARIANT=cu13
RUN pip install --index-url "${TORCH_INDEX}" "torch==${TORCH_VERSION}"
RUN --mount=from=wheel,source=/dist,target=/dist --mount=source=constraints,target=/constraints \
    pip install --constraint "/constraints/${VARIANT}.txt" "$(echo /dist/*.whl)[mooncake-${VARIANT},nixl-${VARIANT},otel,redis]"
# The first variable is for NVIDIA's container runtime, and the second for clusters that mount the driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
EXPOSE 30000
ENTRYPOINT ["twostroke"]
