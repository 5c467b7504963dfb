image:
  # Required: where you pushed the image that deploy/Containerfile builds.
  repository: ""
  # The chart's appVersion if empty. To pin a digest, write TAG@sha256:DIGEST.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

nameOverride: ""
fullnameOverride: ""
# Labels for every object.
commonLabels: {}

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

# Taints a node while it has a faulty GPU. This needs Node Feature Discovery, with its taints enabled.
quarantine:
  enabled: false
  # The taint ends once every card has been sound for this long.
  recoverAfter: 30m
  # The node's folder from which Node Feature Discovery reads feature files.
  featuresDir: /etc/kubernetes/node-feature-discovery/features.d

# The runtime class that injects NVIDIA's driver, where the default runtime does not.
runtimeClassName: ""

# none: no capabilities. mig: SYS_ADMIN, which NVIDIA's runtime demands for reading MIG slices in its legacy mode. full: a privileged container.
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

# The exporter needs no permission. An account of its own is for policies that name one, such as OpenShift's.
serviceAccount:
  create: false
  name: ""
  annotations: {}

# The ServiceMonitor turns this on too.
service:
  enabled: false
  type: ClusterIP
  port: 10074
  labels: {}
  annotations: {}

# Allows connections only to the exporter's port, and none from the exporter.
networkPolicy:
  enabled: false
  # Who may connect, as in an ingress rule. If empty, everyone may.
  from: []

# These three need the Prometheus Operator, and their labels must match your Prometheus's selectors. Enable one monitor.
# A monitor's other keys are as in its endpoint. The relabelings come after the chart's own.
podMonitor:
  enabled: false
  labels: {}
  interval: 15s
  scrapeTimeout: ""
  honorLabels: false
  relabelings: []
  metricRelabelings: []
  tlsConfig: {}
  basicAuth: {}
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
  scrapeTimeout: ""
  honorLabels: false
  relabelings: []
  metricRelabelings: []
  tlsConfig: {}
  basicAuth: {}
prometheusRule:
  enabled: false
  labels: {}
  # Labels for every alert.
  additionalRuleLabels: {}
  # Alerts to leave out, as in TopoNoGpuAvailable: true.
  disabled: {}
  # The URL of your copy of the repository, which is put before each runbook_url.
  runbookUrl: ""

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
  # A node that is tainted to keep jobs off it is the one to watch.
  - operator: Exists
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
priorityClassName: ""
podLabels: {}
podAnnotations: {}
updateStrategy:
  rollingUpdate:
    # With the default of 1, one node whose driver stops the pod would stall the fleet's upgrade.
    maxUnavailable: 25%
# Each key of these two replaces the chart's own, and null removes it.
podSecurityContext: {}
securityContext: {}
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
