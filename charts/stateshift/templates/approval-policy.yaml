{{- if .Values.approvalPolicy.enabled }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "stateshift.qualifiedName" . }}
  labels:
    {{- include "stateshift.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [stateshift.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [statestores, staterefactors, staterollbacks]
  # Finalizers, labels and applying the same manifest again need no approver.
  matchConditions:
    - name: spec-changes
      expression: oldObject == null || object.spec != oldObject.spec
  variables:
    - name: spec
      expression: dyn(object.spec)
    - name: approver
      expression: authorizer.requestResource.check('approve').allowed()
  validations:
    - expression: "!has(variables.spec.approvedPlan) || variables.approver"
      reason: Forbidden
      message: >-
        setting approvedPlan, or changing a spec that has one, needs the approve verb.
        Leave approvedPlan out, and ask someone with the role stateshift-approver.
    - expression: >-
        !(has(variables.spec.restore) || has(variables.spec.failedDeploy))
        || variables.spec.?approval.orValue('Manual') == 'Manual'
        || variables.approver
      reason: Forbidden
      message: >-
        running a restore or a failedDeploy without approval needs the approve verb.
        Leave approval out, and ask someone with the role stateshift-approver.
    - expression: >-
        oldObject == null
        || !dyn(oldObject.spec).?requireApproval.orValue(false)
        || variables.spec.?requireApproval.orValue(false)
        || variables.approver
      reason: Forbidden
      message: turning requireApproval off needs the approve verb. Ask someone with the role stateshift-approver.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "stateshift.qualifiedName" . }}
  labels:
    {{- include "stateshift.labels" . | nindent 4 }}
spec:
  policyName: {{ include "stateshift.qualifiedName" . }}
  validationActions: [Deny]
  {{- with include "stateshift.namespaces" . | fromJsonArray }}
  matchResources:
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
  {{- end }}
{{- end }}
