# docker compose -f deploy/compose.yaml --profile cpu up --build      (or --profile gpu)
# Settings and secrets are TOKENYARD_ variables in deploy/.env: see docs/deployment.md.
name: tokenyard

x-image: &image
  context: ..
  dockerfile: deploy/Dockerfile

x-environment: &environment
  TOKENYARD_SECRET: ${TOKENYARD_SECRET:?put one in deploy/.env, from `tokenyard secret` or `openssl rand -hex 32`}
  TOKENYARD_MODEL: ${TOKENYARD_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  HF_TOKEN:

x-tokenyard: &tokenyard
  build:
    <<: *image
    args: {DEVICE: cpu, TORCH_INDEX_URL: "${TORCH_CPU_INDEX_URL:-}"}
  env_file: [{path: .env, required: false}]
  environment: *environment
  volumes: [cache:/home/tokenyard]
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

# A Ray node with the workers in it. The supervisor exits when the node does, so the two are restarted together.
x-workers: &workers
  <<: *tokenyard
  entrypoint: [sh, -c]
  command:
    - tokenyard node --address=head:6379 && exec tokenyard supervisor --router=router:7000 --ray-address=head:6379
  shm_size: 2gb  # for NCCL and Ray
  depends_on: [router, head]

services:
  frontend:
    <<: *tokenyard
    command: [frontend, --router=router:7000, --host=0.0.0.0, --port=8000]
    environment:
      <<: *environment
      # Prometheus uses the first.
      TOKENYARD_API_KEY: ${TOKENYARD_API_KEY:?put one in deploy/.env} ${MORE_API_KEYS:-}
    ports: ["${PUBLISH_API_ON:-127.0.0.1:8000}:8000"]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        # A certificate is for the server's public name, and not for this address.
        - >-
          import ssl, urllib.request;
          urllib.request.urlopen('http${TOKENYARD_SSL_CERTFILE:+s}://127.0.0.1:8000/health',
          context=ssl._create_unverified_context())
      start_period: 30m
    # It finishes its open streams, for up to 300 s, before the workers are stopped.
    stop_grace_period: 315s
    depends_on:
      router: {condition: service_started}
      cpu-workers: {condition: service_started, required: false}
      gpu-workers: {condition: service_started, required: false}

  router:
    <<: *tokenyard
    command: [router, --host=0.0.0.0, --port=7000, --metrics-port=7001]

  # The Ray head. Its state is in the volume, so the workers serve on while it restarts.
  head:
    <<: *tokenyard
    command: [node, --head, --port=6379, --num-cpus=0, --num-gpus=0, --block]
    shm_size: 256mb

  cpu-workers:
    <<: *workers
    profiles: [cpu]
    environment:
      <<: *environment
      TOKENYARD_DEVICE: cpu

  gpu-workers:
    <<: *workers
    profiles: [gpu]
    build:
      <<: *image
      args: {DEVICE: cuda, TORCH_INDEX_URL: "${TORCH_CUDA_INDEX_URL:-}"}
    environment:
      <<: *environment
      TOKENYARD_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    secrets: [api-key]
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./helm/tokenyard/monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - metrics:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Whoever reaches it may look, and there is no account.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tokenyard.json
    volumes:
      - ./monitoring/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/tokenyard.yaml:ro
      - ./monitoring/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/tokenyard.yaml:ro
      - ./helm/tokenyard/monitoring/dashboard.json:/etc/grafana/dashboards/tokenyard.json:ro
    restart: unless-stopped
    depends_on: [prometheus]

secrets:
  api-key: {environment: TOKENYARD_API_KEY}

volumes:
  cache:  # models, compiled kernels and the head's state
  metrics:
