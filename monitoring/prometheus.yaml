# Scrapes the API's port, which answers for the whole cluster. docs/monitoring.md has the command.
global:
  scrape_interval: 10s
  evaluation_interval: 30s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: tokenray
    authorization: {credentials_file: api_key}  # beside this file; empty if the server has no keys
    static_configs:
      - targets: ["127.0.0.1:8000"]  # one address, even with several front ends
