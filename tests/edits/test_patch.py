import torch

import anchor_hooks as ah
from helpers import close, direction, greedy, random_tokens, refused

SOURCE, TARGET = random_tokens(2, 5), random_tokens(2, 5, seed=1)


def test_patching_a_whole_slice_gives_the_sources_logits(model):
    logits, cache = model.run_with_cache(SOURCE)
    with ah.Patch(cache).at(1).applied(model):
        assert torch.equal(model(TARGET), logits)


def test_patching_a_subspace_takes_only_that_part(model):
    subspace, (_, source) = direction(rank=3), ah.run_with_cache(model, SOURCE)
    _, clean = ah.run_with_cache(model, TARGET)
    _, cache = ah.run_with_cache(model, TARGET, ah.Patch(source, subspace).at(1))
    before, theirs = clean["resid_post", 0], source["resid_post", 0]
    expected = before + (theirs - before) @ subspace.basis.T @ subspace.basis
    close(torch.cosine_similarity(cache["resid_post", 0], expected, -1), torch.ones(2, 5))


def test_one_padded_line_patches_every_line_by_position(model):
    _, cache = ah.run_with_cache(model, [[0, 0, 9, 8, 7]], attention_mask=[[0, 0, 1, 1, 1]])
    with ah.Patch(cache).at(0).applied(model):
        close(model(TARGET[:, :3]), model(torch.tensor([[9, 8, 7]] * 2)), 1e-4)


def test_a_patch_that_does_not_fit_is_refused(model):
    patch = ah.Patch(ah.run_with_cache(model, SOURCE)[1])
    with refused("2 lines, but the input 3"):
        ah.run_with_cache(model, random_tokens(3, 5), patch)
    with refused("ends before position 5"), patch.applied(model):
        greedy(model, TARGET, 3)
    with patch.at(positions="prompt").applied(model):
        patched = greedy(model, TARGET, 3)
    assert torch.equal(patched[:, 5:], greedy(model, SOURCE, 3)[:, 5:])
