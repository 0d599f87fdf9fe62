# This image has not been built. It needs no GPU to build, only to run:
#   docker build -t megarl . && docker run --gpus all --ipc host megarl megarl doctor --train
# For --reward code and --tools python, docs/sandbox.md has the further options that bubblewrap needs in Docker.
FROM nvidia/cuda:13.0.1-cudnn-devel-ubuntu24.04

# NCCL opens libibverbs.so.1 when it starts (src/misc/ibvsymbols.cc). Without that, or without the adapters' providers,
# it uses sockets and says so only under NCCL_DEBUG=INFO. Triton needs the compiler and Python's headers at run time.
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential ca-certificates git python3-dev python3-venv \
        bubblewrap libibverbs1 ibverbs-providers ibverbs-utils librdmacm1 \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/megarl
COPY . .
ARG TORCH_CUDA_ARCH_LIST="8.0;8.9;9.0;10.0"
ARG MAX_JOBS=8
RUN UV_NO_CACHE=1 make install-gpu
ENV PATH=/opt/megarl/.venv/bin:$PATH
