# This image has not been built. It needs no GPU to build, only to run:
#   docker build -t megarl . && docker run --gpus all --ipc host megarl megarl doctor
FROM nvidia/cuda:13.0.1-cudnn-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential ca-certificates git python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/megarl
COPY . .
ARG TORCH_CUDA_ARCH_LIST="8.0;8.9;9.0;10.0"
ARG MAX_JOBS=8
RUN UV_NO_CACHE=1 make install-gpu
ENV PATH=/opt/megarl/.venv/bin:$PATH
