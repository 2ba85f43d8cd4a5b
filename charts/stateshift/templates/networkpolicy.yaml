{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "stateshift.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "stateshift.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- /* A rule with an empty `from` would admit everyone. */}}
  {{- with .Values.networkPolicy.metricsFrom }}
  ingress:
    - from: {{ toJson . }}
      ports: [{port: metrics, protocol: TCP}]
  {{- end }}
  egress:
    {{- range .Values.networkPolicy.egress }}
    - {{ toJson . }}
    {{- end }}
    {{- if .Values.networkPolicy.podIdentity }}
    - to: [{ipBlock: {cidr: 169.254.170.23/32}}, {ipBlock: {cidr: "fd00:ec2::23/128"}}]
      ports: [{port: 80, protocol: TCP}]
    {{- end }}
{{- end }}
