import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import anchor_hooks as ah
from anchor_hooks.cli import main

PLACE = ("slices", "positions", "point", "layers", "heads")  # which `.at` documents, for every edit and loss


def run(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout


def test_help_imports_nothing_heavy():
    printed = run(
        "import sys; from anchor_hooks.cli import main; main(['--help'], standalone_mode=False); print(*sys.modules)"
    )
    assert {"study", "score", "train"} <= set(printed.split())
    assert not {"torch", "numpy", "xarray"} & set(printed.split())


def test_importing_every_public_name_changes_no_global_state():
    state = "print(torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().sum(), "
    state += "hash(repr(matplotlib.rcParams)))"
    before, after = run(
        f"import torch, matplotlib\n{state}\nfrom anchor_hooks import *\nload('lam0')\n{state}"
    ).splitlines()
    assert before == after


def public_callables():
    for module in (ah, ah.metrics, ah.plot, ah.colors, ah.schedules):
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value) and not name.startswith("_") and getattr(value, "__module__", "").startswith("anchor_"):
                yield name, value


def test_every_public_name_documents_its_arguments():
    lacking = [
        f"{name}({parameter})"
        for name, value in public_callables()
        if inspect.isfunction(value) or (hasattr(ah, name) and not issubclass(value, (Exception, dict)))
        for parameter in inspect.signature(value).parameters
        if parameter not in (*PLACE, "keep_norm", "conditions")
        and not re.search(rf"^\s+\**{parameter}: ", inspect.getdoc(value), re.M)
    ]
    assert lacking == []


def test_every_public_method_has_a_docstring():
    lacking = [
        f"{name}.{attribute}"
        for name, value in public_callables()
        if inspect.isclass(value)
        for attribute, member in inspect.getmembers(value, inspect.isfunction)
        if not attribute.startswith("_") and member.__module__.startswith("anchor_") and not inspect.getdoc(member)
    ]
    assert lacking == []


def test_the_reference_has_every_public_name():
    pages = "".join(page.read_text() for page in (Path(__file__).parents[1] / "docs/reference").glob("*.md"))
    assert set(re.findall(r"^::: anchor_hooks\.(\w+)", pages, re.M)) == set(ah.__all__)


def test_shapes_are_checked_while_the_tests_run():
    with pytest.raises(TypeError, match="kl_divergence"):
        ah.metrics.kl_divergence(torch.zeros(2, 3), torch.zeros(1, 3))


def test_the_command_reports_bad_input_in_one_line(tmp_path):
    (tmp_path / "run.eqx").write_text("hello")
    result = CliRunner().invoke(main, ["score", str(tmp_path / "run.eqx")])
    assert result.exit_code == 1
    assert result.stderr.startswith(f"Error: Can't load {tmp_path / 'run.eqx'}: it is truncated, padded, or not a file")
    assert result.stderr.count("\n") == 1
