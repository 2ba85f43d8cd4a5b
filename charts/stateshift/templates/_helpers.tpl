{{- define "stateshift.name" -}}
{{ contains "stateshift" .Release.Name | ternary .Release.Name (print .Release.Name "-stateshift") | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* For what may lie outside the release's namespace, where another release could have the same name. */}}
{{- define "stateshift.qualifiedName" -}}
{{ include "stateshift.name" . }}.{{ .Release.Namespace }}
{{- end }}

{{- define "stateshift.selector" -}}
app.kubernetes.io/name: stateshift
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "stateshift.labels" -}}
{{ include "stateshift.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "stateshift.metadata" -}}
name: {{ include "stateshift.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "stateshift.labels" . | nindent 2 }}
{{- end }}

{{- define "stateshift.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (include "stateshift.name" .) | quote }}
{{- end }}

{{/* A JSON list, empty for the whole cluster. */}}
{{- define "stateshift.namespaces" -}}
{{- $watch := .Values.watch }}
{{- if and $watch.allNamespaces $watch.namespaces }}
{{- fail "Set watch.namespaces or watch.allNamespaces, not both." }}
{{- end }}
{{- $watch.allNamespaces | ternary list ($watch.namespaces | default (list .Release.Namespace)) | toJson }}
{{- end }}

{{/* Given the chart, the name of a value, and a namespace that the value grants something to. */}}
{{- define "stateshift.requireWatched" -}}
{{- $watched := include "stateshift.namespaces" (index . 0) | fromJsonArray }}
{{- if and $watched (not (has (index . 2) $watched)) }}
{{- fail (printf "%s names the namespace %s, which is not watched. Add it to watch.namespaces." (index . 1) (index . 2)) }}
{{- end }}
{{- end }}

{{- define "stateshift.image" -}}
{{- $image := .Values.image }}
{{- required "Set image.repository to where you pushed the image. docs/install.md shows how to build it." $image.repository }}
{{- if $image.digest }}@{{ $image.digest }}{{ else }}:{{ $image.tag | default .Chart.AppVersion }}{{ end }}
{{- end }}

{{- define "stateshift.arguments" -}}
- operator
- --metrics-port=8080
- --log-level={{ .Values.logLevel }}
- --state-memory={{ .Values.stateMemory | int }}
{{- range include "stateshift.namespaces" . | fromJsonArray }}
- --namespace={{ . }}
{{- else }}
- --all-namespaces
{{- end }}
{{- if gt (int .Values.replicas) 1 }}
- --leader-elect
- --lease={{ include "stateshift.name" . }}
{{- end }}
{{- range .Values.allow.endpoints }}
- {{ print "--allow-endpoint=" . | quote }}
{{- end }}
{{- range .Values.allow.secretWrites }}
{{- include "stateshift.requireWatched" (list $ "allow.secretWrites" .) }}
- --allow-secret-writes={{ . }}
{{- end }}
{{- range $loan := .Values.allow.operatorIdentity }}
{{- include "stateshift.requireWatched" (list $ "allow.operatorIdentity" $loan.namespace) }}
{{- range concat ($loan.folders | default list) ($loan.roles | default list) }}
- {{ printf "--lend-identity=%s=%s" $loan.namespace . | quote }}
{{- end }}
{{- end }}
{{- range .Values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}
