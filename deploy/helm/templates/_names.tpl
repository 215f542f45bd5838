{{- define "tocsin.name" -}}
{{- ternary .Release.Name (printf "%s-tocsin" .Release.Name) (contains "tocsin" .Release.Name) | trunc 46 | trimSuffix "-" -}}
{{- end -}}

{{- define "tocsin.selector" -}}
app.kubernetes.io/name: tocsin
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "tocsin.labels" -}}
{{ include "tocsin.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Object metadata. Arguments: the root context and a name suffix. */}}
{{- define "tocsin.metadata" -}}
{{- $ := first . -}}
name: {{ include "tocsin.name" $ }}{{ with last . }}-{{ . }}{{ end }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "tocsin.labels" $ | nindent 2 }}
{{- end -}}

{{/* Recursively merges the second map into the first. Unlike `merge`, false, 0 and an empty list override. */}}
{{- define "tocsin.override" -}}
{{- $base := first . -}}
{{- range $key, $value := last . -}}
  {{- if and (kindIs "map" $value) (kindIs "map" (get $base $key)) -}}
    {{- include "tocsin.override" (list (get $base $key) $value) -}}
  {{- else -}}
    {{- $_ := set $base $key (deepCopy $value) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* The values of each service by name, with defaults applied. */}}
{{- define "tocsin.services" -}}
{{- $all := dict -}}
{{- range $name, $_ := .Files.Get "files/routes.json" | fromJson -}}
  {{- $service := dict "service" $name "enabled" true "database" (deepCopy $.Values.database) -}}
  {{- include "tocsin.override" (list $service $.Values.defaults) -}}
  {{- include "tocsin.override" (list $service (get $.Values.services $name | default dict)) -}}
  {{- $_ := set $all $name $service -}}
{{- end -}}
{{- toJson $all -}}
{{- end -}}

{{/* The values of each Deployment: the services, with one sender per channel. */}}
{{- define "tocsin.workloads" -}}
{{- $services := include "tocsin.services" . | fromJson -}}
{{- $all := omit $services "sender" -}}
{{- range $channel, $overrides := .Values.senders -}}
  {{- $sender := set (deepCopy $services.sender) "channel" $channel -}}
  {{- include "tocsin.override" (list $sender ($overrides | default dict)) -}}
  {{- if $sender.enabled -}}
    {{- $_ := set $all (printf "sender-%s" (replace "_" "-" $channel)) $sender -}}
  {{- end -}}
{{- end -}}
{{- toJson $all -}}
{{- end -}}

{{- define "tocsin.publicUrl" -}}
{{- .Values.publicUrl | default (.Values.ingress.host | empty | ternary "" (printf "https://%s" .Values.ingress.host)) -}}
{{- end -}}
