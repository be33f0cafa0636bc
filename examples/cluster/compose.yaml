# AKV in front of a router and two replicas of vLLM, on a machine with two NVIDIA GPUs:
#   AKV_API_KEY=... MODEL=Qwen/Qwen3-8B docker compose up --wait
# Only the server is published. Whoever can reach the router or a replica can spoil the store.
name: akv

x-replica: &replica
  build: {context: ../.., dockerfile: examples/cluster/Dockerfile, target: replica}
  command: >-
    vllm serve ${MODEL:?name a model} --host 0.0.0.0 --port 8000
    --generation-config vllm --enable-prompt-tokens-details ${VLLM_FLAGS:-}
    --kv-transfer-config '{"kv_connector": "AKVConnector",
    "kv_connector_module_path": "akv.system.cluster.connector.hooks",
    "kv_role": "kv_both", "kv_load_failure_policy": "fail",
    "kv_connector_extra_config": {"store_bytes": ${STORE_BYTES:-34359738368}}}'
  environment: [HF_TOKEN]
  volumes: ["models:/root/.cache/huggingface"]
  shm_size: 8gb
  restart: unless-stopped
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
    interval: 10s
    start_period: 60m # the first start downloads the weights

services:
  replica1:
    <<: *replica
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]}}}

  replica2:
    <<: *replica
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]}}}

  router:
    build: {context: ../.., dockerfile: examples/cluster/Dockerfile, target: server}
    command: >-
      vllm-router --host 0.0.0.0 --port 30000 --policy consistent_hash --log-level warning
      --health-check-interval-secs 2 --worker-urls http://replica1:8000 http://replica2:8000
    depends_on:
      replica1: {condition: service_healthy}
      replica2: {condition: service_healthy}
    restart: unless-stopped
    healthcheck: # its /health would fail as soon as one replica is down
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:30000/readiness')"]
      interval: 10s
      start_period: 1m

  server:
    build: {context: ../.., dockerfile: examples/cluster/Dockerfile, target: server}
    command: akv serve ${MODEL:?name a model} --upstream http://router:30000 --policy auto --host 0.0.0.0 --port 8000
    environment: ["AKV_API_KEY=${AKV_API_KEY:?choose a key}", HF_TOKEN]
    ports: ["${LISTEN:-127.0.0.1:8000}:8000"]
    depends_on:
      router: {condition: service_healthy}
    restart: unless-stopped
    stop_grace_period: 30s # replies under way get 25
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 5m

volumes:
  models:
