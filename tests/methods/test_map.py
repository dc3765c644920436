"""MAP's adapters and its bilevel step."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional as F
from torch.testing import assert_close

import domainbed_icrm as icrm
from domainbed_icrm.errors import UserError
from domainbed_icrm.host.domainbed.catalogue import NOT_WRAPPABLE
from domainbed_icrm.methods import map_layers as adapters
from domainbed_icrm.methods.map import BaseStep
from domainbed_icrm.runtime import state
from tests.builders import build, inputs, minibatches, same, trained
from tests.helpers import sampled

FORMS = [
    {"map_connection": connection, "map_form": form, "map_init": start, "map_init_scale": 0.3}
    for connection, form, start in itertools.product(
        ["serial", "residual"], ["matrix", "channel"], ["random", "identity"]
    )
]
HOST_BASES = [
    "ERM",
    "IRM",
    "VREx",
    "ARM",
    "GroupDRO",
    "MMD",
    "IGA",
    "CDANN",
    "TRM",
    "IB_ERM",
    "IB_IRM",
    "CondCAD",
    "CausIRL_CORAL",
    "Mixup",
    "CORAL",
    "DANN",
    "MTL",
    "RSC",
    "SD",
    "SelfReg",
    "CAD",
    "CausIRL_MMD",
    "EQRM",
    "RDM",
    "ADRMX",
]
OWN_BASES = [
    "ICRM",
    "ICRM_Mix",
    "ICRM_Supervised",
    "ERM_Plus",
    "ARM_Plus",
    "ARM_CML",
    "TENT",
    "BN_Adapt",
    "IRM",
    "VREx",
]
#: Brings each base's second phase, and its new optimizer, within a few steps.
EARLY = dict.fromkeys(["irm_penalty_anneal_iters", "vrex_penalty_anneal_iters"], 2)
EARLY_HOST = EARLY | dict.fromkeys(
    ["ib_penalty_anneal_iters", "rdm_penalty_anneal_iters", "eqrm_burnin_iters", "iters"], 2
)


def unfolded(layer, x, matrix, serial):
    """The adapter as a layer of its own."""
    if isinstance(layer, nn.Linear):
        return layer(x) + F.linear(layer(x) if serial else x, matrix)
    kernel = matrix[..., None, None]
    if serial:
        return layer(x) + F.conv2d(layer(x), kernel, groups=layer.groups)
    crop = layer.kernel_size[0] // 2 - layer.padding[0]
    centres = x[..., crop : x.shape[2] - crop, crop : x.shape[3] - crop]
    return layer(x) + F.conv2d(centres, kernel, stride=layer.stride, groups=layer.groups)


@pytest.mark.parametrize("form", FORMS, ids=lambda form: "-".join(map(str, form.values())))
def test_folded_and_unfolded_outputs_agree(form):
    layers = [nn.Conv2d(4, 6, 3, 2, 1), nn.Conv2d(4, 4, 5), nn.Conv2d(4, 8, 3, groups=2)]
    for layer in (*layers, nn.Linear(9, 5)):
        x, plain = inputs(2, shape=(4, 9, 9)), copy.deepcopy(layer)
        (adapter,) = adapters.attach(layer, form, torch.Generator().manual_seed(0)).values()
        if form["map_init"] == "identity" and adapter.serial:
            assert_close(layer(x), plain(x))
        adapter.alpha.data += 0.1 * torch.rand_like(adapter.alpha)
        if form["map_form"] == "channel":
            assert ((adapter.matrix() != 0).sum(1) == 1).all()
        expected = unfolded(plain, x, adapter.matrix(), adapter.serial)
        assert_close(layer(x), expected, atol=1e-5, rtol=1e-5)
        adapters.fold_in(layer)
        assert type(layer) is type(plain)
        assert_close(layer(x), expected, atol=1e-5, rtol=1e-5)


def test_an_exported_model_has_the_bases_shape_and_predicts_alike():
    model, base = trained("VREx_MAP", map_lr=0.01), build("VREx")
    exported = model.export()
    assert [type(m) for m in exported.modules()] == [type(m) for m in base.modules()]
    base.load_state_dict(exported.state_dict())
    assert_close(base.predict(inputs(4)), model.predict(inputs(4)))
    assert len(model.adapters) == 2  # The backbone's convolutions, and not the classifier.


def unrolled_gradients(model, inner, outer, lr, weight):
    """(direct, total) gradients of L in alpha, by autograd through one SGD step on VREx's R."""
    network, alpha = model.base.network, list(model.adapters.parameters())
    omega = dict(network.named_parameters())
    risks = torch.stack([F.cross_entropy(network(x), y) for x, y in inner])
    objective = risks.mean() + weight * risks.var(correction=0)
    slopes = torch.autograd.grad(objective, list(omega.values()), create_graph=True)
    stepped = {name: p - lr * g for (name, p), g in zip(omega.items(), slopes, strict=True)}
    x, y = (torch.cat(parts) for parts in zip(*outer, strict=True))
    return [
        torch.autograd.grad(F.cross_entropy(functional_call(network, weights, x), y), alpha)
        for weights in ({name: p.detach() for name, p in stepped.items()}, stepped)
    ]


