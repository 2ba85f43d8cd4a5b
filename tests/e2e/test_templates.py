"""`spec.templates`, through kubectl."""

import json

import yaml

from tests.detect.stacks import create_deployed_state, create_resource
from tests.e2e.invariants import get_conditions
from tests.e2e.tenant import get_ready_message
from tests.helpers.cdkd import CdkdStore
from tests.helpers.store import SECRET, create_refactor


def test_template_refactor_stalls_until_templates_are_current_and_unambiguous(tenant, minio):
    db = create_resource("AWS::RDS::DBInstance", Password=SECRET)
    store = tenant.register_store(
        CdkdStore(minio, {"App": create_deployed_state({"A": create_resource(), "B": create_resource(), "Db": db})})
    )
    spec, original = {"stack": "App", "templates": {"configMapRef": {"name": "cdk-out"}}}, store.list_etags()
    tenant.apply(create_refactor(**spec))
    tenant.wait_for_reason(create_refactor(**spec), "TemplatesNotFound")

    def publish_templates(**resources):
        data = {"App.template.json": json.dumps({"Resources": resources})}
        tenant.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "cdk-out"}, "data": data})

    publish_templates(A=create_resource(), B=create_resource(), Db=db)
    tenant.wait_for_status(
        create_refactor(**spec),
        lambda obj: "from before the change" in get_ready_message(obj),
        "refused for stale templates",
    )
    publish_templates(X=create_resource(), Y=create_resource(), Store=db)
    obj = tenant.wait_for_reason(create_refactor(**spec), "Ambiguous")
    assert get_conditions(obj)["Stalled"]["status"] == "True"
    assert store.list_etags() == original

    tenant.assert_applied(create_refactor(**spec, moves=yaml.safe_load(obj["status"]["plan"]["hints"][0])))
    assert store.read_ids("App") == {"X": "App-A", "Y": "App-B", "Store": "App-Db"}
