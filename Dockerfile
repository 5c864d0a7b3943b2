# GPU:  docker build -t hvdarts .
# CPU:  docker build -t hvdarts:cpu --build-arg VARIANT=cpu \
#           --build-arg BUILD_IMAGE=debian:12.11-slim --build-arg RUNTIME_IMAGE=debian:12.11-slim .
#
# That GPU image needs an NVIDIA driver of 580 or later. For 525 or later, add:
#           --build-arg BUILD_IMAGE=nvidia/cuda:12.8.1-devel-ubuntu24.04 \
#           --build-arg RUNTIME_IMAGE=nvidia/cuda:12.8.1-base-ubuntu24.04 \
#           --build-arg TORCH_VERSION=2.9.1 --build-arg TORCHVISION_VERSION=0.24.1
#
# The base images must be Debian or Ubuntu with Python 3.11 or later, and the build image's CUDA
# must match torch's. torch's wheels bring cuDNN and NCCL, and Horovod links to that same NCCL.
ARG BUILD_IMAGE=nvidia/cuda:13.0.1-devel-ubuntu24.04
ARG RUNTIME_IMAGE=nvidia/cuda:13.0.1-base-ubuntu24.04

FROM ${BUILD_IMAGE} AS build
ARG VARIANT=gpu
ARG TORCH_VERSION=2.14.1
ARG TORCHVISION_VERSION=0.29.1
# For a much smaller CPU image: https://download.pytorch.org/whl/cpu
ARG TORCH_INDEX=
ARG GPU_ARCHS=75,80,86,89,90,100,120
ENV DEBIAN_FRONTEND=noninteractive PIP_NO_CACHE_DIR=1 PATH=/opt/venv/bin:$PATH
RUN apt-get update && apt-get install -y --no-install-recommends \
        ca-certificates cmake g++ libopenmpi-dev make openmpi-bin python3-dev python3-venv
COPY requirements.txt scripts/docker-constraints.txt /tmp/
RUN python3 -m venv /opt/venv \
    && pip install -c /tmp/docker-constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} \
        "torch==$TORCH_VERSION" "torchvision==$TORCHVISION_VERSION" -r /tmp/requirements.txt
COPY scripts/install_horovod.py /tmp/
RUN case "$VARIANT" in \
        gpu) gpu="--nccl --gpu-archs $GPU_ARCHS" ;; \
        cpu) gpu="--no-nccl" ;; \
        *) echo "VARIANT must be gpu or cpu" >&2; exit 2 ;; \
    esac \
    && python /tmp/install_horovod.py --mpi $gpu

FROM ${RUNTIME_IMAGE}
# The RDMA libraries let NCCL use InfiniBand. g++ and Python's headers are for Triton. SSH is
# for horovodrun between containers; its host keys are made when a server starts, not here.
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        g++ ibverbs-providers libibverbs1 librdmacm1 openmpi-bin openssh-client openssh-server \
        python3 python3-dev \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && install -d -m 1777 /runs
COPY --from=build /opt/venv /opt/venv
COPY . /opt/hvdarts
WORKDIR /opt/hvdarts
RUN chmod -R a+rX . && chmod a+x cli.py && ln -s /runs runs \
    && ln -s /opt/hvdarts/cli.py /opt/venv/bin/hvdarts
# HOME and USER let the image run under a user id that has no passwd entry.
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp USER=hvdarts PYTHONUNBUFFERED=1 LANG=C.UTF-8
ENTRYPOINT ["python", "/opt/hvdarts/scripts/launch.py"]
CMD ["python", "train.py", "--recipe", "demo"]
