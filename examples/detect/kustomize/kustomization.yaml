apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [store.yaml, refactor.yaml]
configMapGenerator:
  - name: rename-orders
    files: [cdk.out/Shop.template.json]
    options: {disableNameSuffixHash: true}
