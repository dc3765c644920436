"""Each figure draws the numbers of the tables."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from domainbed_icrm import UserError
from domainbed_icrm.data.environment import ArrayEnvironment
from domainbed_icrm.report import plots
from domainbed_icrm.report.attention import draw_attention
from domainbed_icrm.report.figures import probe
from domainbed_icrm.report.results import load_results
from tests.report.sweeps import arguments, record, write_job


def test_curves_and_heat_map(tmp_path):
    write_job(tmp_path, record(test=((0.5, 0.6), (0.1, 0.2))))
    write_job(tmp_path, record(arguments(trial=1), test=((0.7, 0.8), (0.3, 0.6))))
    (scores,) = load_results(tmp_path).scores
    average, worst = plots.context_curves(scores).figure.axes
    assert average.lines[0].get_xydata() == pytest.approx(np.array([[0, 40], [10, 55]]))
    assert worst.lines[0].get_ydata() == pytest.approx([20, 40])
    band = worst.collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx(40 + 20 / 2**0.5)
    heat = plots.heat_map(scores).figure.axes[0]
    assert [label.get_text() for label in heat.get_yticklabels()] == ["t", "s"]
    assert [text.get_text() for text in heat.texts] == ["20", "40", "60", "70"]
    assert plots.training_curves(scores).figure.axes[2].lines[0].get_ydata() == pytest.approx([55])


@pytest.mark.parametrize(("steps", "drawn"), [([0, 5, 10], [5, 10]), ([0, 10], [0, 10])])
def test_accuracy_at_step_0_is_drawn_only_if_a_curve_needs_it(steps, drawn, tmp_path):
    write_job(tmp_path, *(record(step=step) | {"loss": 1.0} for step in steps))
    panels = plots.training_curves(load_results(tmp_path).scores[0]).figure.axes
    assert [list(axes.lines[0].get_xdata()) for axes in panels] == [steps, drawn, drawn]


def test_rows_that_differ_in_adapter_rate_make_one_curve(tmp_path):
    for chosen, iid in [
        ({"map_lr": 1e-3}, 0.9),
        ({"map_lr": 1e-5}, 0.7),
        ({}, 0.8),
        ({"map_lr": 1e-3, "lr": 1}, 0.1),
    ]:
        line = record(arguments("VREx_MAP", chosen=chosen), iid=iid)
        write_job(tmp_path, line | {"hparams": {"map_lr": 1e-4} | chosen})
    axes = plots.iid_against_ood(load_results(tmp_path).scores[0], None).figure.axes[0]
    curves = sorted(list(bars.lines[0].get_xdata()) for bars in axes.containers)
    assert curves == [pytest.approx([10]), pytest.approx([70, 80, 90])]


def test_attention_puts_each_weight_under_its_own_image():
    weights = torch.tensor([[[0.25] * 4] * 2, [[0.1, 0.6, 0.2, 0.1], [0.1, 0.4, 0.4, 0.1]]])
    model = SimpleNamespace(
        attention=lambda query, context: weights,
        predict_labels=lambda x, context: ["dog"],
        preprocessing=None,
    )
    query, context = torch.ones(1, 2, 2), torch.tensor([0, 0.25, 0.5]).view(3, 1, 1, 1)
    context = context.expand(3, 1, 2, 2)
    figure = draw_attention(model, query, context)
    shown = [(axes.images[0].get_array().max(), axes.get_xlabel()) for axes in figure.axes]
    assert shown == [(1, "10.0% on itself"), (0.25, "50.0%"), (0.5, "30.0%"), (0, "10.0%")]
    assert "dog" in figure.axes[0].get_title()
    with pytest.raises(UserError, match="No head 2"):
        draw_attention(model, query, context, head=2)
    with pytest.raises(UserError, match="over images"):
        draw_attention(model, torch.ones(2), torch.ones(3, 2))


class Spy:
    """Inputs are (environment, index). Only a context gives the environment away."""

    def __init__(self):
        self.calls = []

    def embed(self, x, context=None):
        self.calls.append((x, x[:0] if context is None else context))
        return x[:, 1:] if context is None else x[:, 1:] * 0 + context[:, 0].mean()


def test_the_probe_is_scored_on_examples_that_it_never_met():
    rows = [np.stack([np.full(40, env), np.arange(40)], axis=1) for env in range(3)]
    environments = [ArrayEnvironment(str(i), "test", r, np.zeros(40)) for i, r in enumerate(rows)]
    spy = Spy()
    found = probe(spy, environments, largest=100)
    assert found.accuracy == pytest.approx({0: 1 / 3, 2: 1, 14: 1})
    assert found.n_scored == 3 * 200

    def indices(calls):
        return {int(index) for call in calls for part in call for index in part[:, 1]}

    half = len(spy.calls) // 2
    assert not indices(spy.calls[:half]) & indices(spy.calls[half:])
    assert not any(indices([[x]]) & indices([[context]]) for x, context in spy.calls)
    with pytest.raises(UserError, match="two environments"):
        probe(spy, environments[:1], largest=100)
