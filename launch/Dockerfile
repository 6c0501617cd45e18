# Build from the repository's root. For NVIDIA GPUs, add --build-arg JAX_EXTRA=cuda12.
FROM python:3.12-slim
ARG JAX_EXTRA=tpu
# rasterio's wheels need libexpat, which the slim image lacks.
RUN apt-get update && apt-get install --yes --no-install-recommends libexpat1 && rm -rf /var/lib/apt/lists/*
WORKDIR /app
COPY pyproject.toml README.md ./
COPY eov_jax eov_jax
COPY configs configs
RUN pip install --no-cache-dir . "jax[${JAX_EXTRA}]<0.13" "etils[epath-gcs]"
ENTRYPOINT ["eov"]
