# Once this exists, tofu-controller follows the GitRepository by itself, whatever `dependsOn` says.
# The interlock in network/main.tf is what holds it back.
apiVersion: infra.contrib.fluxcd.io/v1alpha2
kind: Terraform
metadata:
  name: network
spec:
  interval: 10m
  retryInterval: 30s
  approvePlan: auto
  sourceRef: {kind: GitRepository, name: infrastructure}
  path: ./network
