# docker compose -f deploy/compose.yaml -f deploy/compose.config.yaml --profile cpu up --build
# Takes the models and flags from deploy/config/fleet.toml, which `tokenyard reload` rereads: see docs/deployment.md.

# The whole folder is mounted, since a mounted file does not follow an editor that replaces it.
x-configured: &configured
  environment:
    TOKENYARD_CONFIG: /etc/tokenyard/fleet.toml
    TOKENYARD_MODEL: ""  # or it would replace the file's models
  volumes:
    - {type: bind, source: ./config, target: /etc/tokenyard, read_only: true, bind: {create_host_path: false}}

services:
  frontend: *configured
  cpu-workers: *configured
  gpu-workers: *configured
