"""The ICRM authors' code, for against_peers.py. It is imported from its checkout."""

import importlib
import json
import runpy
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from timing import median_seconds, now, report_first_step


def import_release(checkout: str) -> Any:
    sys.path.insert(0, checkout)
    sys.dont_write_bytecode = True
    for unused in ("wandb", "seaborn"):  # Imported but not called; leaving them out favours it.
        sys.modules[unused] = ModuleType(unused)
    sys.modules["outdated"] = None  # Or wilds would ask the network for its newest version.
    return importlib.import_module("algorithms")


def adapt_cache(model: Any) -> None:
    """It passes keys and values as tuples, which transformers 5 neither takes nor gives."""
    from transformers import DynamicCache

    gpt2 = model.classifier._backbone
    forward = gpt2.forward

    def with_tuples(inputs_embeds: torch.Tensor, past_key_values: Any) -> Any:
        cache = DynamicCache(config=gpt2.config)
        for layer, (keys, values) in enumerate(past_key_values or ()):
            cache.update(keys, values, layer)
        hidden = forward(None, cache, inputs_embeds=inputs_embeds).last_hidden_state
        past = tuple((layer.keys, layer.values) for layer in cache.layers)
        return SimpleNamespace(last_hidden_state=hidden, past_key_values=past)

    gpt2.forward = with_tuples


def time_work(checkout: str, device: str, folder: str) -> dict[str, float]:
    algorithms = import_release(checkout)
    hparams = importlib.import_module("hparams_registry").default_hparams("ICRM", "FEMNIST")
    model = algorithms.ICRM((1, 28, 28), 62, hparams | {"device": device, "is_parallel": False})
    adapt_cache(model.to(device))
    x, y = torch.load(Path(folder, "examples.pt"), device)
    repeats = 2 if device == "cpu" else 20

    batches = list(zip(x[:1000].split(100), y[:1000].split(100), strict=True))
    training = median_seconds(lambda: (model.update(batches), now(device)), repeats) / 1000
    queries = torch.utils.data.TensorDataset(x[:400, None], y[:400, None])
    loader = importlib.import_module("utils").FastDataLoader(queries, 100, 0, drop_last=True)
    context = (x[None, :99], y[None, :99])
    evaluation = median_seconds(lambda: model.evaluate(loader, cache=context), repeats) / 400

    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        logits = model.eval().predict(x[:100], y[:100])
    torch.save((model.network.state_dict(), logits), Path(folder, "release.pt"))
    return {"step": training, "evaluation": evaluation}


def start(checkout: str, data_dir: str, folder: str) -> None:
    import_release(checkout).ICRM.update = report_first_step
    sys.argv = ["main.py", "--algorithm", "ICRM", "--data_dir", data_dir, "--output_dir", folder]
    runpy.run_path(str(Path(checkout, "main.py")), run_name="__main__")


if __name__ == "__main__":
    print(json.dumps({"time": time_work, "start": start}[sys.argv[1]](*sys.argv[2:])))
