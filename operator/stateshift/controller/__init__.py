"""The operator. kopf `handlers` pass watch events to the `controller`, whose `workqueue` calls the reconcilers."""
