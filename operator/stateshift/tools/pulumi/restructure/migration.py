"""Application of one step to a checkpoint. No cloud object may be gained, lost or exchanged for another."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from stateshift.api.reasons import Reason
from stateshift.api.refactor import Entry, Selector
from stateshift.core.json_codec import JsonObject
from stateshift.core.text import format_list
from stateshift.tools.pulumi.checkpoint import Checkpoint
from stateshift.tools.pulumi.integrity import build_checkpoint
from stateshift.tools.pulumi.resource import Resource, merge_fields
from stateshift.tools.pulumi.restructure.step import PropertyEditor, Step
from stateshift.tools.pulumi.urns import Renames, Urn, derive_name, get_package
from stateshift.tools.pulumi.values import ResourceRewriter

_IDENTITY_FIELDS = ("id", "provider", "extensionRef", "external", "pendingReplacement", "taint")
"""Resources with equal values in these fields track the same cloud object in the same way."""
_INHERITED_FLAGS = ("protect", "retainOnDelete")
"""A successor has each of these flags that any of its predecessors has."""
_RAW_STATE_DELTA = "__pulumi_raw_state_delta"  # A bridged provider's metadata about the old type's schema.


@dataclass(eq=False)
class TargetNode:
    """A resource of the subtree after the step."""

    urn: Urn
    entry: Entry | None = None
    """None for a resource that the step does not mention."""
    source: Resource | None = None
    absorbed: list[Resource] = field(default_factory=list)
    parent: "TargetNode | None" = None
    split_from: "TargetNode | None" = None

    @property
    def predecessors(self) -> list[Resource]:
        return [self.source, *self.absorbed] if self.source else self.absorbed

    @property
    def base_resource(self) -> Resource | None:
        """The resource whose cloud object this node continues or shares."""
        return (self.split_from or self).source


class TargetTree:
    """The subtree after a step: its nodes, their URNs, and the successor of each old resource."""

    def __init__(self, step: Step, state: Checkpoint) -> None:
        self._step = step
        self.old_root = step.select_resource(step.root, state.live_resources.values(), state.stack_name)
        self.old_resources = {self.old_root.urn: self.old_root}
        for urn, resource in state.live_resources.items():
            if resource.parent in self.old_resources:
                self.old_resources[urn] = resource
        self.successors: dict[str, TargetNode] = {}
        nodes_by_key = {key: self._create_node(entry) for key, entry in step.entries.items()}
        for key, entry in step.entries.items():
            nodes_by_key[key].parent = nodes_by_key[entry.parent] if entry.parent else None
            nodes_by_key[key].split_from = nodes_by_key[entry.split_from] if entry.split_from else None
        unlisted_urns = [urn for urn in self.old_resources if urn not in self.successors]
        unlisted_nodes = {urn: TargetNode(Urn.parse(urn), source=self.old_resources[urn]) for urn in unlisted_urns}
        self.successors |= unlisted_nodes
        self.nodes = self._link_nodes([*nodes_by_key.values(), *unlisted_nodes.values()])

    def _create_node(self, entry: Entry) -> TargetNode:
        def claim_resource(selector: Selector) -> Resource:
            scope = f"the subtree of {self.old_root.urn}"
            resource = self._step.select_resource(selector, self.old_resources.values(), scope)
            if resource.urn in self.successors:
                problem = f"{resource.urn} is claimed twice. Name it in one `from` or `absorbs`, and use `splitFrom`"
                raise self._step.create_error(problem, Reason.INVALID_SPEC)
            self.successors[resource.urn] = node
            return resource

        result = self._step.get_result_pattern(entry)
        urn = Urn.parse(self.old_root.urn)._replace(qualified_type=result.type or "", name=result.name)
        node = TargetNode(urn, entry)
        node.source = claim_resource(entry.from_) if entry.from_ else None
        node.absorbed = list(map(claim_resource, entry.absorbs))
        return node

    def _link_nodes(self, nodes: list[TargetNode]) -> list[TargetNode]:
        """Set the parent and the URN of each of `nodes`, and return the nodes, parents first."""
        root = self.successors[self.old_root.urn]
        for _ in self._step.entries:  # The old root's successor may have a new parent. A cycle is rejected below.
            root = root.parent or root
        children = defaultdict(list)
        for node in nodes:
            if node is not root:
                node.parent = node.parent or node.split_from or self._find_default_parent(node) or root
                children[node.parent].append(node)
        root.urn = root.urn.with_parent(Urn.parse(self.old_root.parent) if self.old_root.parent else None)
        sorted_nodes = [] if root.parent else [root]
        renames: dict[TargetNode | None, Renames] = {None: ()}
        for parent in sorted_nodes:
            renames[parent] = _extend_renames(renames[parent.parent], parent)
            for child in children[parent]:
                name = child.urn.name if child.entry else derive_name(child.urn.name, renames[parent])
                child.urn = child.urn.with_parent(parent.urn)._replace(name=name)
            sorted_nodes += children[parent]
        if unreachable := format_list(node.urn.short_address for node in nodes if node not in renames):
            problem = f"the parents of {unreachable} form a cycle. Correct `parent`"
            raise self._step.create_error(problem, Reason.INVALID_SPEC)
        return sorted_nodes

    def _find_default_parent(self, node: TargetNode) -> TargetNode | None:
        ancestor = node.predecessors[0] if node.predecessors else None
        while ancestor and self.successors[ancestor.urn] is node:
            ancestor = self.old_resources.get(ancestor.parent or "")
        return self.successors[ancestor.urn] if ancestor else None


class Migration:
    def __init__(self, step: Step, state: Checkpoint) -> None:
        self._step = step
        self._state = state
        self.tree = TargetTree(step, state)
        self.new_resources = {node: self._build_resource(node) for node in self.tree.nodes}

    @property
    def is_noop(self) -> bool:
        return all(resource is node.source and not node.absorbed for node, resource in self.new_resources.items())

    def apply_step(self) -> Checkpoint:
        state, tree = self._state, self.tree
        self._validate_migration()
        renamed = {urn: self.new_resources[node] for urn, node in tree.successors.items() if urn != str(node.urn)}
        new_urns = {urn: successor.urn for urn, successor in renamed.items()}
        reference_fields = {
            urn: {"urn": successor.urn, "id": successor.id or None, "packageVersion": ""}
            for urn, successor in renamed.items()
        }
        rewriter = ResourceRewriter(lambda urn: new_urns.get(urn, urn), reference_fields, state.secrets, state.secrets)
        resources = list(map(rewriter.rewrite_resource, self._iterate_resources()))
        self._require_unchanged_providers(resources)
        absorbed_resources = [resource for node in tree.nodes for resource in node.absorbed]
        return build_checkpoint(state, resources, Reason.UNSAFE_MOVE, removed=absorbed_resources)

    def _iterate_resources(self) -> Iterator[Resource]:
        """Keep the index of each continued resource, and insert the new resources after the subtree's last one."""
        last_urn = next(reversed(self.tree.old_resources))
        for resource in self._state.resources:
            node = self.tree.successors.get(resource.urn)
            if node is None or node.source is resource:
                yield self.new_resources[node] if node else resource
            if resource.urn == last_urn:
                yield from (self.new_resources[node] for node in self.tree.nodes if node.source is None)

    def _build_resource(self, node: TargetNode) -> Resource:
        """Return `node.source` itself if no field changes."""
        source, urn = node.source, str(node.urn)
        parent = str(node.parent.urn) if node.parent else self.tree.old_root.parent or None
        document = merge_fields(_create_base_document(node), {"urn": urn, "type": node.urn.type, "parent": parent})
        flags = _get_inherited_flags(node)
        if source and "protect" in flags:  # The user's `protect` must not be mistaken for the source's destroy guard.
            document = merge_fields(document, source.get_guard_fields(None))
        document |= flags
        if node.entry:
            self._edit_properties(node, node.entry, document)
        if source and document == source.decode_document():
            return source
        return Resource.from_document(merge_fields(document, {"aliases": None}))

    def _edit_properties(self, node: TargetNode, entry: Entry, document: JsonObject) -> None:
        source, old_input_names = node.source, set(document.get("inputs") or ())
        keeps_urn = bool(source and source.urn == document["urn"] and not node.absorbed)
        self._create_editor(node, entry).apply_edits(document, keeps_urn=keeps_urn)
        for name in old_input_names.difference(document.get("inputs") or ()):
            (document.get("propertyDependencies") or {}).pop(name, None)
        if source and source.type != document["type"]:
            for section in ("inputs", "outputs"):
                (document.get(section) or {}).pop(_RAW_STATE_DELTA, None)

    def _create_editor(self, node: TargetNode, entry: Entry) -> PropertyEditor:
        source = node.base_resource.decode_document() if node.base_resource else {}
        return PropertyEditor(self._step, entry, source, node.absorbed)

    def _validate_migration(self) -> None:
        step, tree = self._step, self.tree
        for resource in self._state.pending_deletes:
            if resource.urn in tree.old_resources or resource.parent in tree.old_resources:
                problem = f"a replaced copy of {resource.urn} awaits deletion. Run `pulumi up` to delete it"
                raise step.create_error(problem, Reason.UNFINISHED_DEPLOY)
        for problem in _find_urn_collisions(tree, self._state):
            raise step.create_error(f"{problem}. Choose another `name`", Reason.DESTINATION_OCCUPIED)
        identity_problems = (problem for node in tree.nodes for problem in _find_identity_problems(node))
        for problem in (*_find_stack_problems(tree, self._state), *identity_problems):
            raise step.create_error(problem)
        for node in tree.nodes:
            if node.entry:
                self._create_editor(node, node.entry).require_expected_values()

    def _require_unchanged_providers(self, resources: Sequence[Resource]) -> None:
        new_providers = {bytes(resource.raw) for resource in resources if resource.is_provider}
        for provider in self._state.resources:
            if provider.is_provider and bytes(provider.raw) not in new_providers:
                raise self._step.create_error(
                    f"the provider {provider.urn} or a resource that it refers to would change, and a migration must "
                    "not change a provider. Move it out of the subtree with `toParent` first, or use only `moves`"
                )


