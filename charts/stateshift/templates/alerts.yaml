{{- if .Values.monitoring.alerts }}
{{- $ours := printf `namespace="%s",job="%s"` .Release.Namespace (include "stateshift.name" .) }}
{{- $runbook := printf "%s#" .Values.monitoring.runbookUrl }}
{{- $reasonsRunbook := print $runbook "{{ $labels.reason | toLower }}" | quote }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- merge (include "stateshift.metadata" . | fromYaml) (dict "labels" .Values.monitoring.labels) | toYaml | nindent 2 }}
spec:
  groups:
    # Every replica reports the same gauges, so these take the maximum and not the sum.
    - name: stateshift
      rules:
        - alert: StateshiftRunOpenTooLong
          expr: >-
            max by (namespace, job) (stateshift_oldest_open_run_age_seconds{ {{- $ours -}} })
            > {{ .Values.monitoring.openRunSeconds | int }}
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: {{`"A run has been open for {{ $value | humanizeDuration }}, and its locks may block deploys."`}}
            runbook_url: {{ print $runbook "a-run-stays-open" | quote }}
        - alert: StateshiftStalled
          expr: >-
            max by (namespace, job, kind, reason)
            (stateshift_stalled_resources{ {{- $ours -}} ,reason!~"AwaitingApproval|Undone"}) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: {{`"A {{ $labels.kind }} needs a person: {{ $labels.reason }}."`}}
            runbook_url: {{ $reasonsRunbook }}
        - alert: StateshiftWaitingOnLock
          expr: >-
            max by (namespace, job, kind, reason)
            (stateshift_waiting_resources{ {{- $ours -}} ,reason=~"LockHeld|MovePending"}) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: {{`"A {{ $labels.kind }} has waited 30 minutes for someone else's lock or move."`}}
            runbook_url: {{ $reasonsRunbook }}
        - alert: StateshiftWaiting
          expr: >-
            max by (namespace, job, kind, reason)
            (stateshift_waiting_resources{ {{- $ours -}} ,reason!~"LockHeld|MovePending|Running"}) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: {{`"A {{ $labels.kind }} has been retrying for 30 minutes: {{ $labels.reason }}."`}}
            runbook_url: {{ $reasonsRunbook }}
        - alert: StateshiftStorageErrors
          # An idle operator asks each store once in five minutes, so the window is longer than that.
          expr: >-
            sum by (namespace, job, service) (rate(stateshift_storage_errors_total{ {{- $ours -}} }[10m]))
            / sum by (namespace, job, service) (rate(stateshift_storage_requests_total{ {{- $ours -}} }[10m]))
            > 0.1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: {{`"{{ $value | humanizePercentage }} of requests to {{ $labels.service }} fail."`}}
            runbook_url: {{ print $runbook "storage-errors" | quote }}
        - alert: StateshiftNoLeader
          expr: >-
            max by (namespace, job) (stateshift_leader{ {{- $ours -}} }) == 0
            or absent(stateshift_leader{ {{- $ours -}} })
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No replica of the operator is working, so nothing runs or resumes.
            runbook_url: {{ print $runbook "no-leader" | quote }}
{{- end }}