@pytest.mark.parametrize("connection", ["residual", "serial"])
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("implicit_only", [False, True])
def test_the_gradient_matches_autograd_through_an_unrolled_step(connection, exact, implicit_only):
    options = {"map_second_order": exact, "map_implicit_only": implicit_only}
    options |= {"map_connection": connection, "map_epsilon": 1e-7, "map_init_scale": 0.05}
    model = build("VREx_MAP", backbone="mlp", vrex_penalty_anneal_iters=0, **options).double()
    model.base.update_count += 1
    model.base.optimizer = torch.optim.SGD(model.base.parameters(), lr=0.1)
    inner, outer = (minibatches(seed, dtype=torch.float64) for seed in (1, 2))
    direct, total = unrolled_gradients(model, inner, outer, 0.1, model.hparams["vrex_lambda"])
    implicit = [t - d for t, d in zip(total, direct, strict=True)]
    assert min(term.abs().max() for term in implicit) > 1e-4
    model.update(inner, outer=outer)
    found = [alpha.grad for alpha in model.adapters.parameters()]
    assert_close(found, implicit if implicit_only else list(total), atol=1e-6, rtol=1e-5)


def check_base(name, early):
    frozen = build(f"{name}_MAP", map_init_scale=0, map_lr=0, **early)
    for step in range(4):
        frozen.update(minibatches(step), outer=minibatches(step + 50))
    random = state.random_state()
    base = trained(name, steps=4, **early)
    assert same(random, state.random_state())
    if name == "IGA":  # Its double backward adds up the same terms in another order.
        assert_close(frozen.predict(inputs(4)), base.eval().predict(inputs(4)), atol=1e-3, rtol=0)
    else:
        assert same(state.capture(frozen.base), state.capture(base))

    learning = trained(f"{name}_MAP", steps=4, map_init_scale=0, **early)
    assert all(0 < alpha.abs().sum() < torch.inf for alpha in learning.adapters.parameters())


@pytest.mark.parametrize("name", OWN_BASES)
def test_with_still_adapters_map_follows_its_base(name):
    check_base(name, EARLY)


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(HOST_BASES, 3))
def test_with_still_adapters_map_follows_the_hosts_base(host, name):
    check_base(name, EARLY_HOST | ({"backbone": "mlp"} if name == "IGA" else {}))


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(["ICRM", "IRM", "CDANN", "IB_IRM", "ARM"], 3))
def test_the_finite_difference_matches_the_exact_term(host, name):
    terms = []
    for exact in (False, True):
        options = {"map_second_order": exact, "map_implicit_only": True, "map_epsilon": 1e-7}
        torch.set_default_dtype(torch.float64)
        try:
            model = build(f"{name}_MAP", map_lr=0, **options, **EARLY_HOST)
            for step in range(4):
                model.update(minibatches(step, dtype=torch.float64))
                if step == 2:
                    terms.append(torch.cat([a.grad.flatten() for a in model.adapters.parameters()]))
        finally:
            torch.set_default_dtype(torch.float32)
    assert terms[1].norm() > 0
    assert (terms[0] - terms[1]).norm() < 0.02 * terms[1].norm()


def test_extra_steps_move_the_adapters_again():
    for extra in (0, 2):
        model = trained("IRM_MAP", steps=1, map_extra_steps=extra)
        assert {int(s["step"]) for s in model.optimizer.state.values()} == {1 + extra}


@pytest.mark.parametrize("name", NOT_WRAPPABLE)
def test_unfaithful_bases_are_refused_by_name(host, name):
    with pytest.raises(UserError, match=f"cannot wrap {name} faithfully: it"):
        icrm.get_algorithm_class(f"{name}_MAP")


def test_an_unknown_base_with_two_steps_is_refused_when_it_takes_them():
    model = build("ERM_MAP")
    with pytest.raises(UserError, match="not one step"):
        BaseStep(
            model.base,
            list(model.adapters.parameters()),
            lambda: model.base.update(minibatches()) | model.base.update(minibatches()),
        )


def test_map_needs_fp32():
    with pytest.raises(UserError, match="fp32"):
        build("IRM_MAP", precision="bf16")
