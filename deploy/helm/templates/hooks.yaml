{{- $services := include "tocsin.services" . | fromJson }}
{{- /* Group the services by database, so that each database is migrated once. */}}
{{- $databases := dict }}
{{- range $name, $workload := $services }}
{{- $key := toJson $workload.database }}
{{- $_ := set $databases $key (append (get $databases $key | default list) $name) }}
{{- end }}
{{- range $command, $hook := dict "migrate" "pre-install,pre-upgrade" "check" "test" }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "tocsin.metadata" (list $ $command) | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $hook }}
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  backoffLimit: {{ eq $command "migrate" | ternary 3 0 }}
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels:
        {{- include "tocsin.labels" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $command }}
      annotations: {{ toJson $.Values.defaults.podAnnotations }}
    spec:
      {{- include "tocsin.pod" (list $ $.Values.defaults) | nindent 6 }}
      restartPolicy: Never
      volumes:
        {{- include "tocsin.volumes" $ | nindent 8 }}
      initContainers:
        # Invalid settings fail the release before any change is made.
        - name: settings
          {{- include "tocsin.container" (list $ $.Values.defaults) | nindent 10 }}
          args: [check, --offline]
          env:
            {{- include "tocsin.env" (list $ $services.admin true) | nindent 12 }}
      containers:
        {{- range $_, $names := $databases }}
        {{- $first := get $services (first $names) }}
        - name: {{ $command }}-{{ first $names }}
          {{- include "tocsin.container" (list $ $.Values.defaults) | nindent 10 }}
          args: {{ prepend $names $command | toJson }}
          env:
            {{- include "tocsin.env" (list $ $first true) | nindent 12 }}
            {{- range and $first.database.rolePerService (eq $command "migrate") | ternary $names list }}
            {{- include "tocsin.secretVariable" (list (printf "TOCSIN_ROLE_PASSWORDS__%s" (upper .)) $ (printf "%s-password" .)) | nindent 12 }}
            {{- end }}
        {{- end }}
{{- end }}
