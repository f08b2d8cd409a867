# Prometheus for the cluster of docker-compose.yml. For another cluster, change the targets. Give
# each cluster a job of its own whose name begins with "zurau". docs/monitoring.md has the rest.

global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: zurau
    static_configs:
      - targets: ["broker-1:9404", "broker-2:9404", "broker-3:9404"]
    # For zurau.http.listener=https://..., on a cluster with SASL or ACLs:
    # scheme: https
    # tls_config: { ca_file: /etc/prometheus/authority.pem }
    # basic_auth: { username: prometheus, password_file: /etc/prometheus/password }
