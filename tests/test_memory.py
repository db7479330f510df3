"""Work at the sizes of real language models stays within half a gigabyte."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")]
PROGRAM = """
import re, torch, transformers, anchor_hooks as ah
from pathlib import Path

def llama(**sizes):
    config = transformers.LlamaConfig(**sizes, intermediate_size=8, num_attention_heads=1, head_dim=8)
    return ah.adapt(transformers.LlamaForCausalLM(config))

def added_gigabytes(call):
    def read(name):
        return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) / 1e6

    Path("/proc/self/clear_refs").write_text("5")  # forget the earlier peak
    before = read("VmRSS")
    call()
    return read("VmHWM") - before

model = llama(vocab_size=128_000, hidden_size=32, num_hidden_layers=2)
tokens, edit = torch.randint(5, 128_000, (2, 1024)), ah.Project(ah.Subspace.random(32))
metrics = {"kl": ah.metrics.kl(), "loss": ah.metrics.loss()}
print(added_gigabytes(lambda: ah.sweep(model, tokens, edit, metrics)))

model, tokens = llama(vocab_size=99, hidden_size=4096, num_hidden_layers=32), torch.randint(5, 99, (2, 600, 2))
print(added_gigabytes(lambda: ah.fit_contrast(model, *tokens).diff_in_means()))
"""


@pytest.mark.thorough
def test_kl_over_a_large_vocabulary_and_a_contrast_of_wide_states():
    printed = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stdout
    kl, contrast = map(float, printed.split())
    assert kl < 0.5
    assert contrast < 0.5
