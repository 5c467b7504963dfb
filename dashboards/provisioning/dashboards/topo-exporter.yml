apiVersion: 1
providers:
  - name: topo-exporter
    folder: GPUs
    type: file
    options:
      path: /var/lib/grafana/dashboards/topo-exporter
