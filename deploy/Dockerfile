# From the root of the checkout:
#   docker build -f deploy/Dockerfile -t tokenyard:0.2.0-cuda .
#   docker build -f deploy/Dockerfile -t tokenyard:0.2.0-cpu --build-arg DEVICE=cpu --build-arg TORCH_INDEX_URL=... .

ARG DEVICE=cuda

FROM python:3.11-slim-bookworm AS cpu

# torch's packages bring CUDA's libraries, and the container runtime brings the driver. Triton compiles an extension
# when it first runs, with gcc and the Python headers that this base has.
FROM cpu AS cuda
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE only mounts the driver, and leaves it to the image to say where.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin

FROM cpu AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM ${DEVICE}
# PyTorch's index of CPU builds or, for a driver before 580 or a card before Turing, the one that ends in /cu126.
# pip's usual index has a build for CUDA 13, which runs on a CPU too and is gigabytes larger.
ARG TORCH_INDEX_URL=""
COPY constraints.txt /opt/
RUN pip install --no-cache-dir ${TORCH_INDEX_URL:+--index-url="$TORCH_INDEX_URL"} "$(grep ^torch== /opt/constraints.txt)"
# On a GPU, fla-core takes a hybrid model's prompts in the quicker chunked form.
ARG DEVICE
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    if [ "$DEVICE" = cuda ]; then extras="[fla]"; fi \
    && pip install --no-cache-dir --constraint /opt/constraints.txt "$(echo /wheel/*.whl)$extras"

# Models and compiled kernels are cached in the home. A new volume that is mounted there takes its owner.
RUN groupadd --gid 10001 tokenyard && useradd --uid 10001 --gid 10001 --create-home tokenyard
USER 10001:10001
WORKDIR /home/tokenyard
ENV HOME=/home/tokenyard PYTHONUNBUFFERED=1

EXPOSE 8000
ENTRYPOINT ["tokenyard"]
CMD ["--help"]
