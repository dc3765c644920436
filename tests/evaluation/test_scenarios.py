"""What holds for every registered scenario and adapter."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import domainbed_icrm as icrm
from domainbed_icrm.errors import UserError
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.evaluation.scenario import Block, Scenario, Stage, parse_scenario
from domainbed_icrm.runtime import state
from tests import builders
from tests.builders import SHAPE, inputs, labels, same, split_of, trained
from tests.helpers import cli, pairwise, records, train
from tests.plugins import registered
from tests.report.sweeps import means, text

each_scenario = pytest.mark.parametrize("name", registered("scenario"))
each_adapter = pytest.mark.parametrize("name", registered("adapter"))
SIZES = [0, 2, 5]


def splits_of(lengths, seed=0):
    return [
        split_of(inputs(n, seed + number), labels(n, number), name=f"env{number}")
        for number, n in enumerate(lengths)
    ]


def logits_of(method, splits, name):
    """[sizes, rows of all splits, classes]"""
    kept = []
    metrics = {"keep": lambda logits, _: kept.append(logits) or 0}
    Evaluator(method).score_all(splits, SIZES, parse_scenario(name), metrics=metrics)
    by_split = {
        len(kept[i]): np.stack(kept[i : i + len(SIZES)]) for i in range(0, len(kept), len(SIZES))
    }
    return torch.from_numpy(np.concatenate([by_split[len(split)] for split in splits], 1))


@each_scenario
@given(lengths=st.lists(st.integers(1, 40), min_size=2, max_size=4), trial=st.integers(0, 3))
def test_each_example_is_scored_once_by_draws_that_ignore_the_inputs(name, lengths, trial):
    scenario = parse_scenario(name)
    blocks, again = (
        list(scenario.plan(Stage(splits_of(lengths, s), trial), SIZES)) for s in (0, 9)
    )
    for column, size in enumerate(SIZES):
        own = [(block, k) for block in blocks for c, k in block.columns if c == column]
        assert sorted(np.concatenate([b.queries for b, _ in own])) == list(range(sum(lengths)))
        assert all(prefix <= size for _, prefix in own)
    for block, twin in zip(blocks, again, strict=True):
        assert (list(block.queries), list(block.context)) == (
            list(twin.queries),
            list(twin.context),
        )
        assert scenario.queries_meet or not set(block.queries) & set(block.context)


@pytest.mark.slow
@each_scenario
@pytest.mark.parametrize("algorithm", ["ICRM", "ARM_CML", "BN_Adapt"])
def test_the_logits_are_those_of_one_prediction_for_each_block(name, algorithm):
    model, splits, scenario = trained(algorithm).eval(), splits_of([7, 9, 4]), parse_scenario(name)
    x, before = torch.cat([s.env.load(s.indices) for s in splits]), state.capture(model)
    blocks = list(scenario.plan(Stage(splits), SIZES))
    if any(b.together and not b.place for b in blocks) and not model.overrides("answer_together"):
        with pytest.raises(UserError, match="queries never meet"):
            logits_of(model, splits, name)
        return
    found = logits_of(model, splits, name)
    assert same(state.capture(model), before)
    so_far = x[:0]
    for block in blocks:
        for column, prefix in block.columns:
            queries, context = x[block.queries], x[block.context[:prefix]]
            if block.place and algorithm != "BN_Adapt":  # It keeps nothing of earlier batches.
                so_far = torch.cat([so_far[: block.place[0]], queries])
                context = so_far[-max(len(queries), model.default_window()) :]
            alone = block.together and not block.place
            plain = model.answer_together(queries) if alone else model.predict(queries, context)
            assert_close(found[column, block.queries], plain, atol=2e-5, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "algorithm"), pairwise(registered("scenario"), registered("adapter"))
)
def test_an_adapter_leaves_the_model_alone_and_no_query_meets_another(name, algorithm):
    model, splits = trained(algorithm).eval(), splits_of([6, 4])
    before, random, scenario = state.capture(model), state.random_state(), parse_scenario(name)
    found = logits_of(model, splits, name)
    assert same(state.capture(model), before)
    assert same(state.random_state(), random)
    assert found.isfinite().all()
    if not scenario.queries_meet:
        x = torch.cat([split.env.load(split.indices) for split in splits])
        block = max(
            scenario.plan(Stage(splits), SIZES), key=lambda b: len(b.queries) * len(b.context)
        )
        column, prefix = block.columns[-1]
        for query in block.queries:
            alone = model.predict(x[query : query + 1], x[block.context[:prefix]])
            assert_close(found[column, query], alone[0], atol=1e-4, rtol=1e-3)


def test_a_stream_carries_its_state_on_until_it_is_reset():
    model, splits = trained("TENT", tent_lr=0.5).eval(), splits_of([7, 9])
    x = torch.cat([split.env.load(split.indices) for split in splits])
    for name, n_streams in (("online", 2), ("continual", 1), ("continual:shuffle=true", 1)):
        found, begun = logits_of(model, splits, name)[2], 0
        for block in parse_scenario(name).plan(Stage(splits), [5]):
            if not block.place[0]:
                adapted, begun = (
                    icrm.adapt(model.network, "TENT", tent_lr=0.5, tent_steps=2),
                    begun + 1,
                )
            assert_close(found[block.queries], adapted.step(x[block.queries]))
        assert begun == n_streams
    with pytest.raises(UserError, match="its own context where that shows its labels"):
        logits_of(trained("ICRM_Supervised"), splits, "online")


def planned(name, lengths=(2000,), size=100):
    stage = Stage([split_of(torch.zeros(n, 1), torch.arange(n) % 10, f"e{n}") for n in lengths])
    return stage.labels, list(parse_scenario(name).plan(stage, [size]))


def shares(labels):
    return np.bincount(labels, minlength=10) / len(labels)


@pytest.mark.parametrize("alpha", [0.1, 1, 100])
def test_a_skewed_context_has_the_dirichlets_concentration_and_the_usual_queries(alpha):
    y, blocks = planned(f"skewed:alpha={alpha}", range(1990, 2000))
    expected = 0.99 * (alpha + 1) / (10 * alpha + 1) + 0.01
    assert np.mean([(shares(y[b.context]) ** 2).sum() for b in blocks]) == pytest.approx(
        expected, rel=0.15
    )
    usual = planned("iid", range(1990, 2000))[1]
    assert [list(b.queries) for b in blocks] == [list(b.queries) for b in usual]
    assert not any(block.repeats for block in blocks)


def test_under_label_shift_a_context_is_skewed_as_its_queries_are():
    y, blocks = planned("label_shift")
    assert np.mean([shares(y[b.queries]).max() for b in blocks]) > 0.4
    for block in blocks:
        assert np.abs(shares(y[block.context]) - shares(y[block.queries])).max() < 0.2
    y, blocks = planned("label_shift:alpha=1000")
    assert shares(y[blocks[0].queries]).max() < 0.2
    assert all(block.repeats for block in planned("label_shift", [40])[1])


@given(st.floats(0, 1), st.integers(1, 100))
def test_every_prefix_of_a_mixed_context_has_the_share(share, size):
    block = planned(f"mixed:share={share}", (300, 200, 100), size)[1][0]
    assert abs((block.context >= 300).sum() - share * size) <= 0.5 + 1e-9
    assert not block.repeats


def test_a_smaller_alpha_gives_a_stream_longer_runs():
    def changes(options):
        y, blocks = planned(f"online{options}")
        return np.count_nonzero(np.diff(y[np.concatenate([b.queries for b in blocks])]))

    assert (
        changes(":alpha=0")
        == 9
        <= changes(":alpha=0.01")
        < changes(":alpha=10")
        < 100
        < changes("")
    )
    mixed = planned("continual:shuffle=true", (300, 200))[1]
    assert all(0 < (block.queries < 300).sum() < len(block.queries) for block in mixed)


class Everywhere(Scenario):
    def context(self, scene, queries, outside):
        return scene.rng.permutation(np.concatenate([outside, *scene.others()]))


@pytest.mark.parametrize("algorithm", ["ICRM_Supervised", "BN_Adapt"])
def test_a_context_may_span_environments(algorithm, monkeypatch):
    monkeypatch.setattr("domainbed_icrm.evaluation.passes.MAX_ENCODED_BYTES", 0)
    model, splits = trained(algorithm), splits_of([7, 9, 4])
    x, stage = torch.cat([s.env.load(s.indices) for s in splits]), Stage(splits)
    expected = np.empty(20, int)
    for block in Everywhere().plan(stage, [6]):
        given = torch.from_numpy(stage.labels[block.context]) if model.uses_labels else None
        expected[block.queries] = model.predict(x[block.queries], x[block.context], given).argmax(1)
    scores = Evaluator(model).score_all(splits, [6], Everywhere())
    assert np.concatenate([score.predictions[0] for score in scores]).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("queries", "context", "prefix", "words"),
    [
        ([[0, 1]], [2], 1, "exactly once"),
        ([[0, 1], [1, 2]], [], 0, "exactly once"),
        ([[0, 1], [1]], [], 0, "exactly once"),
        ([[0, 1, 2]], [2], 1, "own block's context"),
        ([[0, 1, 3]], [], 0, "does not have"),
        ([[0], [1]], [2, 2], 2, "longer context"),
    ],
)
def test_a_scenario_that_breaks_the_protocol_gives_no_number(queries, context, prefix, words):
    class Faulty(Scenario):
        def blocks(self, scene, sizes):
            return (Block(np.array(q), np.array(context, int), [(0, prefix)]) for q in queries)

    with pytest.raises(UserError, match=words):
        Evaluator(trained("ICRM", steps=0)).score_all(splits_of([3]), [1], Faulty())


def test_natural_refuses_data_that_is_stored_class_by_class():
    split = split_of(inputs(30), torch.arange(30) // 10)
    with pytest.raises(UserError, match="class by class"):
        list(parse_scenario("natural").plan(Stage([split]), [2]))
    split.env.ordered = True
    assert len(list(parse_scenario("natural").plan(Stage([split]), [2]))) == 30


@given(st.text(alphabet="iidother:=, 01[", max_size=12))
def test_any_text_gives_a_scenario_or_a_clear_error(spelling):
    try:
        label = parse_scenario(spelling).label
    except UserError:
        return
    assert parse_scenario(label).label == label


def test_the_control_gets_a_row_and_the_jobs_own_scenario_does_not(tmp_path):
    train(tmp_path, steps=40).ok()
    flags = [("--scenario", "other"), ("--scenario", "iid")]
    for given_flags in flags:
        cli("evaluate", "--input_dir", tmp_path, *given_flags).ok()
    assert list(means(tmp_path, metric="avg", context=4)) == [
        "ICRM",
        "ICRM (other environment's context)",
    ]
    cli("evaluate", "--input_dir", tmp_path, "--scenario", "idd").refused("'iid'")


@pytest.mark.slow
def test_the_batch_scenario_is_the_batch_form_and_tables_say_so(tmp_path):
    train(tmp_path, "ERM", "RotatedDigits", steps=20, context_sizes=[0, 50]).ok()
    flags = ("evaluate", "--input_dir", tmp_path, "--algorithms", "BN_Adapt", "--context_sizes", 50)
    cli(*flags, "--scenario", "batch").ok()
    assert "BN_Adapt (batch): scored in batches whose queries see each other" in text(tmp_path)
    cli(*flags, "--hparams", '{"eval_form": "batch"}').refused("eval_form")
    found = means(tmp_path, metric="avg", context=50)
    assert found["BN_Adapt (batch)"] != found["ERM"]


def plain_network():
    torch.manual_seed(0)
    layers = [nn.Flatten(), nn.Linear(np.prod(SHAPE), 8), nn.BatchNorm1d(8), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(8, 3))


@each_adapter
def test_an_adapter_changes_a_copy_of_any_module_until_it_is_reset(name):
    network, x = plain_network(), inputs(5)
    before, adapted = state.capture(network), builders.adapted(network, name)
    fresh = adapted.predict(x)
    y = None if adapted.adapter.unlabeled_tasks else np.arange(32) % 2
    after = adapted.observe(3 * inputs(32, seed=1).numpy().astype(np.float64), y).predict(x)
    assert not torch.allclose(after, fresh)
    assert torch.equal(adapted.predict(x), after)
    assert_close(torch.cat([adapted.predict(row) for row in x.split(1)]), after)
    assert torch.equal(adapted.reset().predict(x), fresh)
    assert_close(adapted.predict(x, 3 * inputs(32, seed=1), y), after)
    assert torch.equal(adapted.predict(x), fresh)
    assert same(state.capture(network), before)
    assert network.training


@each_adapter
def test_an_adapter_on_erm_is_the_algorithm_of_its_name(name):
    x, context, algorithm = inputs(5), inputs(6, seed=1), trained(name)
    settings = {k: algorithm.hparams[k] for k in type(algorithm).settings.specs()}
    adapted = builders.adapted(trained("ERM").network, name, **settings)
    algorithm.learnt = adapted.source.learnt
    assert_close(adapted.predict(x, context=context), algorithm.predict(x, context))


@pytest.mark.slow
def test_an_earlier_evaluation_does_not_change_a_scenarios_record(tmp_path):
    train(tmp_path, "ERM", steps=20).ok()
    no_search = '{"t3a_supports": 20}'  # A search reads the validation data under each scenario.
    flags = ("evaluate", "--input_dir", tmp_path, "--algorithms", "T3A", "--hparams", no_search)
    found = []
    for more in (
        ["--scenario", "mixed"],
        [],
        ["--scenario", "mixed"],
        ["--scenario", "mixed", "--hparams", '{"t3a_supports": 1}'],
    ):
        cli(*flags, *more).ok()
        record = records(tmp_path, "evaluations.jsonl")[-1]
        found.append({k: v for k, v in record.items() if k.endswith("_acc")})
    assert found[0] == found[2] != found[3]
