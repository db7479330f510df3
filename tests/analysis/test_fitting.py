import pytest
import torch

import anchor_hooks as ah
from helpers import build, close, random_tokens, refused, shared

TOKENS, LABELS = random_tokens(30, 5), torch.arange(30) % 3
MASK = (torch.arange(5) < 2 + torch.arange(30)[:, None] % 4).long()


def projector(subspace):
    return subspace.dual.T @ subspace.basis


def test_a_streamed_fit_equals_one_on_the_real_tokens_of_a_cache(model):
    _, cache = ah.run_with_cache(model, TOKENS, attention_mask=MASK)
    expected = ah.Subspace.leace(cache["resid_post", 1][MASK == 1], LABELS[:, None].expand(-1, 5)[MASK == 1])
    halves = [
        ah.fit(model, TOKENS[s], LABELS[s], attention_mask=MASK[s], batch_size=4, include_bos=True)
        for s in (slice(9), slice(9, 30))
    ]
    close(projector((halves[0] + halves[1]).leace()[2]), projector(expected), 1e-4)


def test_token_labels_and_contrasts_point_toward_the_positive_side(model):
    states = ah.cache_stream(model, TOKENS)["resid_post", 0]
    by_token = ah.fit(model, TOKENS, token_labels=TOKENS > 99, slices=1, include_bos=True).diff_in_means()
    contrast = ah.fit_contrast(model, TOKENS[:10], TOKENS[10:], slices=1).diff_in_means()
    for fitted, high, low in (
        (by_token, states[TOKENS > 99], states[TOKENS <= 99]),
        (contrast, states[:10, -1], states[10:, -1]),
    ):
        close(fitted[1].basis[0], torch.nn.functional.normalize(high.mean(0) - low.mean(0), dim=0))


def test_the_class_minus_100_is_left_out(ngpt):
    labels = torch.where(MASK == 1, TOKENS % 2, -100)
    assert ah.fit(ngpt, TOKENS, token_labels=labels)[0].count == MASK.sum()


def test_a_fitted_edit_objects_to_other_weights_but_not_to_another_dtype(model):
    name = "ngpt" if isinstance(model, ah.NGPT) else model.cfg.model_name.replace("custom", "hooked")
    fitted, other = ah.fit(model, TOKENS, LABELS).leace(), build(name, seed=1)
    assert ah.writes(ah.cache_stream(build(name, torch.bfloat16), TOKENS, ah.Project(fitted))).max() > 0
    with refused("other weights"):
        ah.Project(fitted).applied(other)
    assert ah.writes(ah.cache_stream(other, TOKENS, ah.Project(fitted[1].portable()))).max() > 0


def test_centering_is_an_objection_only_where_it_changes_the_meaning():
    raw, centered = shared("gpt2"), shared("gpt2-compat")
    on_raw, on_centered = (ah.fit(each, TOKENS, LABELS == 0).diff_in_means() for each in (raw, centered))
    with refused("compatibility mode"):
        ah.Project(on_raw).applied(centered)
    with refused("compatibility mode"):
        ah.Lobe(on_centered, 0.1).applied(raw)
    close(
        *(ah.run_with_cache(each, TOKENS, ah.Project(on_centered))[0].log_softmax(-1) for each in (raw, centered)), 1e-4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "either labels"), ({"labels": LABELS[:3]}, r"shape \[3\]"), ({"labels": TOKENS}, "token_labels")],
)
def test_bad_labels_are_named(ngpt, options, message):
    with refused(message):
        ah.fit(ngpt, TOKENS, **options)


def test_lines_of_different_lengths_take_a_list_of_labels_each(model):
    lines = [[5, 6, 7], [8, 9]]
    ragged, padded = (
        ah.fit(model, lines, token_labels=[[0, 1, -100], last], include_bos=True) for last in ([1, 0], [1, 0, 7])
    )
    assert (ragged[1].count, ragged[1].classes) == (4, [0, 1])
    close(ragged[1].xz, padded[1].xz)
    assert ah.fit(model, [[5, 6, 7]], token_labels=[[0, 1]], attention_mask=[[0, 1, 1]], include_bos=True)[1].count == 2
    with refused(r"lines of \[3, 1\] labels"):
        ah.fit(model, lines, token_labels=[[0, 1, 1], [1]])
