# docs/operating/kubernetes.md explains these by task.

image:
  repository: kvstore
  tag: "" # The chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

# The number of pods. Lower it with `helm upgrade` only, which first drains the pods that go.
replicas: 3
# The members in each pod. Each uses about one core. You can raise this later, but not lower it.
processes: 1

storage:
  size: 10Gi
  className: "" # The cluster's default.

# A member needs up to about 1 GiB. Without `limits.memory`, a pod's limit is that times `processes`,
# so set a limit too if you request more.
resources:
  requests: {cpu: 250m, memory: 512Mi}

# The label of a Kubernetes node that names its zone. A node without it is a zone of its own.
# With "", the chart needs no right to read nodes, and takes every node for a zone.
zoneLabel: topology.kubernetes.io/zone

# A secret with the keys cluster-secret, tokens.toml and metrics-token. Without one, the chart makes its own.
existingSecret: ""

tls:
  # A secret with the keys tls.crt, tls.key and ca.crt. It turns TLS on.
  secretName: ""

monitor:
  # A PodMonitor, for the Prometheus operator.
  enabled: false
  interval: 30s
  labels: {}

# Further flags of `kvstore node`, such as `max-value: 8MiB`.
flags:
  drain: 5s # Long enough for the services to stop sending requests.
  log-format: json

# How long a pod must have been ready before the next one restarts.
minReadySeconds: 10
clusterDomain: cluster.local
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
