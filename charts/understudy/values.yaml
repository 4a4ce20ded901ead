# One image holds the operator, the sidecar and the supervisor.
image:
  repository: local.test/understudy
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace. Each group gets copies, for its pods' sidecars.
  pullSecrets: []

# The namespaces in which groups work. By default, all.
watchNamespaces: []

# How long certificates and tokens last. Each is replaced after a quarter of that, so a group
# outlasts an operator outage of half of it. At least 10m.
credentialLifetime: 8760h

operator:
  replicas: 2
  logLevel: info
  resources:
    requests: {cpu: 20m, memory: 48Mi}
    limits: {memory: 256Mi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

sidecar:
  # A CPU limit would delay heartbeats, and memory follows the app's connections and files.
  resources:
    requests: {cpu: 50m, memory: 32Mi}

# The definitions are upgraded with the chart, and kept when it is uninstalled.
crds:
  install: true

monitoring:
  # These two need the Prometheus operator's definitions.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # Added to all three, for whatever selects them.
  labels: {}

networkPolicy:
  # Admits traffic to the operator's two ports, and to no other of its.
  operator: false
  # In these namespaces, which should deny by default, admits members' traffic to each other and
  # anyone's to their metrics. The policy isolates members, so the app's ports need one of yours.
  memberNamespaces: []
