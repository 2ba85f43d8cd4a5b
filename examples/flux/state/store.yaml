# tofu-controller keeps state in Secrets, so the chart needs `allow.secretWrites: [flux-system]`.
apiVersion: stateshift.dev/v1alpha1
kind: StateStore
metadata:
  name: flux
spec:
  tool: terraform
  kubernetes: {}
