{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $ports := list }}
{{- range include "tocsin.services" $ | fromJson }}
{{- $ports = append $ports (int .database.port) }}
{{- end }}
{{- range $.Values.kafka.bootstrapServers }}
{{- $ports = append $ports (splitList ":" . | last | int) }}
{{- end }}
{{- if eq $.Values.kafka.sasl.mechanism "AWS_MSK_IAM" }}
{{- $ports = append $ports 443 }}
{{- end }}
{{- range compact (list $.Values.otlpEndpoint $.Values.kafka.sasl.oauthTokenUrl $.Values.oidc.issuer) }}
{{- $url := urlParse . }}
{{- $ports = append $ports (regexFind ":[0-9]+$" $url.host | trimPrefix ":" | default (eq $url.scheme "https" | ternary 443 80) | int) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tocsin.metadata" (list $ "") | nindent 2 }}
spec:
  # Excludes hook Jobs: during an upgrade they run under the previous policy, which may not allow a new
  # database port.
  podSelector:
    matchLabels:
      {{- include "tocsin.selector" $ | nindent 6 }}
    matchExpressions:
      - {key: tocsin/deployment, operator: Exists}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 8700}]
      from: [&tocsinPods {podSelector: {matchLabels: {{ include "tocsin.selector" $ | fromYaml | toJson }}}}]
    - ports: [{port: 8700}]
      from: {{ toJson .apiFrom }}
    - ports: [{port: 9464}]
      from: {{ toJson .metricsFrom }}
  egress:
    - ports: [{port: 8700}]
      to: [*tocsinPods]
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    # PostgreSQL, Kafka, its token endpoint or AWS STS, the trace collector and the sign-in provider.
    - ports:
        {{- range uniq $ports }}
        - port: {{ . }}
        {{- end }}
    {{- range .extraEgress }}
    - {{ toJson . }}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tocsin.metadata" (list $ "outbound") | nindent 2 }}
spec:
  # The services that call providers, run fetch steps, publish to Centrifugo, or read the clusters and schema
  # registries of sources. Tocsin's SSRF protection checks the addresses that tenants supply.
  podSelector:
    matchLabels:
      {{- include "tocsin.selector" $ | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [sender, scheduler, inbox, ingestion]}
  policyTypes: [Egress]
  egress:
    - to:
        - ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}
        - ipBlock: {cidr: "::/0", except: ["fe80::/10", "fd00:ec2::/32"]}
        {{- if $.Values.outboundAllow }}
        # Some network plugins do not match pods by ipBlock.
        - namespaceSelector: {}
        {{- end }}
{{- end }}
{{- end }}
