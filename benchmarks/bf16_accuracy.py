"""What bf16 does to a finished job's test accuracy. It also runs on a CPU that only emulates it.

python benchmarks/bf16_accuracy.py JOB_DIR
"""

import sys

import numpy as np
import torch

import domainbed_icrm as icrm
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.jobs.rescoring import reload_data
from domainbed_icrm.runtime.devices import autocast

if __name__ == "__main__":
    model = icrm.load(sys.argv[1])
    splits, sizes = (
        reload_data(model.args, model.hparams).parts("test", "in"),
        model.hparams["context_sizes"],
    )
    evaluator, predictions = Evaluator(model.method, model.args["trial_seed"]), []
    for precision in ("fp32", "bf16"):
        with autocast(precision, torch.device("cpu")):
            scores = [evaluator.score(split, sizes) for split in splits]
        predictions.append(np.concatenate([score.predictions for score in scores], 1))
        print(precision, sizes, (100 * np.mean([score.values for score in scores], 0)).round(2))
    print(f"{np.mean(predictions[0] != predictions[1]):.2%} of predictions differ")
