from tests.cdkd_rollback.samples import compute, data, identity, network, serverless
from tests.cdkd_rollback.samples.data import SNAPSHOTS
from tests.cdkd_rollback.samples.registry import SAMPLES, ApiClient

__all__ = ["SAMPLES", "SNAPSHOTS", "ApiClient", "compute", "data", "identity", "network", "serverless"]
