"""Amounts, clamps, conditions, SAE features and control vectors."""

import gguf
import numpy as np
import pytest
import torch

import anchor_hooks as ah
from anchor_adapters.cache_reading import trace_of
from helpers import WIDTH, close, direction, moved, randn, random_tokens, refused, shared

TOKENS = random_tokens(4, 6)
LABELS = [False, False, True, True]
ENCODER, DECODER, CENTER = randn(3, WIDTH, seed=3)
FEATURE = ah.Subspace.sae(ENCODER, DECODER, 0.5, center=CENTER, threshold=1.0)


def at_slice(edit, index=2, **options):
    """The states that arrive and that leave."""
    trace = trace_of(ah.cache_stream(shared("llama-plain"), TOKENS, edit, **options))
    return trace.states(index, arriving=True), trace.states(index)


def test_a_gap_takes_one_class_mean_to_the_other_at_any_slice():
    fitted = ah.fit(shared("llama-plain"), TOKENS, LABELS, positions=-1).diff_in_means()
    for index in (1, 3):
        before, after = at_slice(ah.Steer(fitted, 1, unit="gap").at(index), index)
        close(after[:2, -1].mean(0), before[2:, -1].mean(0))
        before, after = at_slice(ah.Steer(-fitted[index], 1, unit="gap").at(index), index)
        close(after[2:, -1].mean(0), before[:2, -1].mean(0))


def test_amounts_by_slice_and_by_line():
    by_slice = ah.Steer(direction(), {1: 2.0, 3: -1.0})
    for index, amount in enumerate([0, 2, 0, -1]):
        before, after = at_slice(by_slice, index)
        close(after, before + amount * direction().basis)
    amounts = torch.tensor([1.0, 0, -2, 3])
    before, after = at_slice(ah.Steer(direction(), amounts).at(2), batch_size=3)
    close(after, before + amounts[:, None, None] * direction().basis)


def test_amounts_by_line_hold_where_lines_share_states(anchored):
    prompts, red = ah.colors.probe_lines().tokens[:2], ah.Subspace.axis(0, 64)
    is_moved = moved(ah.cache_stream(anchored, prompts, ah.Steer(red, [0.0, 1.0]).at(0)))[0]
    assert is_moved[1].all() and not is_moved[0].any()


def test_a_clamp_sets_the_coefficient_even_obliquely():
    leace = ah.fit(shared("llama-plain"), TOKENS, LABELS).leace()
    before, after = at_slice(ah.Clamp(leace, 1.5).at(2))
    close(leace[2].coefficients(after), torch.full((4, 6, 1), 1.5), atol=1e-4)
    close(direction().coefficients(at_slice(ah.Clamp(direction(), -2).at(2))[1]), torch.full((4, 6, 1), -2.0))
    close(torch.linalg.matrix_rank((after - before).flatten(0, 1), rtol=1e-4), 1)


def test_an_sae_feature_acts_through_its_activation():
    def activation(states):
        linear = (states - CENTER) @ ENCODER + 0.5
        return (linear * (linear > 1.0))[..., None]

    before, after = at_slice(ah.Project(FEATURE).at(2))
    assert 0 < (activation(before) > 0).float().mean() < 1
    close(after, before - activation(before) * DECODER, atol=1e-4)
    close(at_slice(ah.Clamp(FEATURE, 4).at(2))[1], before + (4 - activation(before)) * DECODER, atol=1e-4)
    steered = at_slice(ah.Steer(FEATURE, 2).at(2).when(FEATURE, above=0, reads="coefficient"))[1]
    close(steered, before + 2 * (activation(before) > 0) * DECODER / DECODER.norm())


def test_a_condition_reads_what_arrives_at_its_own_edit(each):
    gate, steer = direction(1), ah.Steer(direction(), 0.5).at(2)
    hide = ah.Project(gate).at(2)
    cosine = ah.alignment(ah.cache_stream(each, TOKENS), gate)[2].values
    gate, cosine = (gate, cosine) if cosine.mean() > 0 else (-gate, -cosine)
    limit = float(cosine[cosine > 0].mean())
    is_above = cosine > limit
    whole = ah.cache_stream(each, TOKENS, (hide >> steer).when(gate, above=limit))
    assert (moved(whole)[2] == is_above).all()
    close(
        trace_of(whole).states(2)[is_above], trace_of(ah.cache_stream(each, TOKENS, hide >> steer)).states(2)[is_above]
    )
    ah.check_contract(ah.cache_stream(each, TOKENS, gated := hide.when(gate, below=limit)), gated)
    after_hiding = ah.cache_stream(each, TOKENS, hide >> steer.when(gate, above=limit))
    close(trace_of(after_hiding).states(2), trace_of(ah.cache_stream(each, TOKENS, hide)).states(2))


