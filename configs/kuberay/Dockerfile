# From the checkout's root: docker build -f configs/kuberay/Dockerfile -t ray-passport .
FROM python:3.14-slim
# KubeRay's health probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md /src/
COPY passport /src/passport
COPY kernels /src/kernels
COPY cluster /src/cluster
# The same version as `rayVersion` in cluster.yaml.
RUN pip install --no-cache-dir '/src[cuda12]' 'ray[default,client]==2.61.0'
