"""Failed deploys and rollbacks that were recorded from the real cdkd, and can be rebuilt on an emulator."""

import base64
import json
import urllib.request

from botocore import xform_name

from tests.cdkd_rollback.stacks import JOURNAL, FailedDeployFixture, get_client

_GENERATED_ID_FIELDS = ("QueueUrl", "TopicArn", "SubscriptionArn", "UUID", "ARN")


class RecordedRollback:
    def __init__(self, directory):
        self.directory = directory
        self._id_map = {}
        self.expected = self.read_json("expected.json")

    def read_json(self, path):
        """Return the file with the emulator's ids substituted for the recorded ids, or None if cdkd deleted it."""
        return (
            self._parse_with_live_ids((self.directory / path).read_text()) if (self.directory / path).exists() else None
        )

    def read_files(self, run_number=0):
        """Return the state and the journal after run `run_number`, or the initial files if it is 0."""
        directory = f"after-{run_number}" if run_number else "state/cdkd/Shop/us-east-1"
        return self.read_json(f"{directory}/state.json"), self.read_json(f"{directory}/{JOURNAL}")

    def rebuild(self, s3_server, aws, bucket=None):
        self._id_map = {}
        self.create_resources(aws)
        store = FailedDeployFixture(s3_server, aws, bucket=bucket)
        state, journal = self.read_files()
        store.save("Shop", state)
        store.save("Shop", journal, JOURNAL)
        return store

    def create_resources(self, aws):
        for call in self.read_json("setup-calls.json"):
            arguments = self._parse_with_live_ids(json.dumps(call["params"]), object_hook=_decode_bytes)
            response = getattr(get_client(aws, call["service"]), xform_name(call["operation"]))(**arguments)
            for name in set(_GENERATED_ID_FIELDS).intersection(call.get("response") or ()):
                recorded, live = call["response"][name], response[name]
                if name == "QueueUrl":  # Map the URL prefix, to cover queues that only the rollback creates.
                    recorded, live = recorded.rpartition("/")[0], live.rpartition("/")[0]
                self._id_map = self._id_map | {recorded: live}

    def _parse_with_live_ids(self, text, **options):
        for recorded, live in self._id_map.items():
            text = text.replace(recorded, live)
        return json.loads(text, **options)


def reset_moto(moto):
    urllib.request.urlopen(urllib.request.Request(f"{moto.url}/moto-api/reset", method="POST")).close()


def parse_options(run):
    arguments = run["args"]
    return {
        "orphan": [arguments[index + 1] for index, flag in enumerate(arguments) if flag == "--orphan"],
        "revertFailed": "--revert-failed" in arguments,
        "skipFinalSnapshot": "--skip-final-snapshot" in arguments,
    }


def _decode_bytes(value):
    return base64.b64decode(value["$base64"]) if "$base64" in value else value
