apiVersion: v2
name: stateshift
description: Renames and moves resources in cdkd, Terraform, OpenTofu, Pulumi or Alchemy state, safely and undoably.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [cdkd, terraform, opentofu, pulumi, alchemy, state, gitops]
