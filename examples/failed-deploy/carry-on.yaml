# After a run that ended Partial because a bucket was not empty: keep the bucket, and revert the rest.
apiVersion: stateshift.dev/v1alpha1
kind: StateRollback
metadata:
  generateName: rollback-shop-
spec:
  storeRef: {name: shop}
  failedDeploy:
    stack: Shop
    orphan: [InvoicesF0222E8D]
