{{- with .Values.ingress }}
{{- if .enabled }}
{{- $host := .host | default (urlParse $.Values.publicUrl).hostname }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "tocsin.metadata" (list $ "") | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ required "set ingress.host" $host | quote }}], secretName: {{ .tlsSecret | quote }}}
  {{- end }}
  rules:
    - host: {{ $host | quote }}
      http:
        paths:
          {{- /* The catch-all path is last, for controllers that use the first match. */}}
          {{- $routes := $.Files.Get "files/routes.json" | fromJson }}
          {{- range $table := list $routes (dict "admin" (list "/")) }}
          {{- range $service, $paths := $table }}
          {{- range $paths }}
          - path: {{ . }}
            pathType: Prefix
            backend:
              service: {name: {{ include "tocsin.name" $ }}-{{ $service }}, port: {name: http}}
          {{- end }}
          {{- end }}
          {{- end }}
{{- end }}
{{- end }}
