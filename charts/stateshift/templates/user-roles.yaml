{{- /* Given the chart, the role's name, and the built-in role that it joins. Each may read everything. */}}
{{- define "stateshift.userRole" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stateshift-{{ index . 1 }}
  labels:
    {{- include "stateshift.labels" (index . 0) | nindent 4 }}
    {{- if (index . 0).Values.userRoles.aggregate }}
    rbac.authorization.k8s.io/aggregate-to-{{ index . 2 }}: "true"
    {{- end }}
rules:
  - apiGroups: [stateshift.dev]
    resources: [statestores, staterefactors, staterollbacks]
    verbs: [get, list, watch]
{{- end }}

{{- if .Values.userRoles.create }}
{{ include "stateshift.userRole" (list . "viewer" "view") }}
---
{{ include "stateshift.userRole" (list . "author" "edit") }}
  # Not stores: whoever writes one chooses its credentials, and whether it requires approval.
  - apiGroups: [stateshift.dev]
    resources: [staterefactors, staterollbacks]
    verbs: [create, update, patch, delete]
---
{{ include "stateshift.userRole" (list . "approver" "admin") }}
  - apiGroups: [stateshift.dev]
    resources: [statestores, staterefactors, staterollbacks]
    verbs: [create, update, patch, delete, approve]
{{- end }}
