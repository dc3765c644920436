"""The library stands alone: a fit on arrays needs nothing of the benchmark."""

import json

import numpy as np
import pytest

import domainbed_icrm as icrm
from domainbed_icrm.methods.erm import ERM
from tests.helpers import python

BENCHMARK = ("cli", "host", "jobs", "report", "sources")
PROGRAM = """
import json, sys
import numpy as np
import domainbed_icrm as icrm

x = np.random.default_rng(0).normal(size=(120, 4))
data = icrm.Domains.from_arrays(x, x[:, 0] > 0, np.arange(120) % 4, test=3)
icrm.fit("ICRM", data, steps=2, early_stopping=True).predict_proba(x[:5], x[5:20])
ours = {name: module for name, module in sys.modules.items() if name.startswith("domainbed_icrm.")}
print(json.dumps({name: hasattr(module, "__path__") for name, module in ours.items()}))
"""


def test_a_fit_and_a_prediction_import_few_modules_and_none_of_the_benchmark(tmp_path):
    loaded = json.loads(python("-c", PROGRAM, cwd=tmp_path).ok().out)
    assert "domainbed_icrm.train.loop" in loaded
    assert [name for name in loaded if set(name.split(".")) & set(BENCHMARK)] == []
    # A folder's `__init__` holds no code. The package's own does.
    modules = ["domainbed_icrm", *(name for name, is_folder in loaded.items() if not is_folder)]
    assert len(modules) <= 75, sorted(modules)


@pytest.mark.parametrize("checkpoint", ["selected", "last"])
def test_a_fit_hands_over_the_one_network_that_it_built_as_a_file_would(checkpoint, tmp_path):
    built = []

    class Counted(ERM):
        def __init__(self, *args):
            super().__init__(*args)
            built.append(self)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 4))
    data = icrm.Domains.from_arrays(x, rng.integers(2, size=200), np.arange(200) % 4, test=3)
    chosen = {"preset": "quick", "steps": 30, "checkpoint_freq": 3, "checkpoint": checkpoint}
    model = icrm.fit(Counted, data, **chosen)
    assert built == [model.algorithm]
    assert (model.record["step"] == 29) == (checkpoint == "last")
    assert not model.algorithm.optimizer.state
    assert all(weight.grad is None for weight in model.parameters())
    from_a_file = icrm.fit(Counted, data, output_dir=tmp_path, **chosen)
    assert np.array_equal(model.predict_proba(x), from_a_file.predict_proba(x))
    assert "origin" in from_a_file.record["icrm"].keys() - model.record["icrm"].keys()
