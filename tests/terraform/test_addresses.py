import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError
from stateshift.tools.terraform.addresses import WILDCARD, Address, ModuleCall, Resource, parse_address

NAMES = st.sampled_from(["a", "b-1", "_x", "data", "module", "resource", "größe"])
KEYS = st.none() | st.integers(0, 10**6) | st.text().map(lambda text: unicodedata.normalize("NFC", text))
KEYS |= st.text('$%{}"\\.[]*')
RESOURCES = st.builds(Resource, st.sampled_from(["managed", "data"]), st.just("t"), NAMES)
MODULES = st.lists(st.builds(ModuleCall, NAMES, KEYS), max_size=3).map(tuple)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" t.a[ 01 ] ", "t.a[1]"),
        ("t.a[1e1]", "t.a[10]"),
        ("resource.t.a", "t.a"),
        ("module.module.data.t.data", "module.module.data.t.data"),
        ('module.a["x.y[0]"].module.b[2]', 'module.a["x.y[0]"].module.b[2]'),
        ('t.a["u\u0308"]', 't.a["ü"]'),
        (r't.a["\u0041\U0001F600\u00A0"]', 't.a["A😀\\u00a0"]'),
        ('t.a["$${x} %%{y} $ %"]', 't.a["$${x} %%{y} $ %"]'),
    ],
)
def test_parse_address_returns_canonical_form_when_text_is_not_canonical(text, expected):
    assert str(parse_address(text)) == expected


def test_parse_address_distinguishes_keys_when_zero_empty_or_absent():
    assert [parse_address(f"t.a{key}").key for key in ("", "[0]", '[""]', '["0"]')] == [None, 0, "", "0"]


@pytest.mark.parametrize(
    "text",
    [
        *("", "t", "t.a.b", "t.a.", "t[0].a", "data.t", "module", "module.a.t", "module[0].a", "t.1a", "t.-a"),
        *("t.a[-1]", "t.a[1.5]", "t.a[*]", "t.a[]", "t.a[0][1]", "t.a[1e99]", 't.a["x]', "module.a." * 200 + "t.a"),
        *('t.a["${x}"]', r't.a["\x41"]', r't.a["\ud800"]', r't.a["\UFFFFFFFF"]'),
    ],
)
def test_parse_address_raises_invalid_address_when_text_is_malformed(text):
    with pytest.raises(TerminalError) as error:
        parse_address(text)
    assert error.value.reason is Reason.INVALID_ADDRESS


@pytest.mark.parametrize(
    ("text", "expected"),
    [("t.a[eu]", 't.a["eu"]'), ("module.m['eu'].t.a", 'module.m["eu"].t.a'), ("t.a.0", "t.a[0]")],
)
def test_parse_address_suggests_correction_when_key_is_mistyped(text, expected):
    with pytest.raises(TerminalError) as error:
        parse_address(text)
    assert error.value.message.endswith(f"Write {expected}.")


def test_parse_address_returns_string_key_when_asterisk_is_quoted():
    assert parse_address('module.m[*].t.a["*"]', wildcards=True).keys == (WILDCARD, "*")


@given(st.builds(Address, MODULES, RESOURCES, KEYS))
def test_parse_address_round_trips_when_address_is_formatted(address):
    assert parse_address(str(address)) == address


@given(st.text() | st.lists(st.sampled_from([*'.[]"\\*$%{ 0e-', "module", "data", "a", "\\u00"])).map("".join))
def test_parse_address_returns_address_or_raises_when_text_is_arbitrary(text):
    try:
        address = parse_address(text, wildcards=True)
    except TerminalError:
        return
    assert parse_address(str(address), wildcards=True) == address
