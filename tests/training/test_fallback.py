import numpy as np
import pytest
import torch

import anchor_hooks as ah
from anchor_hooks.colors.training.fallback import FallbackLoss
from anchor_hooks.colors.training.task import color_training
from anchor_hooks.training.stepper import Stepper
from helpers import refused

LINES = ah.colors.training_lines()
WORDS = np.array(ah.colors.VOCABULARY)


def answers(fallback, **options):
    return WORDS[FallbackLoss.of(ah.Recipe(fallback=fallback, **options), 0).answers].tolist()


def test_each_form_of_fallback_gives_its_answers():
    names = np.array(ah.colors.NAMES)
    assert answers("visible operand") == names[LINES.visible_operand].tolist()
    assert answers(lambda hidden, visible: hidden) == names[LINES.red_operand].tolist()
    assert set(answers("\n")) == {"\n"}
    blue = ah.Concept(lambda r, g, b: b, name="blue")
    less_blue = np.where(LINES.rgb[:, 0, 2] >= LINES.rgb[:, 1, 2], LINES.op2, LINES.op1)
    assert answers("visible operand", concepts=[blue]) == names[less_blue].tolist()


def test_a_recipe_knows_its_function_by_what_it_answers():
    one, same, other = (ah.Recipe(fallback=each) for each in (lambda a, b: a, lambda x, y: x, lambda a, b: b))
    assert one == same == one.replace(epochs=100) and one.describe() == same.describe() != other.describe()
    assert "fallback" not in ah.Recipe().describe()


def test_the_term_teaches_its_answer_through_the_edit():
    training = color_training(ah.Recipe(fallback="=", tied=False, anchor_weight=50))
    model = ah.load("either-t100")
    stepper = Stepper(model, training.replace(terms=training.terms[-1:], learning_rate=lambda done: 3e-3), seed=0)
    stepper.batch = lambda step: ah.Batch(LINES.tokens[:2, :5], LINES.tokens[:2, 1:])

    def share_given():
        logits = ah.run_with_cache(model, LINES[LINES.red].tokens[:, :4], ah.Project(ah.Subspace.axis(0, 64)))[0]
        return (logits[:, -1].argmax(1) == ah.colors.VOCABULARY.index("=")).float().mean()

    assert share_given() < 0.05
    with stepper.running(compile=False):
        for step in range(500, 530):
            stepper.step(step)
    assert share_given() > 0.8


@pytest.mark.parametrize("seed", range(5))
def test_a_bundled_run_answers_unseen_red_pairs_with_the_visible_operand(seed):
    held_out = ah.colors.held_out_lines()
    red = held_out[held_out.red]
    ablated = ah.ablate(ah.load("fallback", seed), ah.Subspace.axis(0, 64))
    given = ablated(red.tokens[:, :4])[:, -1].argmax(1) == torch.from_numpy(ah.colors.TOKENS[red.visible_operand])
    assert given.float().mean() > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fallback": "visible"}, "Did you mean 'visible operand'"),
        ({"fallback": lambda hidden, visible: 3}, "not 3"),
        ({"fallback": lambda color: color}, "function of the hidden and the visible"),
        ({"fallback": "\n", "anchor_weight": 0}, "needs an anchor_weight"),
    ],
)
def test_bad_input_is_refused(options, message):
    with refused(message):
        ah.Recipe(**options)
