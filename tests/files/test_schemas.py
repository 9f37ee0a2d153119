"""The schemas account for every field of their classes, and format 2 keeps all that format 1 did."""

import dataclasses
import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import jax
import numpy as np
import pytest

import dkjax as dk
from dkjax.files.schemas import RECORDS
from dkjax.files.tree import record_of
from tests.files.test_releases import OUTPUTS, SAVED, original


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.kind)
def test_every_argument_of_a_class_is_saved_or_declared_to_stay_in_memory(record):
    attributes = {record.attribute(name) for name in (*record.fields, *record.optional, *record.memory_only)}
    arguments = set(inspect.signature(resolve_name(record.cls)).parameters)
    assert {name for name in attributes if not name.endswith("_")} == arguments


def test_the_manual_lists_every_record_with_its_fields():
    page = (Path(__file__).parents[2] / "docs" / "files.md").read_text("utf-8")
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*) \|$", page, re.MULTILINE))
    documented = {record.kind: set(re.findall(r"`(\w+)`", rows.get(record.kind, ""))) for record in RECORDS}
    assert [
        (r.kind, name) for r in RECORDS for name in r.fields + r.optional if name not in documented[r.kind]
    ] == []


def assert_same(loaded, saved):
    """Equal in type and value, all the way down. Fields that stay in memory are gone."""
    assert type(loaded) is type(saved)
    if record := record_of(saved):
        names = {record.attribute(name) for name in record.fields}
        if not dataclasses.is_dataclass(saved):  # also what a schema may have forgotten
            names |= {name for name in getattr(saved, "__dict__", ()) if not name.startswith("_")}
        dropped = {record.attribute(name) for name in record.memory_only}
        assert all(getattr(loaded, name) is None for name in dropped)
        for name in names - dropped:
            assert_same(getattr(loaded, name), getattr(saved, name))
    elif isinstance(saved, dict):
        assert_same(list(loaded.items()), list(saved.items()))
    elif isinstance(saved, tuple | list):
        for pair in zip(loaded, saved, strict=True):
            assert_same(*pair)
    elif saved is None or isinstance(saved, np.ndarray | jax.Array | str | int | float):
        np.testing.assert_array_equal(loaded, saved, strict=True)


@pytest.mark.parametrize("kind", [path.stem for path in sorted(SAVED.glob("v1/*.safetensors"))])
def test_a_format_1_file_saved_again_gives_the_same_result(kind, tmp_path):
    like = original(kind)
    migrated = dk.load(SAVED / "v1" / f"{kind}.safetensors", like=like)
    dk.save(migrated, tmp_path / "again")
    again = dk.load(tmp_path / "again", like=like)
    assert_same(again, migrated)
    np.testing.assert_allclose(OUTPUTS[kind](again), OUTPUTS[kind](migrated), rtol=1e-6)
