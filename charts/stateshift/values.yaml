image:
  # Required: where you pushed the image.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  # sha256:..., which overrules the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # The names of Secrets.
  pullSecrets: []

# More than one elect a leader by Lease.
replicas: 1

watch:
  # The default is the release's own. Each must exist.
  namespaces: []
  # The whole cluster, with a ClusterRole that can read any Secret by name.
  allNamespaces: false

# What a StateStore may ask for. The defaults allow none of it.
allow:
  # URLs for `s3.endpoint` and `awsEndpoint`.
  endpoints: []
  # Namespaces whose Terraform state is in Secrets. The operator can list and write every Secret there.
  secretWrites: []
  # Loans of the operator's own AWS identity:
  #   - namespace: shop
  #     folders: [s3://acme-state/shop]
  #     roles: [arn:aws:iam::111122223333:role/shop-deploy]
  operatorIdentity: []

serviceAccount:
  create: true
  # The default is the release's name.
  name: ""
  # For IRSA, eks.amazonaws.com/role-arn. EKS Pod Identity needs none.
  annotations: {}

# What a cluster has only one of. Turn both off in every release but the first.
crds:
  # Install and upgrade the CRDs with the release. Uninstalling leaves them.
  install: true
userRoles:
  # The ClusterRoles stateshift-viewer, stateshift-author and stateshift-approver.
  create: true
  # Add them to Kubernetes' own view, edit and admin.
  aggregate: true

approvalPolicy:
  # Demand the `approve` verb of whoever approves a plan or turns an approval off.
  enabled: false

# A ConfigMap with the certificates to trust for S3 and AWS. They replace the public ones.
caBundle:
  configMap: ""
  key: ca.crt

networkPolicy:
  enabled: false
  # NetworkPolicy peers that may read the metrics. The default is none.
  metricsFrom: []
  # Let the operator reach the EKS Pod Identity agent.
  podIdentity: false
  # DNS, then the API server and AWS. Add the port of a custom endpoint.
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - ports: [{port: 443, protocol: TCP}, {port: 6443, protocol: TCP}]

monitoring:
  # A ServiceMonitor, for the Prometheus Operator.
  serviceMonitor: false
  # A PrometheusRule.
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  # On the ServiceMonitor and the PrometheusRule, for Prometheus to select them by.
  labels: {}
  interval: 30s
  # Where your people read docs/runbooks.md. Each alert links to a heading there.
  runbookUrl: docs/runbooks.md
  # How long a run may stay open. Reverting a failed deploy can take as long as the deploy.
  openRunSeconds: 900

logLevel: info
# MiB of state that runs may read at once. Raise the memory limit with it.
stateMemory: 48
resources:
  requests: {cpu: 50m, memory: 192Mi}
  limits: {memory: 1Gi}
# After SIGTERM the operator finishes the writes in hand. A run that is cut off resumes.
terminationGracePeriodSeconds: 120
# The image names its own user, so a platform that assigns one, such as OpenShift, needs no change.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
# Environment variables by name, such as HTTPS_PROXY.
env:
  # The node's role is not the operator's to lend.
  AWS_EC2_METADATA_DISABLED: "true"
extraArgs: []
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
