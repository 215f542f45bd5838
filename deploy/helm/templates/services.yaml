{{- range $name := append (include "tocsin.services" . | fromJson | keys | sortAlpha) "proxy" }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tocsin.metadata" (list $ $name) | nindent 2 }}
spec:
  selector:
    {{- include "tocsin.selector" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $name }}
  ports:
    - {name: http, port: 8700, targetPort: http}
    {{- if ne $name "proxy" }}
    - {name: metrics, port: 9464, targetPort: metrics}
    {{- end }}
{{- end }}
