global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]
scrape_configs:
  - job_name: afterwrite
    static_configs:
      - targets: ["afterwrite:9667"]
