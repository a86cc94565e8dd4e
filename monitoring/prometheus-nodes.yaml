# Scrapes Ray's own port on each node of a cluster, from beside the head. It has Ray's metrics too.
global:
  scrape_interval: 10s
  evaluation_interval: 30s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: ray
    authorization: {credentials_file: ray_token}  # beside this file; see docs/monitoring.md
    file_sd_configs:
      - files: [/tmp/ray/prom_metrics_service_discovery.json]  # Ray keeps its nodes listed here
