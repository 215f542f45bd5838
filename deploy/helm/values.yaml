image:
  repository: tocsin
  tag: ""  # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []  # Such as [{name: registry}].

# The URL at which recipients and providers reach Tocsin. Default: https:// and ingress.host.
publicUrl: ""

# The name of a Secret that you create, with these keys:
#   secret-key          at least 32 random characters
#   old-secret-keys     only during a rotation
#   database-password   the password of database.user
#   SERVICE-password    one for each of the eight services, with database.rolePerService
#   kafka-password      required with kafka.sasl.username
#   oidc-client-secret  required with oidc.issuer
existingSecret: tocsin

database:
  host: postgres
  port: 5432
  name: tocsin
  # Owns the tables, and needs CREATEROLE.
  user: tocsin
  passwordKey: database-password
  sslMode: require
  # A Secret with ca.crt, for the modes verify-ca and verify-full. Without it, verify-full uses the system CAs.
  caSecret: ""
  # If true, each service logs in as NAME_SERVICE, which can access only its schema, and only migrations use
  # the owner's password. If false, every service logs in as the owner and then switches role.
  rolePerService: true

kafka:
  bootstrapServers: ["kafka:9092"]
  tls:
    enabled: false
    caSecret: ""  # A Secret with ca.crt. Default: the system CA certificates.
    clientSecret: ""  # A Secret with tls.crt and tls.key, for mutual TLS.
  sasl:
    mechanism: ""  # PLAIN, SCRAM-SHA-256, SCRAM-SHA-512, OAUTHBEARER or AWS_MSK_IAM.
    username: ""  # For OAUTHBEARER, the client id. For AWS_MSK_IAM, empty to use the pod's IAM role.
    oauthTokenUrl: ""
    oauthScope: ""
    oauthExtensions: {}  # Such as {logicalCluster: lkc-1234, identityPoolId: pool-abcd}.
    awsRegion: ""
  # The first part of each topic and consumer group name. Releases that share a cluster need different ones.
  topicPrefix: tocsin
  # These three settings apply only when a topic is created.
  partitions: 4  # For the busiest topics. The others get a half or a quarter as many.
  replicationFactor: 0  # 0 means 3, or the broker count if that is lower.
  retention: 3d

# Single sign-on for the console. Register the redirect URI PUBLIC_URL/console/oidc/callback.
oidc:
  issuer: ""
  clientId: ""

# Private networks that providers, webhooks and fetch steps may connect to, such as an SMTP relay's.
outboundAllow: []

# Tenants whose `ses` providers may use the IAM role of the email sender's ServiceAccount.
awsRoleTenants: []

# If true, senders queue deliveries without calling providers. Use it after a database restore.
sendersPaused: false

# An OTLP/HTTP endpoint for traces, such as http://collector.observability:4318.
otlpEndpoint: ""

# Defaults for every Tocsin Deployment. Entries in `services` and `senders` can override them.
defaults:
  replicas: 1
  resources:
    # A process uses one core at most, so it needs no CPU limit.
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 1Gi}
  databaseConnections: 8
  env: {}  # Additional environment variables, such as {TOCSIN_LOG_LEVEL: debug}.
  # A ServiceAccount that you create, for example with an IAM role for MSK or SES. Hooks use this one.
  serviceAccountName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  # Requires keda.enabled. `replicas` is then the minimum replica count.
  autoscaling:
    enabled: true
    maxReplicas: 6
    lag: 500  # Target consumer lag per replica.
    due: 500  # Senders and the renderer: target number of due deliveries or queued renders per replica.

# A service can also override `database`, with any of host, port, name, user and passwordKey.
services:
  ingestion:
    replicas: 2
    # Its load is HTTP traffic, which consumer lag does not measure.
    autoscaling: {enabled: false}
  policy: {}
  scheduler: {}
  renderer:
    # Slow templates run in up to three worker processes, each limited to 1 GiB.
    resources:
      limits: {memory: 4Gi}
  inbox: {}
  ledger: {}
  admin:
    autoscaling: {enabled: false}
  # Applies to all senders.
  sender: {}

# One Deployment per channel. With `enabled: false`, a channel has no Deployment and its messages stay queued.
# `make generate` rewrites this list from the channel registry.
senders:
  email: {}
  sms: {}
  whatsapp: {}
  push: {}
  web_push: {}
  slack: {}
  teams: {}
  telegram: {}
  webhook: {}
  console: {}

# The nginx proxy that exposes the API on one address inside the cluster.
proxy:
  image: nginx:1.29-alpine
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 32Mi}
    limits: {memory: 256Mi}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  # The Ingress controller must accept 10 MiB bodies and must not buffer event streams.
  annotations: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}

securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may call the API, in addition to Tocsin's pods. Empty allows all.
  apiFrom: []
  metricsFrom: [{namespaceSelector: {}}]
  # Additional egress rules, for example for brokers whose advertised port differs from the bootstrap port,
  # or for the link-local agent of EKS Pod Identity.
  extraEgress: []

keda:
  enabled: false
  prometheusAddress: ""  # The URL of the Prometheus server that scrapes Tocsin.

monitoring:
  serviceMonitor: false
  alerts: false
  dashboard: false  # A ConfigMap for Grafana's sidecar.
  labels: {}  # Labels that your Prometheus uses to select these resources.
