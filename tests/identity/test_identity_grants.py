"""The operator's own AWS identity is used only where an administrator has granted it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stateshift.api.reasons import Reason
from stateshift.controller.reference_resolver import IdentityGrant, resolve_operator_identity
from stateshift.core.errors import TerminalError
from stateshift.storage.credentials import OperatorIdentity
from tests.helpers.store import create_manifest

ROLE = "arn:aws:iam::111122223333:role/shop-state"
GRANTS = [
    IdentityGrant.parse(text)
    for text in ("shop=s3://state/shop", "shop=s3://own/", "shop=s3://shared/cdkd", f"shop={ROLE}", "bank=s3://state")
]


def resolve_identity(namespace="shop", purpose="credentials", role=None, tool="terraform", spec={}, **s3):  # noqa: B006
    store = create_manifest("StateStore", "prod", tool=tool, **({"s3": s3} if s3 else {"kubernetes": {}}), **spec)
    return resolve_operator_identity(GRANTS, namespace, store, purpose, role)


@pytest.mark.parametrize(
    "arguments",
    [
        {"bucket": "state", "prefix": "shop"},
        {"bucket": "state", "prefix": "/shop/eu/", "region": "us-gov-west-1"},
        {"bucket": "own"},
        {"bucket": "shared", "tool": "cdkd"},
        {"bucket": "state", "prefix": "anything", "namespace": "bank"},
    ],
    ids=str,
)
def test_resolve_operator_identity_succeeds_when_prefix_is_granted(arguments):
    assert resolve_identity(**arguments) == OperatorIdentity(arguments.get("namespace", "shop"))


@pytest.mark.parametrize("purpose", ["credentials", "deployCredentials"])
def test_resolve_operator_identity_returns_role_when_role_is_granted(purpose):
    assert resolve_identity(purpose=purpose, role=ROLE, bucket="any") == OperatorIdentity("shop", ROLE)


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ({"bucket": "state"}, "--lend-identity shop=s3://state/`"),
        ({"bucket": "state", "prefix": "shopping"}, "for s3://state/shopping/"),
        ({"bucket": "owned"}, "for s3://owned/"),
        ({"bucket": "shared"}, "for s3://shared/."),
        ({"bucket": "shared", "tool": "cdkd", "prefix": ""}, "for s3://shared/."),
        ({"bucket": "own", "namespace": "other"}, "not granted to the namespace other"),
        ({"bucket": "state", "namespace": "bank", "role": ROLE}, f"--lend-identity bank={ROLE}"),
        ({"bucket": "own", "role": f"{ROLE}-admin"}, "not granted"),
        ({"bucket": "own", "purpose": "deployCredentials"}, "deployCredentials.operatorIdentity.roleArn"),
        ({}, "only for state in a bucket"),
        ({"bucket": "own", "endpoint": "http://127.0.0.1:1"}, "custom endpoint"),
        ({"bucket": "own", "endpoint": "http://127.0.0.1:1", "role": ROLE}, "custom endpoint"),
        ({"bucket": "own", "spec": {"awsEndpoint": "http://127.0.0.1:1"}}, "custom endpoint"),
        ({"bucket": "own", "region": "s3-us-west-2"}, "region"),
    ],
    ids=str,
)
def test_resolve_operator_identity_raises_when_target_is_not_granted(arguments, expected_text):
    with pytest.raises(TerminalError) as error:
        resolve_identity(**arguments)
    assert error.value.reason is Reason.NOT_ALLOWED
    assert expected_text in error.value.message


def test_resolve_operator_identity_raises_when_prefix_has_parent_segment():
    with pytest.raises(TerminalError, match="segment"):
        resolve_identity(bucket="state", prefix="shop/../bank")


@pytest.mark.parametrize(
    "text", ["shop", "shop=", "shop=s3://", "*=s3://state", "shop=s3://state/*", "shop=state", f"shop={ROLE}*"]
)
def test_parse_raises_when_grant_is_malformed(text):
    with pytest.raises(ValueError, match="NAMESPACE=s3://BUCKET"):
        IdentityGrant.parse(text)


@given(st.text("ab/*.= \n", max_size=12))
def test_parse_ends_target_with_one_slash_when_target_is_s3_uri(suffix):
    try:
        grant = IdentityGrant.parse(f"shop=s3://{suffix}")
    except ValueError:
        return
    assert grant.target == f"s3://{suffix}".removesuffix("/") + "/"
    assert "//" not in grant.target.removeprefix("s3://")
