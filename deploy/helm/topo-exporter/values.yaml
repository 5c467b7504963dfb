image:
  # Required: where you pushed the image that deploy/Containerfile builds.
  repository: ""
  # The chart's appVersion if empty. To pin a digest, write TAG@sha256:DIGEST.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The exporter's settings. Every flag has a variable: --gpu.expected=8 is TOPO_GPU_EXPECTED: 8.
env: {}

metrics:
  # Adds dcgm-exporter's series, under the names of its release "4.8", of "4.9", or of both.
  dcgm: ""

# Asks the kubelet which pod holds each GPU. Its socket needs uid 0; without this the exporter runs as 65534.
podAttribution:
  enabled: true
  # The node's folder that holds the pod-resources socket.
  socketDir: /var/lib/kubelet/pod-resources

# Keeps the cards and faults that it has seen on the node, so that a new pod still knows of a lost card.
state:
  # If null, it is on when the pod runs as uid 0. As 65534, it needs a folder that this uid may write.
  enabled: null
  hostPath: /var/lib/topo-exporter

# Reads Xids and NVSwitch errors from the node's /dev/kmsg, which only a privileged container can open.
kernelLog:
  enabled: false

# The runtime class that injects NVIDIA's driver, where the default runtime does not.
runtimeClassName: ""

# none: no capabilities. mig: SYS_ADMIN, which NVIDIA's runtime demands for reading MIG slices. full: a privileged container.
privilege: none

# Takes the driver and /dev from the node, where no runtime injects them. Needs privilege: full.
hostDriver:
  # A folder of the node.
  path: ""
  # NVML, relative to that folder.
  library: lib64/libnvidia-ml.so.1

webConfig:
  # A Secret with the key web-config.yml, and a key for each file that it names.
  secretName: ""
  # Whether that file turns TLS on. The probes and the PodMonitor then use HTTPS.
  tls: false

# These two need the Prometheus Operator. Their labels must match your Prometheus's selectors.
podMonitor:
  enabled: false
  labels: {}
  interval: 15s
  # As in a PodMonitor's endpoint. honorLabels decides whether dcgm-exporter's series name their holder in pod or in exported_pod.
  honorLabels: false
  tlsConfig: {}
  basicAuth: {}
prometheusRule:
  enabled: false
  labels: {}

# One ConfigMap for each dashboard, for Grafana's sidecar.
dashboards:
  enabled: false
  # The release's namespace if empty.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}

# The rest are as in a pod.
resources:
  requests:
    cpu: 10m
    memory: 48Mi
  limits:
    cpu: 500m
    # A card that hangs or crashes is read by a process of its own, with its own copy of NVML.
    memory: 512Mi
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
priorityClassName: ""
podLabels: {}
podAnnotations: {}