def test_conditions_combine_with_positions_heads_and_each_other():
    model, gate = shared("llama-plain"), ah.Subspace.random(8)
    edit = ah.Steer(gate, 1.0).at(point="z", layers=1, heads=[0, 2], positions=slice(2, None))
    cosine = ah.alignment(ah.cache_stream(model, TOKENS, point="z"), gate, point="z").values
    expected = moved(ah.cache_stream(model, TOKENS, edit), "z") & (cosine[1:2] > -0.2) & (cosine[1:2] < 0.3)
    assert 0 < expected.sum() < moved(ah.cache_stream(model, TOKENS, edit), "z").sum()
    assert (
        moved(ah.cache_stream(model, TOKENS, edit.when(gate, above=-0.2).when(gate, below=0.3)), "z") == expected
    ).all()


def test_they_all_save_and_load(tmp_path):
    fitted = ah.fit(shared("llama-plain"), TOKENS, LABELS).diff_in_means()
    edit = (ah.Clamp(FEATURE, 2).at(1) >> ah.Steer(fitted, {1: 1.0, 2: -0.5}, unit="gap")).when(fitted, above=0)
    edit = edit >> ah.Steer(-direction(), [1, 2, 3, 4]).at(2)
    edit.save(tmp_path / "edit")
    assert repr(ah.load_edit(tmp_path / "edit")) == repr(edit) and ".when(" in repr(edit)
    assert at_slice(ah.load_edit(tmp_path / "edit"))[1].equal(at_slice(edit)[1])
    for subspace in (FEATURE, fitted[1]):
        subspace.save(tmp_path / "subspace")
        opened = ah.Subspace.open(tmp_path / "subspace")
        assert at_slice(ah.Project(opened))[1].equal(at_slice(ah.Project(subspace))[1]) and opened.gap == subspace.gap
    with refused("holds a saved edit"):
        FEATURE.save(tmp_path / "edit")


def test_a_control_vector_is_numbered_as_llama_cpp_numbers_layers(tmp_path):
    fitted = ah.fit(shared("llama-plain"), TOKENS, LABELS).diff_in_means()
    edit = ah.Steer(fitted, 2, unit="gap").at(slice(2, None)) >> ah.Steer(direction(), {3: -1.5})
    for _ in range(2):
        edit.save(tmp_path / "edit.gguf")
    stored = {each.name: np.array(each.data) for each in gguf.GGUFReader(tmp_path / "edit.gguf").tensors}
    assert list(stored) == ["direction.1", "direction.2"]
    close(stored["direction.1"], 2 * fitted[2].gap * fitted[2].basis[0])
    close(at_slice(ah.load_edit(tmp_path / "edit.gguf"), 3)[1], at_slice(edit, 3)[1])


STEER = ah.Steer(direction(), 1.0).at(2)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (STEER >> ah.Project(direction()), "can't hold a Project"),
        (STEER.at(positions=-1), "can't hold positions"),
        (STEER.when(direction(), above=0), "can't hold a condition"),
        (ah.Steer(direction(), 1.0).at(point="mlp_out"), "a point inside"),
        (ah.Steer(direction(), [1, 2]).at(2), "an amount for each line"),
        (ah.Steer(direction(), 1.0, keep_norm=True).at(2), "keep_norm"),
        (STEER.at(1), "can't steer slice 1"),
        (STEER.at(-1), "needs its slices listed"),
    ],
)
def test_what_a_control_vector_cannot_hold_is_refused_by_name(edit, message, tmp_path):
    with refused(message):
        edit.save(tmp_path / "edit.gguf")
    assert not list(tmp_path.iterdir())


def test_a_gguf_model_is_neither_opened_nor_replaced_and_a_cut_file_is_refused(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", "llama")
    writer.add_tensor("token_embd.weight", np.ones((2, 2), np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    with refused("token_embd"):
        ah.load_edit(path)
    with refused("left as it is"):
        STEER.save(path)
    STEER.save(path := tmp_path / "edit.gguf")
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with refused("edit.gguf"):
            ah.load_edit(path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ah.Steer(direction(), 1, unit="gap"), "fitted to two classes"),
        (lambda: ah.Steer(direction(), 1, unit="sd"), "unit must be"),
        (lambda: ah.Steer(direction(), [1, float("nan")]), "NaN"),
        (lambda: at_slice(ah.Steer(direction(), [1, 2])), "amounts for 2 lines"),
        (lambda: at_slice(ah.Steer(direction(), {1: 1}).at(2)), "amounts only for"),
        (lambda: STEER.when(direction()), "needs above= or below="),
        (lambda: STEER.when(direction(), above=3), "from -1 to 1"),
        (lambda: at_slice(STEER.when({1: direction()}, above=0)), "no subspace for"),
        (lambda: ah.Subspace.sae(randn(WIDTH, 2), randn(2, WIDTH), 0), "one feature's two vectors"),
        (lambda: ah.Lobe(FEATURE, 0.5), "orthogonal direction"),
    ],
)
def test_bad_input_is_refused(call, message):
    with refused(message):
        call()
