image:
  # Required: where you pushed the image that deploy/Dockerfile builds.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The Secret that holds TOOLWAY_ADMIN_TOKEN, TOOLWAY_CLUSTER_TOKEN, TOOLWAY_RETRIEVAL_TOKEN, TOOLWAY_SECRET_KEY
# and perhaps TOOLWAY_READ_ONLY_TOKEN. The chart never makes it: a key made anew would lock the store.
secretName: toolway

# Where agents reach the gateway. If empty, the ingress's host, or else the workers' Service.
publicUrl: ""
clusterDomain: cluster.local
# For every container, such as OTEL_EXPORTER_OTLP_ENDPOINT or HTTPS_PROXY.
env: []

# The links between the services. Required: exactly one of the three.
tls:
  # A cert-manager issuer that fills in ca.crt, such as {name: my-ca, kind: ClusterIssuer}.
  issuer: {}
  # Or a Secret with tls.crt, tls.key and ca.crt. docs/operations/deploy.md lists the names that it must hold.
  secretName: ""
  # Or no TLS, where a mesh encrypts.
  plaintext: false

etcd:
  # If empty, one control plane keeps its config in SQLite, on a volume.
  endpoints: []
  prefix: /toolway/
  # A Secret with username and password.
  authSecretName: ""
  # A Secret with ca.crt and, with clientCertificate, tls.crt and tls.key.
  tlsSecretName: ""
  clientCertificate: false

history:
  # A Secret whose key `url` is the URL of a PostgreSQL for the call history. If empty, each control plane
  # keeps its part on its volume. Its bounds are flags, for `control.args`.
  secretName: ""

control:
  # On etcd only.
  replicas: 2
  # For each replica's SQLite files: the config without etcd, and the call history without PostgreSQL.
  storage: {size: 2Gi, className: ""}
  # Where browsers reach the console, if you put a proxy before it. The proxy needs a client certificate from
  # the links' authority. Without this, the console is on the pod's loopback, for `kubectl port-forward`.
  consoleUrl: ""
  args: []
  env: []
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  # Added to the pod's spec, such as nodeSelector or tolerations.
  podSpec: {}
  podAnnotations: {}

retrieval:
  replicas: 2
  # For --milvus or --lucene in `args`: the tag of the image built with `--target engines`.
  imageTag: ""
  # Keeps the model and the embeddings. With an empty size they are fetched and computed at each start.
  storage: {size: 2Gi, className: ""}
  args: []
  env: []
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  podSpec: {}
  podAnnotations: {}

worker:
  # Without autoscaling only.
  replicas: 2
  autoscaling: {enabled: true, min: 2, max: 10, cpuPercent: 60}
  # How long calls may finish when a pod ends.
  drainSeconds: 30
  # A Secret with tls.crt and tls.key, to serve MCP itself over HTTPS.
  tlsSecretName: ""
  service: {type: ClusterIP, annotations: {}}
  # With a host, edge workers open their links to it on port 8405, through a Service of its own.
  relay:
    host: ""
    service: {type: LoadBalancer, annotations: {}}
  args: []
  env: []
  # A worker is one process, and uses one core at most.
  resources:
    requests: {cpu: "1", memory: 512Mi}
  podSpec: {}
  podAnnotations: {}

# For MCP alone. The admin API and the console stay inside the cluster.
ingress:
  host: ""
  className: ""
  # A Secret with the host's certificate. If empty, the controller's default serves.
  tlsSecretName: ""
  annotations: {}

# Makes a PodMonitor for the Prometheus operator.
podMonitor:
  enabled: false
  labels: {}
