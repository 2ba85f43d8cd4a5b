"""Loading a cloud assembly together with the state of the stacks that it deploys."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property

from stateshift.api.reasons import Reason
from stateshift.api.refactor import TemplateInputs, Templates
from stateshift.core.changes import Stack, StackAddress
from stateshift.core.concurrency import map_concurrently
from stateshift.core.errors import TerminalError
from stateshift.core.storage import ObjectStore
from stateshift.core.text import format_list
from stateshift.detect.destroy_check import PredictedChanges
from stateshift.detect.result import DestructiveChange, DetectionResult
from stateshift.detect.source import Matches
from stateshift.storage.aws import translate_aws_errors
from stateshift.tools.cdkd import names
from stateshift.tools.cdkd.backend import CdkdStateClient
from stateshift.tools.cdkd.detect import assembly, predict, renames
from stateshift.tools.cdkd.detect.assembly import Artifact, AssemblyReader, Template
from stateshift.tools.cdkd.detect.intrinsics import App
from stateshift.tools.cdkd.detect.scope import BucketEnvironment, Scope
from stateshift.tools.cdkd.state import States
from stateshift.tools.common.object_backend import require_inside_prefix
from stateshift.tools.registry import Store


class AppLoader:
    get_address_aliases = staticmethod(renames.get_address_aliases)

    def __init__(
        self,
        store: Store,
        reader: AssemblyReader,
        inputs: TemplateInputs,
        stack_patterns: Sequence[str] = (),
        *,
        skip_missing: bool = False,
    ) -> None:
        """With `skip_missing`, a stack whose template is absent gets a note instead of an error."""
        self.notes: list[str] = []
        self.location = reader.get_location()
        self._client = _require_cdkd_client(store)
        self._store = store
        self._reader = reader
        self._inputs = inputs
        self._artifacts = _select_artifacts(assembly.list_artifacts(reader), stack_patterns)
        self._environment = BucketEnvironment(self._client, inputs, lambda: self.account)
        self._template_files: dict[Stack, str] = {}
        self.templates = dict(self._read_templates(skip_missing))
        if not self.templates:
            raise TerminalError(
                Reason.TEMPLATES_NOT_FOUND,
                f"{self.location} holds no template for this store's account. "
                "It should have what `cdk synth` writes: manifest.json, and a STACK.template.json for each stack.",
            )

    @cached_property
    def account(self) -> str | None:
        accounts = {artifact.account for artifact in self._artifacts if artifact.account}
        if self._inputs.account or len(accounts) == 1:
            return self._inputs.account or accounts.pop()
        try:
            with translate_aws_errors("STS"):
                return str(self._store.get_aws_account().get_client("sts").get_caller_identity()["Account"])
        except TerminalError:
            return None  # Only the values that depend on the account are undecided, and the result says so.

    @property
    def declared_addresses(self) -> Mapping[Stack, Collection[str]]:
        return {stack: template.resources for stack, template in self.templates.items()}

    def format_stack(self, stack: Stack) -> str:
        """Omit the store's own region, so that a manifest also works with a store in another region."""
        name, _ = names.split_stack_name(stack.name)
        return name if self._client.normalize_stack_name(name) == stack.name else stack.name

    def read_states(self, stacks: Sequence[Stack]) -> States:
        """Read the states of `stacks` without a lock."""
        return dict(zip(stacks, map_concurrently(lambda stack: self._client.read(stack.name), stacks), strict=True))

    def detect_moves(
        self, states: States, explicit: Matches, forgotten: Collection[StackAddress] = ()
    ) -> DetectionResult:
        result = renames.detect_moves(self._create_app(states), states, explicit, forgotten)
        return replace(result, destructive_changes=(*result.destructive_changes, *self._find_nested_deletions(states)))

    def predict_changes(self) -> PredictedChanges:
        states = self.read_states(list(self.templates))
        changes = predict.predict_changes(self._create_app(states), states).destructive_changes
        return PredictedChanges([*changes, *self._find_nested_deletions(states)], notes=self.notes)

    def _create_app(self, states: States) -> App:
        if all(states[stack].version is None for stack in self.templates):
            raise TerminalError(
                Reason.STACK_NOT_FOUND,
                f"No state was found for {format_list(self.templates)}. Check the store's bucket, prefix and region.",
            )
        addresses = (StackAddress(stack, logical_id) for stack, state in states.items() for logical_id in state.records)
        candidates = {address for address in addresses if states[address.stack].may_have_guard(address.address)}
        guards = self._store.find_active_guards(candidates, states) if candidates else {}
        return App(self._create_scopes(self.templates, states), guards)

    def _create_scopes(self, templates: Mapping[Stack, Template], states: States) -> dict[Stack, Scope]:
        return {stack: Scope(stack, templates[stack], states[stack], self._environment) for stack in templates}

    def _find_nested_deletions(self, states: States) -> Iterator[DestructiveChange]:
        """Yield the records that the nested stacks, at any depth, would lose. Reads their states without a lock."""
        templates = self.templates
        while templates := dict(self._read_nested_templates(templates, states)):
            states = self.read_states(list(templates))
            yield from predict.predict_nested_deletions(App(self._create_scopes(templates, states)), states)

    def _read_nested_templates(
        self, parents: Mapping[Stack, Template], states: States
    ) -> Iterator[tuple[Stack, Template]]:
        for parent, parent_template in parents.items():
            for child, resource in assembly.list_nested_stacks(parent, parent_template, states[parent]):
                self._client.normalize_stack_name(child.name)  # Rejects a name that would leave the store's prefix.
                try:
                    file = assembly.get_nested_template_path(self._template_files[parent], resource)
                    location = self._reader.get_location(file)
                    if (body := self._reader.read(file)) is None:
                        raise TerminalError(Reason.TEMPLATES_NOT_FOUND, f"{location} is missing.")
                    child_template = assembly.parse_template(body, location)
                except TerminalError as error:
                    self.notes.append(f"The nested stack {child} is not checked: {error.message}")
                else:
                    self._template_files[child] = file
                    yield child, assembly.remove_overridden_defaults(child_template, resource)

    def _read_templates(self, skip_missing: bool) -> Iterator[tuple[Stack, Template]]:
        artifacts = list(self._filter_by_account())
        bodies = map_concurrently(lambda artifact: self._reader.read(artifact.file), artifacts)
        for artifact, body in zip(artifacts, bodies, strict=True):
            name = f"{artifact.name}/{artifact.region}" if artifact.region else artifact.name
            stack, location = Stack(self._client.normalize_stack_name(name)), self._reader.get_location(artifact.file)
            if body is None and not skip_missing:
                raise assembly.create_missing_file_error(self._reader, artifact.file)
            if body is None:
                self.notes.append(f"{stack} is left out, since {location} is missing.")
            elif (first_file := self._template_files.setdefault(stack, artifact.file)) != artifact.file:
                message = f"{first_file} and {artifact.file} are both for {stack}. Give one stage's assembly."
                raise TerminalError(Reason.AMBIGUOUS, message)
            else:
                yield stack, assembly.parse_template(body, location)

    def _filter_by_account(self) -> Iterator[Artifact]:
        for artifact in self._artifacts:
            if artifact.account is None or artifact.account == self.account:
                yield artifact
            elif self.account is None:
                message = f"{self.location} has stacks for several accounts. Supply the store's `account`."
                raise TerminalError(Reason.WRONG_ACCOUNT, message)
            else:
                self.notes.append(f"{artifact.name} is left out, since it is for the account {artifact.account}.")


