# docker build -t retort . && docker run --gpus all --ipc=host -v "$PWD:/job" retort recipe=quickstart
FROM python:3.15-slim

# PyTorch's wheels bring CUDA. Triton and torch.compile build their launchers with the system's compilers.
RUN apt-get update && apt-get install -y --no-install-recommends g++ libc6-dev && rm -rf /var/lib/apt/lists/*

COPY . /opt/retort
RUN pip install --no-cache-dir --constraint /opt/retort/constraints.txt /opt/retort

# Runs, models and teachers' answers all land in the mounted folder, and so outlive the container.
WORKDIR /job
ENV XDG_CACHE_HOME=/job/.cache
ENTRYPOINT ["retort"]
