# Build the image from deploy/Dockerfile, and push it where the cluster can pull it.
# Another release of Tokenyard or Ray is a new Ray cluster, which replaces every worker at once.
image:
  repository: tokenyard
  tag: ""  # Default: the chart's appVersion, a hyphen and the device.
  pullPolicy: IfNotPresent
  pullSecrets: []

# A name on the Hugging Face Hub, or a folder in one of extraVolumes.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# Several models, in place of that one. Each has its own flags: [{model: Qwen/Qwen3-8B, workers: 2}, ...]
models: []
# Flags for both the frontends and the supervisor, such as served-model-name and revision.
flags: {}

# How a change to the models, the flags or frontend.files takes effect. With restart, `helm upgrade` restarts what uses
# them. With reload it only changes their files, and `tokenyard reload` then applies those with no failed stream.
applyChanges: restart
# true if pods have only IPv6 addresses.
ipv6: false

device: cuda  # or cpu
logFormat: json
logLevel: info

# What is left empty is generated, and kept across upgrades.
secrets:
  clusterSecret: ""
  apiKeys: []
  adminKeys: []
  hfToken: ""  # For gated models. Never generated.
  # A Secret of your own, in place of all those. Its keys: cluster-secret, api-keys (separated by spaces),
  # metrics-key (one of those, for the ServiceMonitor) and, if need be, admin-keys and hf-token. A frontend does not
  # start with api-keys or admin-keys empty: to have no admin key, leave that one out.
  existingSecret: ""

# frontend, router, head and node also take extraArgs, env, nodeSelector, tolerations, affinity, podAnnotations,
# priorityClassName and runtimeClassName.

frontend:
  flags: {}  # Of `tokenyard frontend`, such as allowed-origins and chat-template.
  files: {}  # Names and contents, which appear in /etc/tokenyard.
  tlsSecret: ""  # A Secret of the type kubernetes.io/tls, with which to serve HTTPS. A reload takes a renewed one.
  replicas: 2  # With autoscaling, the least.
  autoscaling:
    enabled: true
    maxReplicas: 8
    targetCpuPercent: 60
  service:
    type: ClusterIP
    port: 8000
    annotations: {}
  # A pod that is ending takes requests for this long, until every proxy has heard of it.
  preStopSeconds: 10
  resources:
    requests: {cpu: 1, memory: 512Mi}

router:
  resources:
    requests: {cpu: 500m, memory: 256Mi}

# The Ray head. The workers serve on while it restarts, provided that it finds its state again.
head:
  # The state is on a claim of 1Gi, of this class. Empty is the cluster's default class.
  stateStorageClass: ""
  # A volume in place of that claim. With {emptyDir: {}}, replacing the head's pod replaces every worker at once.
  stateVolume: {}
  resources:
    requests: {cpu: 500m, memory: 1Gi}

# It runs in the head's pod. Changing its flags restarts it alone.
supervisor:
  # Of `tokenyard supervisor`: workers (1 by default), max-workers, prefill-workers, tensor-parallel, engine, dtype, ...
  flags: {}
  extraArgs: []
  resources:
    requests: {cpu: 250m, memory: 512Mi}

# The Ray nodes, in which the workers run.
node:
  replicas: 1  # null leaves the number to an autoscaler of your own.
  gpus: 1  # Of each pod, where the device is cuda.
  # A new pod counts as ready only after this long, so that its workers have loaded the model before the next one goes.
  warmUpSeconds: 120
  # A pod that is ending has this long to move its streams to other workers.
  drainSeconds: 300
  # 1 and 0 keep every worker through an update, and need a spare pod's GPUs. A lone pod has no other way.
  maxSurge: 0
  maxUnavailable: 1
  sharedMemory: 2Gi  # /dev/shm, for NCCL and Ray.
  # Where models and compiled kernels are kept, such as {persistentVolumeClaim: {claimName: models}}. Default: emptyDir.
  cacheVolume: {}
  # The disk that a pod asks for, if it has no cacheVolume: all the models' weights, and 5Gi for kernels and logs.
  cacheSize: 25Gi
  # LD_LIBRARY_PATH, where the device is cuda. GKE mounts the driver here. Empty keeps the image's own.
  libraryPath: /usr/local/nvidia/lib64
  resources:
    requests: {cpu: 4, memory: 16Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# For every pod that reads the model: the frontends, the head and the nodes.
extraVolumes: []
extraVolumeMounts: []

networkPolicy:
  enabled: true
  clients: []  # The peers that may reach the API. Empty is anyone.
  scrapers:  # The peers that may read metrics.
    - namespaceSelector: {}

# The most pods that may be evicted at once. null is no budget, and 0 makes `kubectl drain` wait for you.
disruptionBudgets:
  frontend: 1
  node: 1
  head: null

monitoring:
  serviceMonitor: false  # These two need the Prometheus Operator.
  prometheusRule: false
  dashboard: false  # A ConfigMap with the label that Grafana's sidecar looks for.
  labels: {}  # For all three.
  interval: 15s
  tlsConfig: {}  # The ServiceMonitor's, with frontend.tlsSecret: a serverName, and a ca if it is your own.

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