def _extend_renames(inherited: Renames, node: TargetNode) -> Renames:
    """Return the renames that apply below `node`, which adds its own if it is, or is in, a renamed component."""
    if not (node.entry and node.source):
        return inherited
    old_name = Urn.parse(node.source.urn).name
    is_renamed_component = not node.source.custom and old_name != node.urn.name
    return ((old_name, node.urn.name), *inherited) if inherited or is_renamed_component else ()


def _create_base_document(node: TargetNode) -> JsonObject:
    if node.source:
        return node.source.decode_document()
    if not node.split_from:
        return {"urn": "", "custom": False}
    document, flags = _create_base_document(node.split_from), _get_inherited_flags(node.split_from)
    identity = {name: document[name] for name in _IDENTITY_FIELDS if name in document}
    return {"urn": "", "custom": True, **identity, **flags, "dependencies": [str(node.split_from.urn)]}


def _get_inherited_flags(node: TargetNode) -> JsonObject:
    documents = [resource.with_guard(None).decode_document() for resource in node.predecessors]
    return {name: True for name in _INHERITED_FLAGS if any(document.get(name) for document in documents)}


def _find_urn_collisions(tree: TargetTree, state: Checkpoint) -> Iterator[str]:
    occupied_urns = {resource.urn for resource in state.resources} - tree.old_resources.keys()
    for node in tree.nodes:
        urn = str(node.urn)
        if urn in occupied_urns:
            yield f"two resources would have the URN {urn}"
        if tree.successors.get(urn, node) is not node:
            yield f"{urn} would pass from one resource to another within one step"
        occupied_urns.add(urn)


