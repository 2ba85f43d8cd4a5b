"""A fixture for each tool: two stacks, and deploys that follow the tool's own locking protocol."""

import json
import threading
import time
import uuid
from contextlib import contextmanager, suppress

from botocore.exceptions import ClientError

from tests.helpers import alchemy, cdkd, pulumi, terraform

OBJECT_NAMES = ("one", "two", "three")
"""The initial objects of the first stack."""

_LOCK_ERROR, _GUARD_ERROR = "Error acquiring the state lock", "Provider configuration not present"


class DeployBlockedError(Exception):
    """The tool would refuse to deploy, because the stack is locked or has a pending marker."""


class ToolFixture:
    """A subclass sets `store`, and implements `acquire_lock`, `would_delete` and `rename_object` as its tool needs."""

    stacks: tuple[str, str]
    has_atomic_rename = True

    def format_address(self, name):
        return name

    def get_object_id(self, stack, name):
        """Return the id of the object `name` in `stack`, or None if there is none."""
        return self.store.list_tracked_ids().get((stack, self.format_address(name)))

    def try_deploy(self, stack, name):
        with suppress(DeployBlockedError), self.acquire_lock(stack):
            self.store.deploy_resource(stack, name)
            time.sleep(0.05)
            return True
        return False

    def try_stale_deploy(self, stack, name):
        """Deploy code that lacks `name`, and assert that the object survives. Return False if the stack is locked."""
        with suppress(DeployBlockedError), self.acquire_lock(stack):
            assert not self.would_delete(stack, name), f"stale code deletes {name} in {stack}"
            return True
        return False

    def try_manual_rename(self, stack, old_name, new_name):
        """Rename an object without stateshift. Return False if the stack is locked."""
        with suppress(DeployBlockedError), self.acquire_lock(stack):
            self.rename_object(stack, old_name, new_name)
            return True
        return False

    @contextmanager
    def acquire_lock_file(self, stack, key, lock):
        try:
            self.store.put(key, json.dumps(lock).encode(), IfNoneMatch="*")
        except ClientError:
            raise DeployBlockedError from None
        try:
            if self.store.is_deploy_blocked(stack):
                raise DeployBlockedError
            yield
        finally:
            self.store.delete(key)


def _get_timestamp_ms(offset_minutes):
    return int((time.time() + 60 * offset_minutes) * 1000)


class CdkdFixture(ToolFixture):
    stacks = ("App", "Data")

    def __init__(self, server, directory, **options):
        app = {name: cdkd.create_record(f"id-{name}") for name in OBJECT_NAMES}
        self.store = cdkd.CdkdStore(server, {"App": app, "Data": {}}, **options)

    def acquire_lock(self, stack):
        lock = {"owner": f"ci:{uuid.uuid4()}", "timestamp": _get_timestamp_ms(0), "expiresAt": _get_timestamp_ms(30)}
        return self.acquire_lock_file(stack, self.store.get_state_key(stack, "lock.json"), lock)

    def would_delete(self, stack, name):
        return self.store.load(stack)["resources"][name].get("deletionPolicy") != "Retain"

    def rename_object(self, stack, old_name, new_name):
        self.store.update(stack, lambda state: state["resources"].update({new_name: state["resources"].pop(old_name)}))


