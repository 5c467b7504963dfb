# An example of routing for the alerts of rules.yml. Put your own receivers in place of the two webhooks.
route:
  receiver: nobody
  # If other labels than `cluster` tell your hosts apart, add them here and to each `equal` below.
  group_by: [cluster, instance]
  group_wait: 1m
  group_interval: 5m
  repeat_interval: 4h
  routes:
    - matchers: [severity="critical"]
      receiver: pager
    - matchers: [severity="warning"]
      receiver: chat
      repeat_interval: 24h

inhibit_rules:
  # A fault of the whole host covers those of its cards.
  - source_matchers: [alertname="TopoGpuFaulty", pci_bus_id=""]
    target_matchers: [alertname=~"Topo.*", pci_bus_id!=""]
    equal: [cluster, instance]
  # A faulty card needs no warning besides.
  - source_matchers: [alertname="TopoGpuFaulty"]
    target_matchers: [alertname=~"Topo.*", severity!="critical"]
    equal: [cluster, instance, pci_bus_id]
  # Whoever repairs a card stops the driver and the exporter, and may take the card out.
  - source_matchers: [alertname="TopoGpuFaulty"]
    target_matchers: [alertname=~"TopoDriverDown|TopoExporterDown|TopoExporterGone|TopoGpuMissing|TopoGpuCountDropped"]
    equal: [cluster, instance]
  - source_matchers: [alertname=~"TopoDriverDown|TopoGpuMissing"]
    target_matchers: [alertname=~"TopoExporterDown|TopoExporterGone|TopoGpusHidden"]
    equal: [cluster, instance]

receivers:
  - name: nobody
  - name: pager
    webhook_configs:
      - url: http://127.0.0.1:5001/pager
  - name: chat
    webhook_configs:
      - url: http://127.0.0.1:5001/chat
