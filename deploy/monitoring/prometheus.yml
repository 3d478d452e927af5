# Scrapes a cluster whose slurm.conf has HttpAddress=127.0.0.1:6819. `muster status` shows any cluster's address.
scrape_configs:
  - job_name: muster
    scrape_interval: 15s
    # With PrivateData or MetricsAuthUsers, put the token of `muster status --json` into a file:
    # authorization: {credentials_file: /etc/prometheus/muster-token}
    static_configs:
      - {targets: ["127.0.0.1:6819"], labels: {__metrics_path__: /metrics/jobs, page: jobs}}
      - {targets: ["127.0.0.1:6819"], labels: {__metrics_path__: /metrics/jobs-users-accts, page: jobs-users-accts}}
      - {targets: ["127.0.0.1:6819"], labels: {__metrics_path__: /metrics/nodes, page: nodes}}
      - {targets: ["127.0.0.1:6819"], labels: {__metrics_path__: /metrics/partitions, page: partitions}}
      - {targets: ["127.0.0.1:6819"], labels: {__metrics_path__: /metrics/scheduler, page: scheduler}}
      - {targets: ["127.0.0.1:6819"], labels: {__metrics_path__: /metrics/usage, page: usage}}
