# From the repository's root:  docker build -f docker/Dockerfile --target cpu -t reknit .
# The targets are cpu, fashion-mnist, pytorch and cuda. docs/deployment.md says what each holds.
ARG BASE=docker.io/library/debian:bookworm-slim
ARG TORCH="torch==2.13.*"

# ---- Building

FROM ${BASE} AS toolchain
COPY scripts/packages.sh /usr/local/sbin/
RUN packages.sh build
WORKDIR /source

FROM toolchain AS programs
COPY . .
RUN make --silent --jobs="$(nproc)" install NVCC= CFLAGS=-O2 LDFLAGS=-s DESTDIR=/staging \
 && docker/runtime-packages.sh /staging/usr/local/bin/* >/runtime-packages

FROM toolchain AS python-toolchain
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates g++ python3-venv \
 && python3 -m venv /opt/build
ENV PATH=/opt/build/bin:$PATH PIP_NO_CACHE_DIR=1

FROM python-toolchain AS cpu-wheel
COPY . .
RUN NVCC="" pip wheel --no-deps --wheel-dir /wheel .

# NVIDIA's wheels, arranged as a toolkit. Its major version is the one that TORCH brings along.
FROM python-toolchain AS cuda-wheel
RUN pip install "cuda-toolkit[cccl,crt,cublas,cudart,nvcc,nvvm]==13.0.*" nvidia-nccl-cu13 \
 && ln -s /opt/build/lib/python3*/site-packages/nvidia/cu13 /usr/local/cuda \
 && ln -s /opt/build/lib/python3*/site-packages/nvidia/nccl/include/* /usr/local/cuda/include/ \
 && ln -s lib /usr/local/cuda/lib64 \
 && ln -s libcublas.so.13 /usr/local/cuda/lib/libcublas.so
COPY . .
RUN NVCC=/usr/local/cuda/bin/nvcc pip wheel --no-deps --wheel-dir /wheel .

# ---- What the images share. They write only to the volume.

FROM ${BASE} AS runtime
COPY --from=programs /runtime-packages /tmp/
RUN apt-get update \
 && xargs apt-get install --yes --no-install-recommends </tmp/runtime-packages \
 && apt-get clean && rm -r /tmp/runtime-packages /var/lib/apt/lists/* \
 && useradd --uid 10001 --user-group --no-log-init --home-dir /var/lib/reknit reknit \
 && install --directory --owner reknit --group reknit /var/lib/reknit
VOLUME /var/lib/reknit
WORKDIR /var/lib/reknit
HEALTHCHECK --interval=10s --start-period=10s \
    CMD ["reknit", "status", "/var/lib/reknit/run", "--check"]
# It handles signals and reaps orphans, so it needs no init.
ENTRYPOINT ["reknit"]
CMD ["run", "/etc/reknit/job.yaml", "--dir", "/var/lib/reknit/run", "--watch"]

FROM runtime AS python-runtime
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates python3-venv \
 && apt-get clean && rm -r /var/lib/apt/lists/* \
 && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1

# ---- The images

FROM python-runtime AS pytorch
ARG TORCH
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install numpy && pip install --index-url "$TORCH_INDEX" "$TORCH"
RUN --mount=type=bind,from=cpu-wheel,source=/wheel,target=/wheel pip install /wheel/*.whl
USER 10001:10001

# reknit loads the cuBLAS and NCCL that PyTorch does. The container runtime adds the driver.
FROM python-runtime AS cuda
ARG TORCH
RUN pip install numpy "$TORCH" \
 && ls -d /opt/venv/lib/python3*/site-packages/nvidia/*/lib >/etc/ld.so.conf.d/nvidia-wheels.conf \
 && ldconfig
RUN --mount=type=bind,from=cuda-wheel,source=/wheel,target=/wheel pip install /wheel/*.whl
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001

FROM runtime AS cpu
COPY --from=programs /staging/ /
USER 10001:10001

FROM cpu AS fashion-mnist
USER root
RUN apt-get update \
 && apt-get install --yes --no-install-recommends dataset-fashion-mnist \
 && apt-get clean && rm -r /var/lib/apt/lists/*
USER 10001:10001

# What a build with no target gives.
FROM cpu
