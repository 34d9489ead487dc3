# standalone: a StatefulSet of its own, for MQTT or Kafka.
# workers: a Deployment with no lasting volume, for Kafka sources with a state_topic.
# sidecar: a patch that adds afterwrite to the database's StatefulSet.
mode: standalone

image:
  # Build the Dockerfile, push it, and name it here.
  repository: afterwrite
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# afterwrite.toml. The chart sets data_dir, trigger_root_dir, instance_id and admin.listen. A change is reloaded.
config: ""
# Files beside it, by name: scripts, Avro schemas, mqtt_source.yaml.
files: {}
# "[::]" in a cluster with IPv6.
listenAddress: 0.0.0.0

# Variables for ${NAME} in the configuration, each from a Secret: NAME: {secret: …, key: …}
secretEnv: {}
# Secrets to mount, each at /etc/secrets/<name>, for keys such as password_file and tls.ca_file.
secretFiles: []

resources:
  requests:
    cpu: 50m
    memory: 64Mi
  limits:
    memory: 512Mi

securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
  seccompProfile:
    type: RuntimeDefault
# The group that gets the pod's volumes. Set it to null if the database's pod has one.
fsGroup: 65532
# How long the pod has to stop. As a sidecar we stop after the database, so it must cover that and shutdown_timeout.
# The default is shutdown_timeout plus 22, or as a sidecar plus 120. It does not shorten what the database's pod has.
terminationGracePeriodSeconds: null

standalone:
  replicas: 1
  # Kubernetes refuses a change to these after the install. docs/guides/kubernetes.md says how to enlarge the volumes.
  storage:
    # For journal.max_size, which is 10GiB by default, the state and the dead letters.
    size: 12Gi
    className: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

workers:
  # The scaler sets this while it is enabled. Workers beyond the number of partitions stay idle.
  replicas: 2
  # How many workers a drain may take at once, as a number or a share such as "25%". null makes no disruption budget.
  maxUnavailable: 1
  # Scales by the lag of the first source's group. This needs KEDA.
  scaler:
    enabled: false
    minReplicas: 1
    maxReplicas: 10
    # Uncommitted records for each worker. Keep it above what one worker reads between two commits, which is up to 30 s.
    lag: 100000
    # Further settings of KEDA's Kafka scaler, such as tls, and the TriggerAuthentication that has its login.
    metadata: {}
    authenticationRef: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

sidecar:
  # The database's StatefulSet, and labels that select its pods.
  statefulSet: ""
  podLabels: {}
  # The volume of that pod which has the database's log, and where we see it, read-only. To heal gaps, it must
  # also have IoTDB's data and system folders, as its usual volume does.
  databaseVolume: data
  databasePath: /iotdb/data
  # For Cassandra: the folder within that volume whose segments we delete, such as cdc_raw.
  writableFolder: ""
  # A lasting volume of that pod for data_dir, which is its folder afterwrite. The default is the database's.
  dataVolume: ""

# These two need the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  # For a configuration with admin.tls.
  tlsConfig: {}
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap that Grafana's sidecar picks up.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
