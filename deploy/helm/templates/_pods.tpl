{{/* An environment variable from the Secret. Arguments: the variable name, the root context and the Secret key. */}}
{{- define "tocsin.secretVariable" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef:
      name: {{ (index . 1).Values.existingSecret | quote }}
      key: {{ index . 2 | quote }}
      optional: {{ eq (index . 2) "old-secret-keys" }}
{{- end -}}

{{/* A container's environment. Arguments: the root context, the service's values, and whether to connect as the database owner. */}}
{{- define "tocsin.env" -}}
{{- $ := index . 0 -}}
{{- $service := index . 1 -}}
{{- $db := $service.database -}}
{{- $asOwner := or (index . 2) (not $db.rolePerService) -}}
{{- $user := ternary $db.user (printf "%s_%s" $db.name $service.service) $asOwner -}}
{{- $ca := empty $db.caSecret | ternary "" "&sslrootcert=/etc/tocsin/database-ca/ca.crt" -}}
{{- $kafka := $.Values.kafka -}}
{{- $extensions := list -}}
{{- range $name, $value := $kafka.sasl.oauthExtensions -}}
{{- $extensions = append $extensions (printf "%s=%s" $name $value) -}}
{{- end -}}
{{- $oidc := eq $service.service "admin" | ternary $.Values.oidc dict -}}
{{- $env := dict
  "TOCSIN_PUBLIC_URL" (include "tocsin.publicUrl" $)
  "TOCSIN_INTERNAL_URL" (printf "http://%s-proxy:8700" (include "tocsin.name" $))
  "TOCSIN_DATABASE_URL" (printf "postgresql://%s@%s:%d/%s?sslmode=%s%s" (urlquery $user) $db.host (int $db.port) $db.name $db.sslMode $ca)
  "TOCSIN_DATABASE_CONNECTIONS" (int $service.databaseConnections)
  "TOCSIN_KAFKA__BOOTSTRAP_SERVERS" (join "," $kafka.bootstrapServers)
  "TOCSIN_KAFKA__TLS" $kafka.tls.enabled
  "TOCSIN_KAFKA__CA_FILE" (and $kafka.tls.caSecret "/etc/tocsin/kafka-ca/ca.crt")
  "TOCSIN_KAFKA__CERT_FILE" (and $kafka.tls.clientSecret "/etc/tocsin/kafka-client/tls.crt")
  "TOCSIN_KAFKA__KEY_FILE" (and $kafka.tls.clientSecret "/etc/tocsin/kafka-client/tls.key")
  "TOCSIN_KAFKA__SASL_MECHANISM" $kafka.sasl.mechanism
  "TOCSIN_KAFKA__SASL_USERNAME" $kafka.sasl.username
  "TOCSIN_KAFKA__OAUTH_TOKEN_URL" $kafka.sasl.oauthTokenUrl
  "TOCSIN_KAFKA__OAUTH_SCOPE" $kafka.sasl.oauthScope
  "TOCSIN_KAFKA__OAUTH_EXTENSIONS" (join "," $extensions)
  "TOCSIN_KAFKA__AWS_REGION" $kafka.sasl.awsRegion
  "TOCSIN_KAFKA__TOPIC_PREFIX" $kafka.topicPrefix
  "TOCSIN_KAFKA__PARTITIONS" (int $kafka.partitions)
  "TOCSIN_KAFKA__REPLICATION_FACTOR" (int $kafka.replicationFactor)
  "TOCSIN_KAFKA__RETENTION" $kafka.retention
  "TOCSIN_OIDC__ISSUER" $oidc.issuer
  "TOCSIN_OIDC__CLIENT_ID" $oidc.clientId
  "TOCSIN_OUTBOUND__ALLOW" (join "," $.Values.outboundAllow)
  "TOCSIN_OUTBOUND__AWS_ROLE_TENANTS" (join "," $.Values.awsRoleTenants)
  "TOCSIN_SENDERS_PAUSED" (and (eq $service.service "sender") $.Values.sendersPaused)
  "TOCSIN_METRICS_PORT" 9464
  "OTEL_EXPORTER_OTLP_ENDPOINT" $.Values.otlpEndpoint
-}}
{{- include "tocsin.override" (list $env $service.env) -}}
{{ include "tocsin.secretVariable" (list "TOCSIN_SECRET_KEY" $ "secret-key") }}
{{ include "tocsin.secretVariable" (list "TOCSIN_OLD_SECRET_KEYS" $ "old-secret-keys") }}
{{ include "tocsin.secretVariable" (list "TOCSIN_DATABASE_PASSWORD" $ (ternary $db.passwordKey (printf "%s-password" $service.service) $asOwner)) }}
{{- if $kafka.sasl.username }}
{{ include "tocsin.secretVariable" (list "TOCSIN_KAFKA__SASL_PASSWORD" $ "kafka-password") }}
{{- end }}
{{- if $oidc.issuer }}
{{ include "tocsin.secretVariable" (list "TOCSIN_OIDC__CLIENT_SECRET" $ "oidc-client-secret") }}
{{- end }}
{{- range $name, $value := $env }}
{{- if $value }}
- {name: {{ $name | quote }}, value: {{ $value | quote }}}
{{- end }}
{{- end }}
{{- end -}}

{{/* The certificate Secrets to mount, by directory name. */}}
{{- define "tocsin.certificates" -}}
{{- $tls := .Values.kafka.tls -}}
{{- range $directory, $secret := dict "database-ca" .Values.database.caSecret "kafka-ca" $tls.caSecret "kafka-client" $tls.clientSecret }}
{{- if $secret }}
{{ $directory }}: {{ $secret | quote }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Arguments: the root context and the service's values. */}}
{{- define "tocsin.container" -}}
{{- $ := first . -}}
image: {{ printf "%s:%s" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
securityContext: {{ toJson $.Values.securityContext }}
resources: {{ toJson (last .).resources }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- range $directory, $_ := include "tocsin.certificates" $ | fromYaml }}
  - {name: {{ $directory }}, mountPath: /etc/tocsin/{{ $directory }}, readOnly: true}
  {{- end }}
{{- end -}}

{{- define "tocsin.volumes" -}}
- {name: tmp, emptyDir: {sizeLimit: 64Mi}}
{{- range $directory, $secret := include "tocsin.certificates" . | fromYaml }}
- {name: {{ $directory }}, secret: {secretName: {{ $secret | quote }}}}
{{- end }}
{{- end -}}

{{/* Arguments: the root context and the service's values. */}}
{{- define "tocsin.pod" -}}
{{- $ := first . -}}
automountServiceAccountToken: false
# A Service named tocsin would otherwise set TOCSIN_PORT.
enableServiceLinks: false
securityContext: {{ toJson $.Values.podSecurityContext }}
imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
{{- range $key, $value := pick (last .) "serviceAccountName" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end -}}

{{/* The pod selector of a Deployment. Arguments: the root context and the Deployment name. */}}
{{- define "tocsin.podSelector" -}}
matchLabels:
  {{- include "tocsin.selector" (first .) | nindent 2 }}
  tocsin/deployment: {{ last . }}
{{- end -}}

{{/* Topology spread constraints. Arguments: the root context and the Deployment name. */}}
{{- define "tocsin.spread" -}}
- maxSkew: 1
  topologyKey: kubernetes.io/hostname
  whenUnsatisfiable: ScheduleAnyway
  labelSelector:
    {{- include "tocsin.podSelector" . | nindent 4 }}
{{- end -}}
