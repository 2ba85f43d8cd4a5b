apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: infrastructure
  namespace: flux-system
spec:
  interval: 1m
  url: https://git.example.com/acme/infrastructure.git
  ref: {branch: main}
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: network-state
  namespace: flux-system
spec:
  interval: 10m
  sourceRef: {kind: GitRepository, name: infrastructure}
  path: ./state
  targetNamespace: flux-system
  prune: true
  wait: true
  timeout: 5m
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: network
  namespace: flux-system
spec:
  dependsOn: [{name: network-state}]
  interval: 10m
  sourceRef: {kind: GitRepository, name: infrastructure}
  path: ./terraform
  targetNamespace: flux-system
  prune: true
