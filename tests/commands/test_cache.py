"""The commands' cache saves time, never warns, and never costs the user an entry of their own."""

import os
import subprocess
import sys
import warnings

import pytest

from dkjax.commands.cache import MAX_BYTES, compilation_cache

# The command's entry point, around one small program in place of a command's many.
COMMAND = """
import dkjax.commands.main as command

def app():
    import jax
    jax.monitoring.register_event_listener(lambda event, **_: event.endswith("cache_hits") and print("hit"))
    jax.jit(lambda x: x + 1)(1.0)

command.app = app
command.main()
"""


@pytest.fixture(autouse=True)
def own(tmp_path, monkeypatch):
    """dkjax's own folder, for a user with no JAX settings."""
    environment = {name: value for name, value in os.environ.items() if "JAX_" not in name or "CACHE" not in name}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: str(tmp_path / name))
    return tmp_path / "dkjax"


def finds_its_program(own):
    script = f"import platformdirs; platformdirs.user_cache_dir = lambda _: {str(own)!r}\n{COMMAND}"
    run = subprocess.run([sys.executable, "-c", script], env=os.environ, capture_output=True, text=True, check=True)
    assert run.stderr == ""
    return run.stdout == "hit\n"


def entry(path, size, used=0):
    path.parent.mkdir(exist_ok=True)
    path.touch()
    os.truncate(path, size)
    os.utime(path, (used, used))
    return path


def test_a_truncated_entry_is_silently_replaced_and_then_found(own):
    assert not finds_its_program(own)
    (program,) = own.glob("*-cache")
    os.truncate(program, 100)
    assert [finds_its_program(own), finds_its_program(own)] == [False, True]


def test_the_users_own_cache_is_added_to_and_never_trimmed(own, tmp_path):
    users = entry(tmp_path / "users" / "jit__lambda-0-cache", 2 * MAX_BYTES)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(users.parent)
    assert not finds_its_program(own)
    (program,) = set(users.parent.iterdir()) - {users}
    os.truncate(program, 100)
    assert not finds_its_program(own)
    assert users.stat().st_size == 2 * MAX_BYTES and not own.exists()


@pytest.mark.parametrize("limit_set_in", ["the environment", "a script"])
def test_a_users_cache_with_a_size_limit_is_not_shared(limit_set_in, tmp_path):
    users = entry(tmp_path / "users" / "jit_f-0-cache", 2 * MAX_BYTES)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(users.parent)
    if limit_set_in == "a script":
        entry(users.with_name("jit_f-0-atime"), 8)
    else:
        os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(2 * MAX_BYTES)
    with compilation_cache():
        assert os.environ["JAX_COMPILATION_CACHE_DIR"] == str(users.parent / "dkjax")
    assert users.exists()


def test_dkjaxs_own_cache_keeps_the_most_recently_used_programs(own):
    with compilation_cache():
        entries = [entry(own / f"jit_f-{used}-cache", MAX_BYTES // 2, used) for used in (3, 1, 4, 2)]
    assert [path.exists() for path in entries] == [True, False, True, False]


def test_a_folder_that_cannot_be_made_costs_only_time(own):
    own.touch()
    assert not finds_its_program(own)


def test_other_warnings_are_still_shown():
    with pytest.warns(UserWarning, match="too few rows"), compilation_cache():
        warnings.warn("too few rows", stacklevel=1)