def _find_stack_problems(tree: TargetTree, state: Checkpoint) -> Iterator[str]:
    for resource in state.resources:
        if resource.view_of and (resource.urn in tree.old_resources or resource.view_of in tree.old_resources):
            yield f"{resource.urn} is a view, which only its provider may change. Choose a `root` without views"
    for snippet in state.snippets:
        for urn in (snippet.references or {}).values():
            if urn in tree.old_resources and urn != str(tree.successors[urn].urn):
                yield f"the snippet {snippet.uuid} refers to {urn}, which the step removes. Remove the snippet first"
    if tree.old_root.is_root and tree.old_root.urn != str(tree.nodes[0].urn):
        yield f"{tree.old_root.urn} is the root of its stack. Do not change its type, name or parent"


def _find_identity_problems(node: TargetNode) -> Iterator[str]:
    address = node.urn.short_address
    custom_resource = node.base_resource if node.base_resource and node.base_resource.custom else None
    if node.split_from and (custom_resource is None or custom_resource.is_provider):
        yield f"{address} splits from a component or a provider. Only a cloud object can be shared"
    if custom_resource and not custom_resource.id:
        yield f"{custom_resource.urn} has no id. Run `pulumi refresh` first"
    for absorbed in node.absorbed:
        if absorbed.urn == str(node.urn) and absorbed.custom != (custom_resource is not None):
            yield f"{absorbed.urn} would keep its URN and stop being a component. Give its successor another name"
        if absorbed.custom and (difference := _describe_difference(absorbed, custom_resource)):
            yield (
                f"{address} cannot absorb {absorbed.urn}, because {difference}, and its cloud object would no "
                "longer be tracked. Keep it as a separate entry, or `forget` it"
            )
    if custom_resource:
        # The package of a type that comes from an extension differs from that of its provider.
        provider_type = Urn.parse(urn).type if (urn := custom_resource.provider_urn) else custom_resource.type
        if (package := get_package(node.urn.type)) not in map(get_package, (custom_resource.type, provider_type)):
            yield (
                f"{address} is in the package {package}, which the provider of {custom_resource.urn} does not serve, "
                "so the next update would replace it. `forget` the resource, and import it with the new type"
            )


def _describe_difference(absorbed: Resource, successor: Resource | None) -> str:
    if successor is None:
        return "a component has no cloud object"
    left, right = absorbed.decode_document(), successor.decode_document()
    fields = [f"`{name}`" for name in _IDENTITY_FIELDS if (left.get(name) or None) != (right.get(name) or None)]
    return f"they differ in {', '.join(fields)}" if fields else ""
