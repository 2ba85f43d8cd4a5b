# kubectl patch configmap argocd-cm --namespace argocd --patch-file health.yaml
data:
  resource.customizations.health.stateshift.dev_StateStore: &health |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return { status = "Progressing", message = "Waiting for the operator to see this spec." }
    end

    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local ready, stalled = conditions.Ready or {}, conditions.Stalled or {}

    local health = "Progressing"
    if stalled.status == "True" then
      health = stalled.reason == "AwaitingApproval" and "Suspended" or "Degraded"
    elseif ready.status == "True" then
      health = "Healthy"
    end
    return { status = health, message = ready.message or "" }
  resource.customizations.health.stateshift.dev_StateRefactor: *health
  resource.customizations.health.stateshift.dev_StateRollback: *health
