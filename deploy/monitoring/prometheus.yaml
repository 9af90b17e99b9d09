# For compose. The rules and the dashboard are in helm/tokenyard/monitoring, since a chart can read only its own files.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

# The rules take a job to be one fleet, and tell its targets apart by their component.
scrape_configs:
  - job_name: frontend
    authorization: {credentials_file: /run/secrets/api-key}
    static_configs:
      - targets: [frontend:8000]
        labels: {job: tokenyard, component: frontend}
  - job_name: router
    static_configs:
      - targets: [router:7001]
        labels: {job: tokenyard, component: router}
