"""Each line of the evaluation protocol."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from domainbed_icrm import get_algorithm_class as kind
from domainbed_icrm.errors import DivergedError, UserError
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.evaluation.scenarios import InBatches
from domainbed_icrm.foreign.predictors import as_predictor
from domainbed_icrm.methods.base import Method
from domainbed_icrm.runtime import state
from tests.builders import (
    SHAPE,
    all_logits,
    build,
    inputs,
    labels,
    plan_blocks,
    same,
    split_of,
    trained,
)
from tests.plugins import ALGORITHMS, WRAPPED

each_algorithm = pytest.mark.parametrize("name", [*ALGORITHMS, *WRAPPED])
SIZES = [0, 25, 50, 75, 100]


def overrides(name, function):
    return getattr(kind(name), function) is not getattr(Method, function)


def blank(n, name="env"):
    return split_of(torch.zeros(n, 1), name=name)


def draws(split, sizes=SIZES, trial=0):
    return [(b.queries.tolist(), b.context.tolist()) for b in plan_blocks(split, sizes, trial)]


@given(st.integers(1, 700), st.integers(0, 5), st.sampled_from([1, 25, 50, 75, 100]))
def test_every_example_is_scored_once_with_context_from_outside_its_block(n, trial, size):
    blocks = list(plan_blocks(blank(n), [0, size], trial))
    assert sorted(np.concatenate([block.queries for block in blocks])) == list(range(n))
    for block in blocks:
        assert not set(block.queries) & set(block.context)
        assert len(block.context) == (size if n > 1 else 0)
        assert block.short == (len(set(block.context)) < size)
    assert any(block.short for block in blocks) == (n - 1 < size)


@given(st.integers(2, 700), st.integers(1, 100), st.integers(100, 300))
def test_smaller_contexts_are_prefixes_whatever_else_is_asked_for(n, small, large):
    pairs = zip(draws(blank(n), [small]), draws(blank(n), [0, large]), strict=True)
    for (queries, context), (same_queries, longer) in pairs:
        assert queries == same_queries
        assert context == longer[:small]


def test_each_block_draws_its_own_context():
    contexts = [tuple(context) for _, context in draws(blank(1000))]
    assert len(set(contexts)) == len(contexts) > 1


def test_draws_depend_on_the_trial_and_the_environment_alone():
    first = draws(blank(300))
    state.seed_everything(99)
    assert draws(split_of(inputs(300))) == first
    assert draws(blank(300), trial=1) != first
    assert draws(blank(300, "another")) != first


def test_ordered_context_is_what_came_before():
    split = blank(6)
    split.env.ordered = True
    assert draws(split, [3]) == [([i], list(range(max(0, i - 3), i))) for i in range(6)]


@pytest.mark.parametrize("positions", ["learned", "none"])
@pytest.mark.parametrize("ordered", [False, True])
def test_fast_logits_equal_one_plain_pass_per_query(positions, ordered):
    model, x, sizes = trained("ICRM", positions=positions).eval(), inputs(30), [0, 3, 7]
    split = split_of(x)
    split.env.ordered = ordered
    fast = all_logits(model, split, sizes)
    for block in plan_blocks(split, sizes, 0):
        for column, prefix in block.columns:
            for query in block.queries:
                sequence = x[[*block.context[:prefix], query]][None]
                plain = model.network(sequence, labels(prefix + 1)[None])[0, -1]
                assert_close(fast[column, query], plain, atol=1e-5, rtol=1e-4)


@each_algorithm
def test_neither_labels_nor_other_queries_change_a_prediction(name):
    model, x, sizes = trained(name), inputs(60), [0, 4]
    before = all_logits(model, split_of(x), sizes)
    method, relabelled = as_predictor(model, SHAPE), split_of(x, labels(60, seed=5))
    assert torch.allclose(before[0], before[1]) != (method.uses_context and name != "FineTune")
    assert torch.equal(before, all_logits(model, relabelled, sizes)) != method.uses_labels
    query, *others = next(plan_blocks(split_of(x), sizes, 0)).queries
    x[others] += 5
    assert_close(all_logits(model, split_of(x), sizes)[:, query], before[:, query])


def test_a_later_example_changes_no_earlier_position():
    network, x = trained("ICRM").eval().network, inputs(8)
    before = network(x[None], labels(8)[None])[0]
    x[5] += 1
    after = network(x[None], labels(8)[None])[0]
    assert_close(after[:5], before[:5])
    assert not torch.allclose(after[6:], before[6:])


@each_algorithm
def test_evaluation_changes_nothing_and_ignores_its_batch_size(name):
    model, split = trained(name), split_of(inputs(40))
    before, random = state.capture(model), state.random_state()
    logits = all_logits(model, split, [0, 4])
    assert same(state.capture(model), before)
    assert same(state.random_state(), random)
    assert all(module.training for module in model.modules())
    all_logits(model, split_of(inputs(9, seed=3), name="in between"), [4])
    assert_close(all_logits(model, split, [0, 4], batch_size=7), logits, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "name", [n for n in ALGORITHMS if overrides(n, "encode") or not kind(n).uses_context]
)
def test_each_image_passes_the_backbone_once(name):
    model, seen = trained(name), []
    model.featurizer.register_forward_hook(lambda _, x, __: seen.append(len(x[0])))
    all_logits(model, split_of(inputs(150)), SIZES)
    assert sum(seen) == 150


def test_repeats_are_reported_and_a_lone_example_is_scored():
    evaluator = Evaluator(trained("ICRM"))
    assert not evaluator.score(split_of(inputs(26)), [25]).repeated_context
    assert evaluator.score(split_of(inputs(25)), [25]).repeated_context
    for method in (evaluator.method, trained("TENT")):
        assert Evaluator(method).score(split_of(inputs(1)), [0, 25]).predictions.min() >= 0


def test_accuracy_counts_the_right_predictions():
    model, x = trained("ICRM"), inputs(40)
    y = model.predict(x).argmax(1)
    y[:10] = (y[:10] + 1) % 3
    assert Evaluator(model).score(split_of(x, y), [0]).values == [0.75]


def test_the_control_takes_all_context_from_the_other_environment():
    model, x, other = trained("ICRM"), inputs(20), inputs(1, seed=1).repeat(9, 1, 1, 1)
    logits = all_logits(model, split_of(x), [4], split_of(other, name="other"))
    assert_close(logits[0], model.predict(x, context=other[:4]), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", [n for n in ALGORITHMS if overrides(n, "answer_together")])
def test_the_batch_form_scores_everything_and_lets_queries_meet(name):
    model, x = trained(name).eval(), inputs(10)
    [score] = Evaluator(model).score_all([split_of(x)], [0, 4, 10], InBatches(), keep_logits=True)
    logits = torch.from_numpy(score.logits)
    assert logits.isfinite().all()
    assert_close(logits[0], model.predict(x))
    assert_close(logits[2], model.answer_together(x), atol=1e-4, rtol=1e-3)


class Peeking(nn.Linear):
    def predict(self, x):
        return self((x - x.mean(0) / 2).flatten(1))


def test_a_foreign_algorithm_cannot_see_other_queries():
    algorithm, x = Peeking(400, 3), inputs(12)
    alone = torch.cat([algorithm.predict(row) for row in x.split(1)])
    assert_close(as_predictor(algorithm, SHAPE).predict(x), alone)


def test_logits_that_are_not_finite_are_never_scored():
    with pytest.raises(DivergedError):
        Evaluator(build("ERM")).score(split_of(inputs(5) * torch.nan), [0])


def test_a_context_beyond_the_learned_positions_is_refused():
    with pytest.raises(UserError, match="positions"):
        Evaluator(build("ICRM", positions="learned")).score(split_of(inputs(30)), [8])
