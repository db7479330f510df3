import pytest
import torch

import anchor_hooks as ah
from helpers import EACH_CLASS, build, close, direction, random_tokens, refused

TOKENS, SUBSPACE = random_tokens(3, 6), direction()
LABELLED = torch.tensor([[1, 1, 0, 1, 1, 1], [0] * 6, [0, 0, 1, 0, 0, 0]]).bool()


@pytest.mark.parametrize("temperature", [0.1, 1e-4])
def test_the_terms_follow_their_formulas_on_any_stream(any_model, temperature):
    with ah.record(any_model) as recording:
        any_model(TOKENS)
    alpha = torch.tensor(ah.alignment(recording.cache, SUBSPACE).values).double()
    close(ah.Anchor(SUBSPACE)(recording, LABELLED), (1 - alpha[:, LABELLED]).mean())
    close(ah.AntiSubspace(SUBSPACE).at([1, 2], -1)(recording), alpha[1:3, :, -1].square().mean())
    groups = [alpha[:, 0, :2], alpha[:, 0, 3:], alpha[:, 2, 2:3]]
    pooled = [-temperature * (((g - 1) / temperature).logsumexp(1) - torch.tensor(g.shape[1]).log()) for g in groups]
    numbers = torch.tensor([900, 900, 900, -4, -4, -4]).expand(3, 6)
    close(ah.Anchor(SUBSPACE, temperature)(recording, LABELLED, numbers), torch.stack(pooled).mean())


@pytest.mark.parametrize("temperature", [None, 0.1])
def test_a_batch_without_labels_gives_zero_loss_and_gradient(ngpt, temperature):
    with ah.record(ngpt) as recording:
        ngpt(TOKENS)
    loss = ah.Anchor(SUBSPACE, temperature)(recording, LABELLED & False)
    loss.backward()
    assert loss == 0
    assert not ngpt.W_E.grad.any()


def test_pads_do_not_count(model):
    losses = []
    for pads in (0, 2):
        tokens, mask = (torch.nn.functional.pad(each, (0, pads)) for each in (TOKENS, torch.ones_like(TOKENS)))
        with ah.record(model) as recording:
            model(tokens, attention_mask=mask)
        losses.append(ah.AntiSubspace(SUBSPACE)(recording))
    close(*losses)


@pytest.mark.parametrize("name", EACH_CLASS)
def test_the_terms_anchor_a_token_in_a_plain_training_loop(name):
    model = build(name)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(25):
        with ah.record(model) as recording:
            model(TOKENS)
        optimizer.zero_grad()
        (ah.Anchor(SUBSPACE)(recording, 2) + ah.AntiSubspace(SUBSPACE)(recording)).backward()
        optimizer.step()
    alpha = ah.alignment(recording.cache, SUBSPACE).mean(["slice", "line"]).values
    assert alpha[2] > 0.6 > abs(alpha[[0, 1, 3, 4, 5]]).max()


def test_a_loss_needs_a_recorded_pass(ngpt):
    with refused("Nothing was recorded"), ah.record(ngpt) as recording:
        ah.Anchor(SUBSPACE)(recording)


def test_slices_can_be_weighed_or_pooled(ngpt):
    with ah.record(ngpt) as recording:
        ngpt(TOKENS)
    alpha = torch.tensor(ah.alignment(recording.cache, SUBSPACE).values).double()[1:3]
    weighed = ah.AntiSubspace(SUBSPACE, weights=[3, 0.5]).at([1, 2])
    close(weighed(recording), (3 * alpha[0].square().mean() + 0.5 * alpha[1].square().mean()) / 2)
    by_line = [alpha[:, line, LABELLED[line]] for line in (0, 2)]
    pooled = [-0.1 * ((each - 1) / 0.1).exp().mean().log() for each in by_line]
    close(ah.Anchor(SUBSPACE, 0.1, pool_slices=True).at([1, 2])(recording, LABELLED), sum(pooled) / 2)
