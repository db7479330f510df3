import subprocess
import sys

from click.testing import CliRunner

import anchor_hooks as ah
from anchor_hooks.cli import main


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


def test_every_public_name_is_documented():
    assert [name for name in ah.__all__ if not getattr(ah, name).__doc__] == []


def test_the_command_reports_bad_input_in_one_line(tmp_path):
    (tmp_path / "run.eqx").write_text("hello")
    result = CliRunner().invoke(main, ["score", str(tmp_path / "run.eqx")])
    assert result.exit_code == 1
    assert result.stderr.startswith(f"Error: Can't load {tmp_path / 'run.eqx'}: it is truncated, padded, or not a file")
    assert result.stderr.count("\n") == 1
