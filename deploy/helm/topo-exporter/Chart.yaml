apiVersion: v2
name: topo-exporter
description: Prometheus exporter for CPU, NUMA and GPU topology and availability
type: application
version: 0.1.0
appVersion: 0.1.0
