{{- /* Templates, because Helm never upgrades a crds/ folder, and an old CRD silently drops new fields. */}}
{{- if .Values.crds.install }}
{{- range $path, $_ := .Files.Glob "definitions/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- /* Deleting a CRD would delete every resource of its kind, in every namespace. */}}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false") }}
---
{{ toYaml $crd }}
{{- else }}
{{- fail "The chart's definitions folder, a symbolic link to crds/, is empty. Use a chart made by `helm package`." }}
{{- end }}
{{- end }}
