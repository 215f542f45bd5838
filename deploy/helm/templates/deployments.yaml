{{- range $name, $workload := include "tocsin.workloads" . | fromJson }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tocsin.metadata" (list $ $name) | nindent 2 }}
spec:
  {{- if not (and $.Values.keda.enabled $workload.autoscaling.enabled) }}
  replicas: {{ $workload.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    {{- include "tocsin.podSelector" (list $ $name) | nindent 4 }}
  template:
    metadata:
      labels:
        {{- include "tocsin.labels" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $workload.service }}
        tocsin/deployment: {{ $name }}
      annotations: {{ toJson $workload.podAnnotations }}
    spec:
      {{- include "tocsin.pod" (list $ $workload) | nindent 6 }}
      # Allows in-flight requests, batches and provider calls to finish.
      terminationGracePeriodSeconds: 45
      topologySpreadConstraints:
        {{- include "tocsin.spread" (list $ $name) | nindent 8 }}
      volumes:
        {{- include "tocsin.volumes" $ | nindent 8 }}
      containers:
        - name: {{ $workload.service }}
          {{- include "tocsin.container" (list $ $workload) | nindent 10 }}
          args: [serve, {{ $workload.service }}{{ with $workload.channel }}, --channels, {{ . }}{{ end }}]
          env:
            {{- include "tocsin.env" (list $ $workload false) | nindent 12 }}
          ports:
            - {name: http, containerPort: 8700}
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Requests continue to arrive until the endpoint removal has propagated to every node.
            preStop:
              exec: {command: [sleep, "5"]}
{{- end }}
