# Two images, since vLLM and AKV's server need different versions of Transformers. Build from the repository's root:
#   docker build --file examples/cluster/Dockerfile --target server .

FROM python:3.12-slim AS wheel
COPY pyproject.toml README.md LICENSE /akv/
COPY src /akv/src
RUN python3 -m pip wheel --no-deps --wheel-dir /wheel /akv

# vLLM with the connector, which needs nothing that vLLM does not bring.
FROM vllm/vllm-openai:v0.32.0 AS replica
COPY --from=wheel /wheel /wheel
RUN python3 -m pip install --no-cache-dir --no-deps /wheel/*.whl
ENTRYPOINT []

# `akv serve` and vllm-router, with neither torch nor weights.
FROM python:3.12-slim AS server
COPY --from=wheel /wheel /wheel
RUN python3 -m pip install --no-cache-dir "$(echo /wheel/*.whl)[proxy]" vllm-router==0.1.17
RUN useradd --create-home akv
USER akv
