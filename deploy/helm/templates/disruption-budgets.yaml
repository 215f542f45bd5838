{{- if .Values.disruptionBudget.enabled }}
{{- range $name := append (include "tocsin.workloads" . | fromJson | keys | sortAlpha) "proxy" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tocsin.metadata" (list $ $name) | nindent 2 }}
spec:
  maxUnavailable: {{ $.Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    {{- include "tocsin.podSelector" (list $ $name) | nindent 4 }}
{{- end }}
{{- end }}