def load_templates(store: Store, spec: Templates, get_config_map: Callable[[str], Mapping[str, bytes]]) -> AppLoader:
    reader: AssemblyReader
    if spec.config_map_ref:
        reader = _ConfigMapReader(spec.config_map_ref.name, get_config_map(spec.config_map_ref.name))
    else:
        assert spec.s3
        require_inside_prefix(directory := spec.s3.folder.strip("/"))
        client = _require_cdkd_client(store)
        reader = _ObjectStoreReader(client.object_store, f"{client.prefix}{directory}/")
    return AppLoader(store, reader, spec, skip_missing=True)


@dataclass(frozen=True)
class _ConfigMapReader:
    name: str
    data: Mapping[str, bytes]

    def get_location(self, name: str = "") -> str:
        return f"{name} in the ConfigMap {self.name}" if name else f"The ConfigMap {self.name}"

    def list_names(self) -> Iterable[str]:
        return self.data

    def read(self, name: str) -> bytes | None:
        return self.data.get(name)


@dataclass(frozen=True)
class _ObjectStoreReader:
    object_store: ObjectStore
    prefix: str

    def get_location(self, name: str = "") -> str:
        return self.object_store.get_uri(self.prefix + name)

    def list_names(self) -> Iterable[str]:
        entries = self.object_store.list_objects(self.prefix, shallow=True)
        return [entry.key.removeprefix(self.prefix) for entry in entries]

    def read(self, name: str) -> bytes | None:
        blob = self.object_store.read(self.prefix + name)
        return blob.body if blob else None


def _require_cdkd_client(store: Store) -> CdkdStateClient:
    if not isinstance(store.backend.states, CdkdStateClient):
        raise TerminalError(
            Reason.WRONG_STORE,
            f"StateStore {store.name} is for {store.spec.tool}, and a cloud assembly is for cdkd. Name a cdkd store.",
        )
    return store.backend.states


def _select_artifacts(artifacts: Sequence[Artifact], patterns: Sequence[str]) -> Sequence[Artifact]:
    for pattern in patterns:
        if not any(fnmatchcase(artifact.name, pattern) for artifact in artifacts):
            stacks = format_list(artifact.name for artifact in artifacts) or "none"
            raise TerminalError(Reason.STACK_NOT_FOUND, f"The assembly has no stack {pattern}. Choose from: {stacks}.")
    return [artifact for artifact in artifacts if any(fnmatchcase(artifact.name, glob) for glob in patterns or ["*"])]
