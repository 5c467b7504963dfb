# For nodes that NVIDIA's GPU Operator manages.

# The Operator's runtime class injects the driver. With its NRI plugin there is no such class: see docs/kubernetes.md.
runtimeClassName: nvidia

env:
  # With DRA, these pods of the Operator hold admin-access claims on cards that they do not use.
  TOPO_GPU_IGNORE_WORKLOADS: nvidia-dcgm-*,nvidia-dra-validator-*

# The Operator sets this label on GPU nodes, also where its DCGM exporter is off, and pauses it during a driver upgrade
# or a MIG change. The pod then goes and lets go of the driver, and its successor gets the new driver's library.
nodeSelector:
  nvidia.com/gpu.deploy.dcgm-exporter: "true"
