"""Saves the stores of a scenario as a JSON sample, and loads a sample back into real servers."""

import gzip
import json
from base64 import b64decode
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from botocore.exceptions import ClientError

from tests.cdkd_rollback.stacks import get_client
from tests.helpers import alchemy, cdkd, pulumi, terraform
from tests.helpers.corpus import DATA_DIRECTORY
from tests.helpers.store import StoreFixture, create_rollback
from tests.helpers.terraform_backends import SecretsStore

SAMPLE_DIRECTORY = DATA_DIRECTORY / "records"
SAMPLE_PATHS = sorted(SAMPLE_DIRECTORY.glob("format-*/*.json"))

_STORE_CLASSES = {
    "alchemy": alchemy.AlchemyStore,
    "cdkd": cdkd.CdkdStore,
    "pulumi": pulumi.PulumiStore,
    "terraform": terraform.TerraformStore,
}


@dataclass
class Environment:
    """The StoreFixture of each StateStore by name, and the AWS emulator of a `failedDeploy`. Runs belong to `prod`."""

    stores: dict[str, StoreFixture]
    aws: object = None
    requests: list = field(default_factory=list)
    """The manifests applied so far, in order."""

    @property
    def primary(self):
        return self.stores["prod"]

    def list_objects(self):
        """Return `[store, stack, address, id]` for every tracked object."""
        return sorted(
            [store_name, *address, object_id]
            for store_name, store in self.stores.items()
            for address, object_id in store.list_tracked_ids().items()
        )

    def read_parameters(self):
        """Return the SSM parameters whose names start with the primary store's prefix."""
        if self.aws is None:
            return {}
        ssm = get_client(self.aws, "ssm")
        name_filter = {"Key": "Name", "Option": "BeginsWith", "Values": [self.primary.prefix]}
        names = [item["Name"] for item in ssm.describe_parameters(ParameterFilters=[name_filter])["Parameters"]]
        return {name: ssm.get_parameter(Name=name)["Parameter"]["Value"] for name in names}


def format_sample_id(path):
    return f"{path.parent.name}/{path.stem}"


def create_undo_requests(requests):
    return [
        create_rollback(f"revert-{request.metadata.name}", undo={"name": request.metadata.name})
        for request in reversed(requests)
    ]


def summarize_result(result):
    """Return the parts of `result` that are a public contract. Its message is not one."""
    return {"reason": result.reason.value, "steps": [step.value for step in result.steps], "open": result.is_open}


def dump_store(store):
    spec = store.specs["prod"]
    if isinstance(store, SecretsStore):
        resources = [_dump_resource(kind, item) for kind in ("Secret", "Lease") for item in store.list_resources(kind)]
        return {"spec": spec, "namespace": store.namespace, "resources": resources}
    s3 = store.server.s3
    listing = s3.list_objects_v2(Bucket=store.bucket, Prefix=f"{store.prefix}/")["Contents"]
    keys = [item["Key"].partition("/")[2] for item in listing]
    objects = {key: store.get(key).decode() for key in keys}
    snapshots = [
        base.snapshot for record in store.read_records() if record.commit for base in record.commit.base_states
    ]
    versions = {
        snapshot.version_id: {
            "key": snapshot.key.partition("/")[2],
            "body": s3.get_object(Bucket=store.bucket, Key=snapshot.key, VersionId=snapshot.version_id)["Body"]
            .read()
            .decode(),
        }
        for snapshot in snapshots
        if snapshot and snapshot.version_id
    }
    return {
        "spec": _replace_endpoints(spec, "", ""),
        "stacks": vars(store).get("stacks"),  # The cdkd and Pulumi fixtures do not list them from the bucket.
        "versioned": s3.get_bucket_versioning(Bucket=store.bucket).get("Status") == "Enabled",
        "versions": versions,
        "objects": objects,
    }


def load_environment(sample, get_server):
    """Upload `sample`. `get_server` returns the server named `minio`, `moto` or `cluster`."""
    aws = get_server("moto") if sample["parameters"] else None
    for name, value in sample["parameters"].items():
        get_client(aws, "ssm").put_parameter(Name=name, Type="String", Value=value)
    stores = {
        name: _load_bucket(dump, get_server("minio"), aws)
        if "s3" in dump["spec"]
        else _load_namespace(dump, get_server("cluster"))
        for name, dump in sample["stores"].items()
    }
    stores["prod"].specs = {name: store.specs["prod"] for name, store in stores.items()}
    return Environment(stores, aws)


def read_stored_objects(path: Path):
    """Return the body of every object in the sample at `path`, by key, without a server."""
    bodies = {}
    for dump in json.loads(path.read_text())["stores"].values():
        bodies |= dump.get("objects", {})
        for resource in dump.get("resources", ()):
            if key := resource["metadata"].get("annotations", {}).get("stateshift.dev/key"):
                bodies[key] = gzip.decompress(b64decode(resource["data"]["content"])).decode()
    return bodies


def _load_bucket(dump, minio, aws):
    spec = _replace_endpoints(dump["spec"], minio.url, aws and aws.url)
    with suppress(ClientError):  # The samples of one format share their buckets.
        minio.create_bucket(spec["s3"]["bucket"], versioned=dump["versioned"])
    store = _STORE_CLASSES[spec["tool"]](minio, bucket=spec["s3"]["bucket"])
    store.prefix, store.specs = spec["s3"]["prefix"], {"prod": spec}
    if dump["stacks"] is not None:
        store.stacks = dump["stacks"]
    # The server assigns version ids, so the records are given the new ones.
    version_ids = {
        version_id: store.put(version["key"], version["body"].encode())["VersionId"]
        for version_id, version in dump["versions"].items()
    }
    for key, body in dump["objects"].items():
        for stored_id, assigned_id in version_ids.items():
            body = body.replace(f'"versionId":"{stored_id}"', f'"versionId":"{assigned_id}"')
        store.put(key, body.encode())
    return store


def _load_namespace(dump, cluster):
    store = SecretsStore(cluster, namespace=dump["namespace"])
    store.specs = {"prod": dump["spec"]}
    cluster.run_kubectl("create", "namespace", store.namespace)
    for resource in dump["resources"]:
        store.kube.create(resource)
    return store


def _dump_resource(kind, resource):
    metadata = resource["metadata"]
    metadata = {key: metadata[key] for key in ("name", "namespace", "labels", "annotations") if key in metadata}
    return {"kind": kind, "metadata": metadata} | {key: resource[key] for key in ("data", "spec") if key in resource}


def _replace_endpoints(spec, s3_url, aws_url):
    aws_endpoint = {"awsEndpoint": aws_url} if "awsEndpoint" in spec else {}
    return spec | {"s3": spec["s3"] | {"endpoint": s3_url}} | aws_endpoint
