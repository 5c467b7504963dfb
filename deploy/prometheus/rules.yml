# Alerts and recording rules for topo-exporter. docs/alerts.md explains each.
#
# Every rule keeps only `instance` and the card or node, so a new exporter pod is not a new alert.
# A recorded 0 or 1 is written only while there is evidence, and alerts read the last one of the past
# five minutes: a restart or a late reading then neither resets nor resolves them.
groups:
  - name: topo-exporter.faults
    rules:
      # Only a card that needs the driver has these reasons. Its state will not do: an allocated card stays busy.
      - record: instance:topo_driver_down:bool
        expr: |
          max by (instance) (topo_nvml_status{status="ok"}) == bool 0
            and on (instance)
              topo_gpu_unavailable_reason{reason=~"no_driver|driver_mismatch|denied|driver_hung|unreadable"}
          or 0 * max by (instance) (topo_nvml_status{status="ok"})

      # A card that could not be read has not been shown to be sound. A dead driver has its own alert.
      - record: instance_gpu:topo_gpu_faulty:bool
        expr: |
          0 * max by (instance, pci_bus_id) (
            topo_gpu_unavailable_reason{reason=~"no_driver|driver_mismatch|denied|driver_hung"}
          )
          or max by (instance, pci_bus_id) (
            topo_gpu_state{state="faulty"} == 1
            or topo_gpu_state{state="faulty"}
              unless on (instance, pci_bus_id) topo_gpu_unavailable_reason{reason="unreadable"}
          )

      - alert: TopoGpuFaulty
        expr: last_over_time(instance_gpu:topo_gpu_faulty:bool[5m]) == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: GPU {{ $labels.pci_bus_id }} on {{ $labels.instance }} is faulty.
          # The reasons that hold now or, in a gap, those that held last.
          reason: >-
            {{ $held := printf `topo_gpu_unavailable_reason{instance=%q, pci_bus_id=%q,
            reason=~"lost|hung|reset_required|memory_fault|xid|fabric|hardware"}` $labels.instance $labels.pci_bus_id -}}
            {{ range $i, $each := printf "max by (reason) (%s or on () last_over_time(%s[10m]))" $held $held
            | query | sortByLabel "reason" }}{{ if $i }}, {{ end }}{{ $each.Labels.reason }}{{ end }}
          runbook_url: docs/alerts.md#topogpufaulty

      - alert: TopoDriverDown
        expr: last_over_time(instance:topo_driver_down:bool[5m]) == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: The NVIDIA driver on {{ $labels.instance }} does not work.
          reason: >-
            {{ range $i, $each := printf `max by (status) (last_over_time(topo_nvml_status{instance=%q,
            status!="ok"}[5m])) == 1` $labels.instance
            | query | sortByLabel "status" }}{{ if $i }}, {{ end }}{{ $each.Labels.status }}{{ end }}
          runbook_url: docs/alerts.md#topodriverdown

  # The other groups' alerts wait ten minutes or more, so once a minute is enough.
  - name: topo-exporter.health
    interval: 1m
    rules:
      - record: instance_gpu:topo_gpu_unknown:bool
        expr: |
          max by (instance, pci_bus_id) (
            topo_gpu_state{state="unknown"} unless on (instance, pci_bus_id) (
              topo_gpu_unavailable_reason{reason="unsupported"} unless on (instance, pci_bus_id)
                topo_gpu_unavailable_reason{reason=~"unreadable|allocation_unknown"}
            )
          )
          and on (instance) topo_nvml_status{status="ok"} == 1

      - alert: TopoGpuUnknown
        expr: last_over_time(instance_gpu:topo_gpu_unknown:bool[5m]) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.pci_bus_id }} on {{ $labels.instance }} has had no verdict for 15 minutes.
          reason: >-
            {{ range $i, $each := printf `max by (reason) (last_over_time(topo_gpu_unavailable_reason{instance=%q,
            pci_bus_id=%q, reason=~"unreadable|allocation_unknown"}[5m]))` $labels.instance $labels.pci_bus_id
            | query | sortByLabel "reason" }}{{ if $i }}, {{ end }}{{ $each.Labels.reason }}{{ end }}
          runbook_url: docs/alerts.md#topogpuunknown

      - alert: TopoGpuPcieWidthDegraded
        expr: |
          max by (instance, pci_bus_id) (last_over_time(topo_gpu_pcie_width[5m]))
          < max by (instance, pci_bus_id) (last_over_time(topo_gpu_pcie_max_width[5m]))
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.pci_bus_id }} on {{ $labels.instance }} has only {{ $value }} of its PCIe lanes.
          runbook_url: docs/alerts.md#topogpupciewidthdegraded

  - name: topo-exporter.presence
    interval: 1m
    rules:
      # A target is ours if its job says so or if it once served our metrics. A pod that cannot start may
      # be no target at all, and then only kube-state-metrics knows of it.
      - record: instance:topo_exporter_up:bool
        expr: |
          max by (instance) (
            topo_build_info
            or up{job=~".*topo-exporter.*"} == 0
            or up == 0 and on (job, instance) last_over_time(job_instance:topo_gpu_host:bool[1h])
            or 0 * label_replace(
              kube_pod_info{created_by_kind="DaemonSet", created_by_name=~".*topo-exporter.*", node!=""}
                unless on (namespace, pod) up,
              "instance", "$1", "node", "(.+)"
            )
          )

      # Whether the host has a card for the NVIDIA driver. It carries itself for as long as the exporter is down.
      - record: job_instance:topo_gpu_host:bool
        expr: |
          max by (job, instance) (
            topo_gpu_info
              unless on (instance, pci_bus_id) topo_gpu_unavailable_reason{reason=~"passthrough|other_driver"}
            or 0 * topo_build_info
          )
          or last_over_time(job_instance:topo_gpu_host:bool[1h]) and on (instance) instance:topo_exporter_up:bool == 0

      # Without a driver the count is the bus's, which may include cards that were never this exporter's.
      - record: instance:topo_gpus:max
        expr: |
          max by (instance) (topo_gpus)
          unless on (instance) (
            topo_nvml_status{status="ok"} == 0 and on (instance)
              topo_gpu_unavailable_reason{reason=~"no_driver|driver_mismatch|denied|driver_hung|unreadable"}
          )

      - alert: TopoExporterDown
        expr: instance:topo_exporter_up:bool == 0 and on (instance) job_instance:topo_gpu_host:bool == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: topo-exporter on {{ $labels.instance }} does not answer, so its GPUs are not watched.
          runbook_url: docs/alerts.md#topoexporterdown

      - alert: TopoExporterDown
        expr: instance:topo_exporter_up:bool == 0 unless on (instance) job_instance:topo_gpu_host:bool == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: topo-exporter on {{ $labels.instance }} does not answer.
          runbook_url: docs/alerts.md#topoexporterdown

      - alert: TopoGpuMissing
        expr: |
          max by (instance) (last_over_time(topo_gpus_expected[5m])) - last_over_time(instance:topo_gpus:max[5m]) > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} lacks {{ $value }} of its expected GPUs."
          runbook_url: docs/alerts.md#topogpumissing

      - alert: TopoGpuCountDropped
        expr: |
          max_over_time(instance:topo_gpus:max[1d]) - last_over_time(instance:topo_gpus:max[5m]) > 0
          unless on (instance) last_over_time(topo_gpus_expected[5m])
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} lacks {{ $value }} of the GPUs that it had in the past day."
          runbook_url: docs/alerts.md#topogpucountdropped

      - alert: TopoGpusHidden
        expr: |
          max by (instance) (last_over_time(topo_gpus_on_bus[5m])) > 0
          and last_over_time(instance:topo_gpus:max[5m]) == 0
          unless on (instance) topo_gpu_state{state="faulty"} == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: topo-exporter on {{ $labels.instance }} sees none of the {{ $value }} GPUs on the bus.
          runbook_url: docs/alerts.md#topogpushidden

  - name: topo-exporter.owners
    interval: 1m
    rules:
      # 0 only where a scheduler is asked and has answered.
      - record: instance_gpu:topo_gpu_allocated:bool
        expr: |
          max by (instance, pci_bus_id) (
            topo_gpu_allocation_info
            or 0 * topo_gpu_info
              and on (instance) topo_source_up{source=~"kubernetes|slurm"} == 1
              unless on (instance, pci_bus_id) topo_gpu_unavailable_reason{reason="allocation_unknown"}
          )

      - alert: TopoGpuAllocatedButIdle
        expr: |
          last_over_time(instance_gpu:topo_gpu_allocated:bool[5m]) == 1
          and max by (instance, pci_bus_id) (max_over_time(topo_gpu_utilization_ratio[5m])) == 0
        for: 1h
        labels:
          severity: info
        annotations:
          summary: GPU {{ $labels.pci_bus_id }} on {{ $labels.instance }} has been allocated but idle for an hour.
          holder: >-
            {{ range $i, $each := printf `max by (workload_namespace, workload)
            (topo_gpu_allocation_info{instance=%q, pci_bus_id=%q})` $labels.instance $labels.pci_bus_id
            | query | sortByLabel "workload" }}{{ if $i }}, {{ end -}}
            {{ $each.Labels.workload_namespace }}/{{ $each.Labels.workload }}{{ end }}
          runbook_url: docs/alerts.md#topogpuallocatedbutidle

      - alert: TopoGpuInUseButNotAllocated
        expr: |
          last_over_time(instance_gpu:topo_gpu_allocated:bool[5m]) == 0
          and on (instance, pci_bus_id) (
            last_over_time(topo_gpu_processes[5m]) > 0
            or last_over_time(topo_gpu_unavailable_reason{reason="unattributed_memory"}[5m])
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.pci_bus_id }} on {{ $labels.instance }} is in use, but the scheduler thinks it is free.
          runbook_url: docs/alerts.md#topogpuinusebutnotallocated

  - name: topo-exporter.capacity
    interval: 1m
    rules:
      # Cards that can never be available do not count, and a dead driver has its own alert.
      - record: instance:topo_gpu_available:max
        expr: |
          max by (instance) (
            topo_mig_available
            or topo_gpu_available unless on (instance, pci_bus_id)
              topo_gpu_unavailable_reason{reason=~"passthrough|other_driver|unsupported"}
          )
          and on (instance) topo_nvml_status{status="ok"} == 1

      # Nodes without CPUs are a GPU's memory, a slower tier, or empty.
      - record: instance_numa_node:topo_numa_node_memory_available:ratio
        expr: |
          max by (instance, numa_node) (
            topo_numa_node_memory_available_bytes / (topo_numa_node_memory_total_bytes > 0)
            and on (instance, numa_node) topo_numa_node_info{kind="cpu"}
          )

      - alert: TopoNoGpuAvailable
        expr: last_over_time(instance:topo_gpu_available:max[5m]) == 0
        for: 1h
        labels:
          severity: info
        annotations:
          summary: No GPU on {{ $labels.instance }} has been available for an hour.
          runbook_url: docs/alerts.md#toponogpuavailable

      - alert: TopoNumaNodeOutOfMemory
        expr: |
          last_over_time(instance_numa_node:topo_numa_node_memory_available:ratio[5m]) < 0.05
          and on (instance) last_over_time(instance_numa_node:topo_numa_node_memory_available:ratio[5m]) > 0.25
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            NUMA node {{ $labels.numa_node }} on {{ $labels.instance }} has {{ $value | humanizePercentage }}
            of its memory available, while another has room.
          runbook_url: docs/alerts.md#toponumanodeoutofmemory

  # A graph of the whole fleet reads these few series rather than several for each card.
  - name: topo-exporter.fleet
    interval: 1m
    rules:
      - record: state:topo_gpu_state:sum
        expr: sum by (state) (max by (instance, pci_bus_id, state) (topo_gpu_state))

      - record: model:topo_gpu_available:sum
        expr: |
          sum by (model) (
            max by (instance, pci_bus_id, model) (topo_gpu_info{model!=""})
            * on (instance, pci_bus_id) group_left () max by (instance, pci_bus_id) (topo_gpu_available)
          )
