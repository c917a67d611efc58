# `./dev images` writes the digests into dist/images.yaml.
images:
  shore: {repository: "", digest: ""}
  cdc: {repository: "", digest: ""}
  pullSecrets: []

# The names of secrets that you make.
secrets:
  # hawser_mysql_password, hawser_postgres_dsn, hawser_evidence_key, and any other setting that is secret.
  roles: hawser
  # hawser_postgres_owner_dsn. Only the migration gets it.
  owner: hawser-owner
  # hawser_capture_password
  capture: hawser-capture
  # tls.crt and tls.key
  tls: hawser-tls

# The business MySQL.
mysql:
  host: ""
  port: 3306
  databases: [fleet]

# The shore's settings that are no secret and that the chart does not set. See docs/settings.md.
settings:
  temporal_address: temporal-frontend:7233
  drain_seconds: 10

gateway:
  replicas: 3
  autoscaling: {enabled: true, maxReplicas: 10, cpuPercent: 70}
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {cpu: "2", memory: 1Gi}
  service: {type: LoadBalancer, port: 8443, annotations: {}}

api:
  replicas: 3
  autoscaling: {enabled: true, maxReplicas: 5, cpuPercent: 70}
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {cpu: "2", memory: 1Gi}
  service: {type: ClusterIP, port: 8444, annotations: {}}
  # Who may call, as the peers of a network policy.
  allowFrom:
    - namespaceSelector: {}

worker:
  replicas: 3
  autoscaling: {enabled: true, maxReplicas: 5, cpuPercent: 70}
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {cpu: "2", memory: 1Gi}

kafka:
  storage: 50Gi
  storageClass: ""
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {cpu: "2", memory: 1Gi}

capture:
  # Debezium's own settings, on top of Hawser's. Quote numbers, or Helm would make floats of them.
  properties: {}
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {cpu: "2", memory: 2Gi}

nodeSelector: {}
tolerations: []