class TerraformFixture(ToolFixture):
    stacks = (terraform.APP, terraform.DATA)

    def __init__(self, server, directory, **options):
        app = [terraform.create_resource(name, terraform.create_instance(f"id-{name}")) for name in OBJECT_NAMES]
        self.store = terraform.TerraformStore(server, dict(zip(self.stacks, (app, []), strict=True)), **options)
        self._projects = {stack: self.store.create_project(directory / stack, stack) for stack in self.stacks}
        self._project_locks = {stack: threading.Lock() for stack in self.stacks}

    def format_address(self, name):
        return f"terraform_data.{name}"

    @contextmanager
    def acquire_lock(self, stack):
        try:
            self.store.put(f"{stack}.tflock", terraform.create_lock_body(), IfNoneMatch="*")
        except ClientError:
            raise DeployBlockedError from None
        try:
            yield
        finally:
            self.store.force_unlock(stack)

    def rename_object(self, stack, old_name, new_name):
        def rename_entry(state):
            next(entry for entry in state["resources"] if entry["name"] == old_name)["name"] = new_name

        self.store.update(stack, rename_entry)

    def try_deploy(self, stack, name):
        result = self._apply_target(stack, name, lambda names: {*names, name})
        # A run that finishes after the code was written makes that code stale, and its guard blocks the apply.
        assert result.returncode == 0 or _LOCK_ERROR in result.stderr or _GUARD_ERROR in result.stderr, result.stderr
        return result.returncode == 0

    def try_stale_deploy(self, stack, name):
        result = self._apply_target(stack, name, lambda names: names - {name})
        assert _LOCK_ERROR in result.stderr or _GUARD_ERROR in result.stderr, f"stale code was applied: {result.stdout}"
        return _GUARD_ERROR in result.stderr

    def _apply_target(self, stack, target_name, select_names):
        """Run the real binary on one target, with code for `select_names(names in the state)`."""
        with self._project_locks[stack]:
            names = select_names({entry["name"] for entry in self.store.load(stack)["resources"]})
            project = self._projects[stack].write(terraform.render_code(*names))
            return project.apply(f"-target={self.format_address(target_name)}", check=False)


class PulumiFixture(ToolFixture):
    stacks = (pulumi.APP, pulumi.DATA)

    def __init__(self, server, directory, **options):
        app, data = map(pulumi.Program, self.stacks)
        for name in OBJECT_NAMES:
            app.add_resource(pulumi.QUEUE, name, outputs={"token": app.create_secret()})
        self.store = pulumi.PulumiStore(server, app, data, **options)

    def get_object_id(self, stack, name):
        return self.store.list_tracked_ids().get((stack, f"{pulumi.QUEUE}::{name}"))

    @contextmanager
    def acquire_lock(self, stack):
        store, lock = self.store, f"{uuid.uuid4()}.json"
        if store.is_deploy_blocked(stack):
            raise DeployBlockedError
        store.lock(stack, lock)
        try:
            if len(store.list_etags(store.get_lock_prefix(stack))) > 1:
                raise DeployBlockedError
            yield
        finally:
            store.delete(store.get_lock_prefix(stack) + lock)

    def try_deploy(self, stack, name):
        with suppress(DeployBlockedError), self.acquire_lock(stack):
            resource = pulumi.Program(stack).add_resource(pulumi.QUEUE, name)
            self.store.update(stack, lambda resources: resources.append(resource))
            return True
        return False

    def would_delete(self, stack, name):
        return not self.store.find_resource(stack, name).get("protect")

    def rename_object(self, stack, old_name, new_name):
        def rename_resource(resources):
            resource = next(resource for resource in resources if resource["urn"].endswith(f"::{old_name}"))
            resource["urn"] = resource["urn"].removesuffix(old_name) + new_name

        self.store.update(stack, rename_resource)


class AlchemyFixture(ToolFixture):
    stacks = (alchemy.APP, alchemy.DATA)
    has_atomic_rename = False

    def __init__(self, server, directory, **options):
        stages = {
            alchemy.APP: map(alchemy.create_row, ("anchor", *OBJECT_NAMES)),
            alchemy.DATA: [alchemy.create_row("logs")],
        }
        self.store = alchemy.AlchemyStore(server, stages, **options)

    def get_object_id(self, stack, name):
        body = self.store.get(f"{stack}/{name}.json")
        return body and json.loads(body)["instanceId"]

    def acquire_lock(self, stack):
        lease = {"token": str(uuid.uuid4()), "expiresAt": _get_timestamp_ms(5)}
        return self.acquire_lock_file(stack, f"{stack}/{alchemy.LEASE}", lease)

    def would_delete(self, stack, name):
        return (
            name in alchemy.plan_deploy({name: json.loads(self.store.get(f"{stack}/{name}.json"))}, program=()).deleted
        )


FIXTURE_CLASSES = (CdkdFixture, TerraformFixture, PulumiFixture, AlchemyFixture)
