# Replaces the awsx ECR component with the plain repository and policy that it wraps.
apiVersion: stateshift.dev/v1alpha1
kind: StateRefactor
metadata:
  name: unwrap-ecr
spec:
  storeRef: {name: prod}
  stack: ecr/test
  approval: Manual
  restructure:
    - root: {type: "awsx:ecr:Repository", name: repository}
      resources:
        - key: repository
          from: {type: "aws:ecr/repository:Repository", name: repository}
          absorbs:
            - {type: "awsx:ecr:Repository", name: repository}
        - key: policy
          from: {type: "aws:ecr/lifecyclePolicy:LifecyclePolicy", name: repository}
          name: lifecycle-policy
          parent: repository
