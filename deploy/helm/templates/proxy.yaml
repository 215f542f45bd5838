{{- $configuration := .Files.Get "files/nginx.conf" | replace "RELEASE" (include "tocsin.name" .) -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tocsin.metadata" (list $ "proxy") | nindent 2 }}
data:
  nginx.conf: |
    {{- $configuration | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tocsin.metadata" (list $ "proxy") | nindent 2 }}
spec:
  replicas: {{ .Values.proxy.replicas }}
  selector:
    {{- include "tocsin.podSelector" (list $ "proxy") | nindent 4 }}
  template:
    metadata:
      labels:
        {{- include "tocsin.labels" $ | nindent 8 }}
        app.kubernetes.io/component: proxy
        tocsin/deployment: proxy
      annotations: {{ set (deepCopy .Values.defaults.podAnnotations) "tocsin/configuration" (sha256sum $configuration) | toJson }}
    spec:
      {{- include "tocsin.pod" (list $ .Values.defaults) | nindent 6 }}
      topologySpreadConstraints:
        {{- include "tocsin.spread" (list $ "proxy") | nindent 8 }}
      volumes:
        - {name: tmp, emptyDir: {sizeLimit: 64Mi}}
        - {name: configuration, configMap: {name: {{ include "tocsin.name" . }}-proxy}}
      containers:
        - name: proxy
          image: {{ .Values.proxy.image | quote }}
          command: [nginx, -p, /tmp, -c, /etc/tocsin/nginx.conf, -e, stderr]
          securityContext: {{ toJson .Values.securityContext }}
          resources: {{ toJson .Values.proxy.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: configuration, mountPath: /etc/tocsin, readOnly: true}
          ports:
            - {name: http, containerPort: 8700}
          readinessProbe:
            tcpSocket: {port: http}
          livenessProbe:
            tcpSocket: {port: http}
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
