# A name runs once, so this takes a fresh one each time:
#   stateshift approve $(kubectl create -f rollback.yaml -o name)
apiVersion: stateshift.dev/v1alpha1
kind: StateRollback
metadata:
  generateName: rollback-shop-
spec:
  storeRef: {name: shop}
  failedDeploy:
    stack: Shop
