import subprocess
import sys

import torch

import anchor_hooks as ah
from helpers import WIDTH, direction, random_tokens, refused, tiny_ngpt

TOKENS = random_tokens(4, 6)


def test_a_composed_edit_gives_identical_logits_in_a_new_process(ngpt, tmp_path):
    _, cache = ah.run_with_cache(ngpt, TOKENS.flip(0))
    edit = (
        ah.Project(ah.fit(ngpt, TOKENS, [0, 1, 0, 1]).leace(), 0.7).at(slice(1, None), ["op1", -1, slice(2, 4)])
        >> ah.Lobe(direction(), 0.1, power=2).at(positions=TOKENS % 2 == 0)
        >> ah.Repel(direction(1), 0.1, 0.0, smooth=True, keep_norm=True)
        >> ah.Steer(direction(2), torch.tensor(0.3, requires_grad=True)).at(-1, ah.Token(int(TOKENS[0, 0])))
        >> ah.Patch(cache, direction(3, rank=2)).at(2)
    )
    edit.save(tmp_path / "edit")
    ngpt.save(tmp_path / "model")
    program = (
        "import anchor_hooks as ah; "
        f"print(ah.run_with_cache(ah.load('./model'), {TOKENS.tolist()}, ah.load_edit('edit'))[0].tolist())"
    )
    printed = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert printed.stdout.strip() == str(ah.run_with_cache(ngpt, TOKENS, edit)[0].tolist())
    with refused("other weights"):
        ah.load_edit(tmp_path / "edit").applied(tiny_ngpt(seed=1))


def test_a_patch_saves_only_the_slices_that_it_uses(ngpt, tmp_path):
    ah.Patch(ah.run_with_cache(ngpt, TOKENS)[1]).at(-2).save(tmp_path / "edit")
    assert list(ah.load_edit(tmp_path / "edit").cache.states) == [2]


def test_a_function_is_refused_by_name_and_the_earlier_file_stays(tmp_path):
    def my_noise(states):
        return states

    edit = ah.Project(ah.Subspace.axis(0, WIDTH))
    edit.save(tmp_path / "edit")
    with refused("my_noise"):
        (edit >> ah.Apply(my_noise)).save(tmp_path / "edit")
    assert repr(ah.load_edit(tmp_path / "edit")) == repr(edit)


def test_a_model_is_not_an_edit(ngpt, tmp_path):
    ngpt.save(tmp_path / "model")
    with refused("holds a saved model"):
        ah.load_edit(tmp_path / "model")
