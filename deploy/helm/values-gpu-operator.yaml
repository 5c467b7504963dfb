# For nodes that NVIDIA's GPU Operator manages.

# The Operator's runtime class injects the driver. With its NRI plugin there is no such class: see docs/kubernetes.md.
runtimeClassName: nvidia

env:
  # An open session would keep the Operator from unloading the driver or changing MIG.
  TOPO_NVML_SESSION: per-scrape
  # With DRA, these pods of the Operator hold admin-access claims on cards that they do not use.
  TOPO_GPU_IGNORE_WORKLOADS: nvidia-dcgm-*,nvidia-dra-validator-*

# The Operator sets this label on GPU nodes, also where its DCGM exporter is off, and pauses it during a driver upgrade.
# The pod is then replaced, and so gets the new driver's library.
nodeSelector:
  nvidia.com/gpu.deploy.dcgm-exporter: "true"
