"""What makes each method that method, against a plain computation."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import domainbed_icrm as icrm
from domainbed_icrm.data.batch import Batch
from domainbed_icrm.errors import UserError
from domainbed_icrm.methods.erm import ERM
from domainbed_icrm.methods.penalised import IRM, VREx
from domainbed_icrm.networks.layers import batch_norms
from domainbed_icrm.runtime.devices import scaled_rates
from tests.builders import CLASSES, SHAPE, build, inputs, labels, minibatches, same, trained
from tests.plugins import registered


def close(first, second):
    torch.testing.assert_close(first, second, atol=2e-5, rtol=1e-4)


def transformers_gpt2(width, n_layers, n_heads, n_positions):
    from transformers import GPT2Config, GPT2Model

    sizes = {"n_embd": width, "n_layer": n_layers, "n_head": n_heads, "n_positions": n_positions}
    plain = {"vocab_size": 1, "bos_token_id": None, "eos_token_id": None}
    return GPT2Model(GPT2Config(**sizes, **plain)).eval()


def as_in_transformers(head):
    weights, width = head.gpt2.state_dict(), head.read_in.out_features
    weights.setdefault("wpe.weight", torch.zeros(64, width))
    gpt2 = transformers_gpt2(width, len(head.gpt2.h), head.n_head, len(weights["wpe.weight"]))
    gpt2.load_state_dict(weights)
    return gpt2


def test_the_gpt2_has_the_weight_names_and_first_spread_of_transformers():
    model = build("ICRM", n_embd=64, positions="learned", head_init="gpt2")
    ours, theirs = model.network.head.gpt2.state_dict(), transformers_gpt2(64, 2, 4, 8).state_dict()
    assert {k: v.shape for k, v in ours.items()} == {k: v.shape for k, v in theirs.items()}
    for name in ours.keys() - {"wte.weight"}:
        assert ours[name].std().isclose(theirs[name].std(), rtol=0.15), name


def plain_gpt2(model, tokens):
    head = model.network.head
    return head.read_out(as_in_transformers(head)(inputs_embeds=tokens[None]).last_hidden_state[0])


def test_icrm_takes_the_loss_at_every_position_of_each_environments_sequences():
    model, batches = build("ICRM", backbone="mlp", positions="learned"), minibatches(size=11)
    logits = [plain_gpt2(model, model.encode(part)) for x, _ in batches for part in x.split(8)]
    expected = F.cross_entropy(torch.cat(logits), torch.cat([y for _, y in batches]))
    assert model.update(batches)["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_accumulating_over_sequences_gives_the_same_gradient():
    models = [build("ICRM", freeze_bn=True, sequences_per_pass=n) for n in (0, 1)]
    passes = []
    models[1].featurizer.register_forward_hook(lambda _, x, __: passes.append(len(x[0])))
    for model in models:
        model.update(minibatches())
    assert passes == [8, 8, 8]
    close(*([p.grad for p in model.parameters() if p.requires_grad] for model in models))


@pytest.mark.slow
def test_compile_traces_the_training_pass_and_changes_no_gradient(monkeypatch):
    graphs = []

    def recording_backend(graph, example_inputs):  # The real one spends a minute in g++.
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=recording_backend))
    plain, compiled = build("ICRM"), build("ICRM", compile=True)
    plain.update(minibatches())
    assert not graphs
    before = compiled.network.head.read_out.weight.clone()
    with scaled_rates(0):  # The schedule still reaches the optimizer.
        compiled.update(minibatches())
    assert torch.equal(compiled.network.head.read_out.weight, before)
    assert graphs
    close(*({name: p.grad for name, p in m.named_parameters()} for m in (plain, compiled)))


def test_icrm_mix_mixes_environments_within_a_sequence():
    model, seen = build("ICRM_Mix"), []
    model.network.register_forward_hook(lambda _, given, __: seen.append(given))
    model.update([(torch.full((8, *SHAPE), float(e)), torch.full((8,), e)) for e in range(3)])
    ((x, y),) = seen
    assert all(len(sequence.unique()) > 1 for sequence in y)
    assert torch.equal(x[..., 0, 0, 0].long(), y)


def test_erm_plus_reads_each_example_alone():
    model, x = trained("ERM_Plus", positions="learned").eval(), inputs(8)
    alone = torch.cat([plain_gpt2(model, token) for token in model.encode(x).split(1)])
    close(model.predict(x, context=inputs(5, 1)), alone)
    close(model.network(x[None], labels(8)[None])[0], alone)


def test_arm_plus_attends_to_the_contexts_mean_and_the_query():
    model, x = trained("ARM_Plus", positions="learned").eval(), inputs(8)
    tokens, in_training = model.encode(x), model.network(x[None], labels(8)[None])[0]
    for j in range(8):
        summary = tokens[:j].mean(0) if j else torch.zeros_like(tokens[0])
        expected = plain_gpt2(model, torch.stack([summary, tokens[j]]))[1]
        close(model.predict(x[j : j + 1], context=x[:j])[0], expected)
        close(in_training[j], expected)


def test_supervised_icrm_reads_the_contexts_labels_but_never_its_own():
    model, x, y = trained("ICRM_Supervised", positions="learned").eval(), inputs(8), labels(8)
    tokens, in_training = model.encode(x), model.network(x[None], y[None])[0]
    for j in range(8):
        context = tokens[:j] + model.network.label_embedding(y[:j])
        expected = plain_gpt2(model, torch.cat([context, tokens[j : j + 1]]))[-1]
        close(in_training[j], expected)
        close(model.predict(x[j : j + 1], x[:j], y[:j])[0], expected)
    with pytest.raises(UserError, match="label"):
        model.predict(x, context=x[:4])


@pytest.mark.parametrize("channels", [1, 3])
def test_arm_cml_trains_a_context_network_and_stacks_its_mean_map(channels):
    shape = (channels, 20, 20)
    model, x, context = (
        trained("ARM_CML", shape=shape).eval(),
        *(inputs(5, s, shape) for s in (0, 1)),
    )
    untrained = build("ARM_CML", shape).context_net.layers[0].weight
    assert not torch.equal(model.context_net.layers[0].weight, untrained)
    for query, logits in zip(x.split(1), model.predict(x, context=context), strict=True):
        support = torch.cat([context, query])
        mean = model.context_net(support).mean(0, keepdim=True)
        assert mean.shape[1] == channels
        close(logits, model.network(torch.cat([query, mean], 1))[0])
        close(logits, model.logits(Batch.of([(support, labels(6))]))[-1])


def by_hand(network, context, x, weight):
    """Layer by layer, with each BatchNorm's statistics moved towards the context's."""
    both = torch.cat([context, x])
    for layer in (*network[0].layers, network[1]):
        if isinstance(layer, nn.BatchNorm2d):
            seen = both[: len(context)].transpose(0, 1).flatten(1)
            mean = weight * seen.mean(1) + (1 - weight) * layer.running_mean
            var = weight * seen.var(1, correction=0) + (1 - weight) * layer.running_var
            both = F.batch_norm(both, mean.detach(), var.detach(), layer.weight, layer.bias)
        else:
            both = layer(both)
    return both[len(context) :]


@pytest.mark.parametrize(("name", "weight"), [("BN_Adapt", 1), ("Bayesian_BN_Adapt", 6 / (6 + 16))])
def test_bn_adapt_normalises_with_the_contexts_statistics(name, weight):
    model, x, context = trained(name).eval(), inputs(4), inputs(6, 1) * 2
    close(model.predict(x, context=context), by_hand(model.network, context, x, weight))


def test_tent_takes_ten_entropy_steps_on_batch_norms_affine_parameters():
    model = trained("TENT", tent_steps=10, tent_lr=0.5).eval()
    x, context, network = inputs(4), inputs(6, 1), copy.deepcopy(model.network).train()
    affine = [p for layer in batch_norms(network) for p in layer.parameters()]
    for _ in range(10):
        entropy = torch.distributions.Categorical(logits=network(context)).entropy().mean()
        for parameter, gradient in zip(affine, torch.autograd.grad(entropy, affine), strict=True):
            parameter.data -= 0.5 * gradient
    expected = by_hand(network, context, x, 1)
    assert not torch.allclose(expected, by_hand(model.network, context, x, 1), atol=1e-3)
    for _ in range(2):  # Episodic: the second answer starts from the same weights.
        close(model.predict(x, context=context), expected)


@pytest.mark.parametrize("name", registered("adapter"))
def test_test_time_methods_are_erm_at_context_0(name):
    assert torch.equal(trained(name).predict(inputs(5)), trained("ERM").predict(inputs(5)))
    assert trained(name).predict(inputs(5), context=inputs(1)).isfinite().all()


def test_the_batch_norm_methods_need_batch_norm():
    with pytest.raises(UserError, match=r"BN_Adapt adapts BatchNorm.*'mlp'"):
        build("BN_Adapt", backbone="mlp")


@pytest.mark.parametrize("ours", [ERM, IRM, VREx])
@pytest.mark.parametrize("nonlinear", [False, True])
def test_stand_ins_update_as_the_hosts_do(host, ours, nonlinear):
    warm_up = {"irm_penalty_anneal_iters": 2, "vrex_penalty_anneal_iters": 2}
    theirs = build(ours.__name__, backbone="mlp", nonlinear_classifier=nonlinear, **warm_up)
    assert type(theirs).__module__ == "domainbed.algorithms"
    torch.manual_seed(0)
    stand_in = ours(SHAPE, CLASSES, 3, theirs.hparams)
    for step in range(5):
        batches = minibatches(step)
        assert stand_in.update(batches)["loss"] == theirs.update(batches)["loss"]
    assert same(stand_in.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("positions", ["learned", "none"])
def test_a_stream_gives_the_logits_of_one_causal_pass(positions):
    model, x = trained("ICRM", positions=positions).eval(), inputs(8)
    stream, causal = model.stream(window=7), model.network(x[None], labels(8)[None])[0]
    close(torch.stack([stream.predict(row) for row in x]), causal)
    stream.reset()
    close(torch.cat([stream.predict(x[:3]), stream.predict(x[3:])]), causal)


@pytest.mark.slow
@settings(max_examples=10)
@given(st.sampled_from(["ICRM", "ARM_Plus", "BN_Adapt"]), st.integers(1, 6), st.data())
def test_an_endless_stream_keeps_a_bounded_window(name, window, data):
    model, x = build(name, positions="learned"), inputs(14)
    stream = model.stream(window, stride=data.draw(st.integers(1, window)))
    for j in range(14):
        held = len(stream)
        assert min(j, window - stream.stride + 1) <= held <= window
        close(stream.predict(x[j]), model.predict(x[j : j + 1], context=x[j - held : j])[0])


def test_a_stream_reads_each_input_once_until_its_window_is_full():
    model, tokens = build("ICRM"), []
    first_norm = model.network.head.gpt2.h[0].ln_1
    first_norm.register_forward_hook(lambda _, x, __: tokens.append(len(x[0])))
    model.stream(window=7).predict(inputs(8))
    assert tokens == [1] * 8


def test_wrong_inputs_are_named():
    model = build("ICRM", positions="learned")
    with pytest.raises(UserError, match=r"\(n, 1, 20, 20\)"):
        model.predict(torch.zeros(2, 20, 20))
    with pytest.raises(UserError, match="positions"):
        model.stream(window=8)


@pytest.mark.parametrize("alias", ["ICRM-Mix", "ERM+", "ARM+"])
def test_aliases(alias):
    name = alias.replace("-", "_").replace("+", "_Plus")
    assert icrm.get_algorithm_class(alias).__name__ == name
    assert icrm.get_algorithm_class(f"{alias}_MAP").__name__ == f"{name}_MAP"
    assert icrm.default_hparams(alias, "FEMNIST") == icrm.default_hparams(name, "FEMNIST")
