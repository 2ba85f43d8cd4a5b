{{- define "stateshift.rules.operator" -}}
- apiGroups: [stateshift.dev]
  resources: [statestores, staterefactors, staterollbacks]
  verbs: [get, list, watch]
# For the finalizer.
- apiGroups: [stateshift.dev]
  resources: [staterefactors, staterollbacks]
  verbs: [patch]
- apiGroups: [stateshift.dev]
  resources: [statestores/status, staterefactors/status, staterollbacks/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [secrets, configmaps]
  verbs: [get]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
{{- end }}

{{- define "stateshift.rules.state-secrets" -}}
- apiGroups: [""]
  resources: [secrets]
  verbs: [list, create, update, delete]
# Terraform's locks.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get, list, create, update]
{{- end }}

{{- define "stateshift.rules.election" -}}
# RBAC cannot limit `create` by name.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "stateshift.name" . }}]
  verbs: [get, update]
{{- end }}

{{- /* A role and its binding, given the chart, the name of some rules, and a namespace or "" for all. */}}
{{- define "stateshift.grant" }}
{{- $chart := index . 0 }}
{{- $rules := index . 1 }}
{{- $namespace := index . 2 }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
{{- $name := printf "%s.%s" (include "stateshift.qualifiedName" $chart) $rules }}
{{- $metadata := dict "name" $name "labels" (include "stateshift.labels" $chart | fromYaml) }}
{{- with $namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- include (print "stateshift.rules." $rules) $chart | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "stateshift.serviceAccount" $chart }}
    namespace: {{ $chart.Release.Namespace | quote }}
{{- end }}

{{- range include "stateshift.namespaces" . | fromJsonArray | default (list "") }}
{{- include "stateshift.grant" (list $ "operator" .) }}
{{- end }}
{{- range .Values.allow.secretWrites }}
{{- include "stateshift.grant" (list $ "state-secrets" .) }}
{{- end }}
{{- if gt (int .Values.replicas) 1 }}
{{- include "stateshift.grant" (list $ "election" .Release.Namespace) }}
{{- end }}
