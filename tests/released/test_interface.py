"""The public names of every format version stay, and the release knows its own number."""

import re
from pathlib import Path

import pytest
from released import interface
from released.promises import INTERFACES, assert_same_interface

import jaxrnn


@pytest.mark.parametrize("module", ["jaxrnn", "jaxrnn.compat", "jaxrnn.convert"])
def test_names_and_parameters_stay(module):
    assert_same_interface(module)


def test_a_record_keeps_its_fields():
    today = interface.describe_record()
    for released in INTERFACES:
        assert today[: len(released["record"])] == released["record"]


def test_the_version_is_the_changelogs_newest_heading():
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text(encoding="utf-8")
    assert jaxrnn.__version__ == re.findall(r"^## (\S+)", changelog, re.MULTILINE)[0]


def test_not_fused_is_the_value_error_that_native_raises():
    with pytest.raises(jaxrnn.NotFused) as caught:
        jaxrnn.fuse(lambda: 1.0, implementation="native")()
    assert isinstance(caught.value, ValueError)
