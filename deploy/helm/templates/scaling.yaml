{{- if .Values.keda.enabled }}
{{- $prometheus := required "set keda.prometheusAddress" .Values.keda.prometheusAddress }}
{{- $prefix := .Values.kafka.topicPrefix | default "tocsin" | replace "." "[.]" }}
{{- range $name, $workload := include "tocsin.workloads" . | fromJson }}
{{- if $workload.autoscaling.enabled }}
{{- $scope := printf `namespace="%s",job="%s-%s"` $.Release.Namespace (include "tocsin.name" $) $workload.service }}
{{- $topics := empty $workload.channel | ternary "" (printf `,topic=~"%s[.]deliveries[.]%s[.].*"` $prefix $workload.channel) }}
{{- $queries := dict "lag" (printf `sum(tocsin_consumer_lag{%s%s})` $scope $topics) }}
{{- with and (not $.Values.sendersPaused) $workload.channel }}
{{- /* Use max, because every replica reports the same table. */}}
{{- $_ := set $queries "due" (printf `sum(max by (lane) (tocsin_deliveries_due{%s,channel="%s"}))` $scope .) }}
{{- end }}
{{- if eq $workload.service "renderer" }}
{{- /* Requests that wait for the worker pool are in a table, so consumer lag does not include them. */}}
{{- $_ := set $queries "due" (printf `max(tocsin_render_queue_size{%s})` $scope) }}
{{- end }}
{{- $metadata := include "tocsin.metadata" (list $ $name) | fromYaml }}
{{- /* KEDA prepends keda-hpa- to the name, and the result must fit in a 63-character label. */}}
{{- if gt (len $metadata.name) 54 }}
{{- $_ := set $metadata "name" (printf "%s-%s" ($metadata.name | trunc 45 | trimSuffix ".") ($metadata.name | sha256sum | trunc 8)) }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{ toJson $metadata }}
spec:
  scaleTargetRef:
    name: {{ include "tocsin.name" $ }}-{{ $name }}
  # At least one replica is required, because the replicas export the scaling metrics.
  minReplicaCount: {{ max 1 $workload.replicas }}
  maxReplicaCount: {{ max $workload.replicas $workload.autoscaling.maxReplicas }}
  triggers:
    {{- range $metric, $query := $queries }}
    - type: prometheus
      name: {{ $metric }}
      metadata:
        serverAddress: {{ $prometheus | quote }}
        query: {{ $query | quote }}
        threshold: {{ get $workload.autoscaling $metric | int | quote }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
