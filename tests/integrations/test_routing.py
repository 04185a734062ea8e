import contextlib
import copy
import functools
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moe_mx

transformers = pytest.importorskip("transformers")

from moe_mx.integrations.routing import ROUTERS  # noqa: E402
from tests.integrations.families import tiny_model  # noqa: E402
from tests.integrations.models import batch, gradients, logits, model_of  # noqa: E402

COMMON = ["qwen3_moe", "deepseek_v3", "glm4_moe", "mixtral", "gpt_oss"]
OTHERS = ["qwen2_moe", "qwen3_next", "qwen3_vl_moe", "qwen3_5_moe", "olmoe", "minimax_m2", "ernie4_5_moe", "granitemoe"]
OTHERS += ["granitemoeshared", "granitemoehybrid", "deepseek_v32", "nemotron_h", "glm4_moe_lite", "glm4v_moe"]
OTHERS += ["glm_moe_dsa"]
MASK = torch.tensor([[0] * 5 + [1] * 19, [1] * 21 + [0] * 3])


def random_ids(tokens=48, layers=2, experts=4):
    return torch.rand(tokens, layers, experts).topk(2).indices


def own_ids(model, **inputs):
    with moe_mx.record_routing(model) as recorded, torch.no_grad():
        model(batch(), use_cache=False, **inputs)
    return recorded.ids


@contextlib.contextmanager
def arriving(model):
    """The ids and weights that each call of an experts module gets."""
    calls = []
    with contextlib.ExitStack() as hooks:
        for module in (module for module in model.modules() if hasattr(module, "has_gate")):
            hooks.enter_context(module.register_forward_pre_hook(lambda _, args: calls.append(args[1:])))
        yield calls


def ids_of(calls):
    return torch.stack([ids for ids, _ in calls], 1)


def loss_of(model):
    return model(batch(), labels=batch(), use_cache=False).loss


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def untouched(model):
    return not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("family", COMMON)
def test_replaying_a_models_own_routing_changes_no_logit_and_no_gradient(family):
    moe_mx.convert(model := model_of(family))
    with arriving(model) as calls:
        ids = own_ids(model)
    assert_same(ids, ids_of(calls))
    expected = logits(model), gradients(model)
    with moe_mx.replay_routing(model, ids):
        assert_same((logits(model), gradients(model)), expected)
    assert untouched(model)


@pytest.mark.parametrize("family", COMMON + OTHERS)
def test_another_routing_uses_those_experts_and_trains_the_router(family):
    groups = {"n_routed_experts": 8, "n_group": 4} if family == "deepseek_v3" else {}
    model = tiny_model(family, **groups)
    ids = random_ids(layers=own_ids(model).shape[1], experts=8 if groups else 4)
    with arriving(model) as calls, moe_mx.replay_routing(model, ids), moe_mx.record_routing(model) as recorded:
        model(batch(), use_cache=False)[0].square().sum().backward()
    assert_same((ids_of(calls), recorded.ids), (ids, ids))
    assert all((weights > 0).all() for _, weights in calls)
    routers = [module for module in model.modules() if type(module).__name__ in ROUTERS]
    assert len(routers) == ids.shape[1] and all(router.weight.grad.any() for router in routers)


def test_every_router_that_is_taken_is_tested():
    assert len(ROUTERS) == len(COMMON + OTHERS)


@pytest.mark.parametrize(
    ("family", "weigh"),
    [
        ("mixtral", lambda scores: scores.softmax(1)),
        ("gpt_oss", lambda scores: scores.softmax(1)),
        ("deepseek_v3", lambda scores: 2.5 * scores.sigmoid() / scores.sigmoid().sum(1, keepdim=True)),
    ],
)
def test_the_weights_are_the_routers_own_for_the_replayed_experts(family, weigh):
    model, ids, scores = model_of(family), random_ids(), []
    router = [module for module in model.modules() if type(module).__name__ in ROUTERS][-1]
    torch.nn.init.normal_(router.weight, std=0.2)
    router.register_forward_hook(lambda _, args, output: scores.append(output[0]))
    # DeepSeek's first layer is dense, and rollout engines have a row for it.
    with arriving(model) as calls, moe_mx.replay_routing(model, ids.to(torch.uint8).numpy()):
        logits(model)
    torch.testing.assert_close(calls[-1][1], weigh(scores[0].gather(1, ids[:, 1])))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True], ids=["backward after the scope", "backward inside it"])
def test_checkpointing_replays_each_passs_own_routing(reentrant, inside):
    moe_mx.convert(model := model_of())
    routings, results = [random_ids(), random_ids()], []
    for each in (copy.deepcopy(model), model):
        if each is model:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        loss = loss_of(each)
        with moe_mx.replay_routing(each, routings[0]):
            loss += loss_of(each)
        with contextlib.ExitStack() as scopes:
            recorded = scopes.enter_context(moe_mx.record_routing(each))
            scopes.enter_context(moe_mx.replay_routing(each, routings[1]))
            loss += loss_of(each)
            if not inside:
                scopes.close()
            loss.backward()
        assert_same(recorded.ids, routings[1])
        results.append([parameter.grad for parameter in each.parameters()])
    torch.testing.assert_close(*results)
    assert untouched(model) and pickle.dumps(model.model.layers)


def test_checkpoints_that_would_repeat_a_router_unseen_are_refused():
    model = model_of()
    with moe_mx.replay_routing(model, random_ids()):
        with pytest.raises(RuntimeError, match="around the whole model"):
            checkpoint(loss_of, model, use_reentrant=False)
        model.gradient_checkpointing_enable()
        block = model.model.layers[0].mlp
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        with pytest.raises(RuntimeError, match="one checkpoint inside another"):
            loss_of(model)
    del block.forward
    assert untouched(model)


def test_a_failed_backward_pass_leaves_no_routing_behind():
    model = model_of()
    model.gradient_checkpointing_enable()
    expected = copy.deepcopy(gradients(model))
    with model.model.norm.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        with moe_mx.replay_routing(model, random_ids()):
            loss = loss_of(model)
        loss.backward()
    assert_same(gradients(model), expected)
    assert untouched(model)


def test_padding_is_not_recorded_and_may_be_left_out_of_a_replay():
    model, real = model_of(), MASK.flatten() == 1
    with arriving(model) as calls:
        assert_same(own_ids(model, attention_mask=MASK), ids_of(calls)[real])
    ids = random_ids(40)
    padded = torch.zeros(48, 2, 2, dtype=torch.int32).index_put_((real,), ids.int())
    for given in (ids, padded, padded.view(2, 24, 2, 2)):
        with arriving(model) as calls, moe_mx.replay_routing(model, given):
            model(batch(), MASK)
        assert_same(ids_of(calls)[real], ids)


@pytest.mark.parametrize("cache", ["dynamic", "static"])  # for a static one, `generate` makes 4D masks
@pytest.mark.parametrize(("family", "attention"), [("mixtral", "sdpa"), ("gpt_oss", "eager")])
def test_a_rollout_is_recorded_by_sequence_and_its_last_token_is_left_to_the_router(family, attention, cache):
    model, mask = model_of(family).eval(), MASK[:, :8]
    model.set_attn_implementation(attention)
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "cache_implementation": cache}
    with moe_mx.record_routing(model) as recorded:
        tokens = model.generate(batch()[:, :8], attention_mask=mask, **options)
    rows = [torch.cat([part, torch.full((1, 2, 2), -1)]) for part in recorded.ids.split([5, 10])]
    mask = torch.cat([mask, torch.ones(2, 3, dtype=torch.long)], 1)
    expected = model(tokens, mask).logits
    with moe_mx.replay_routing(model, torch.cat(rows)):
        torch.testing.assert_close(model(tokens, mask).logits, expected)


def test_a_model_that_was_compiled_or_wrapped_earlier_replays():
    peft = pytest.importorskip("peft")
    model, ids = tiny_model("mixtral", num_hidden_layers=1), random_ids(layers=1)
    model.set_experts_implementation("batched_mm")  # which compiles as one graph
    with moe_mx.replay_routing(model, ids):
        expected = logits(model)
    assert not torch.allclose(logits(model), expected)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["gate"])
    for wrapped in (peft.get_peft_model(copy.deepcopy(model), lora), torch.compile(model, backend="eager")):
        plain = logits(wrapped)
        with moe_mx.replay_routing(wrapped, ids):
            torch.testing.assert_close(logits(wrapped), expected)
        assert_same(logits(wrapped), plain)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (random_ids(47), "47 tokens, but this batch has 48"),
        (random_ids(layers=3), r"must be \[tokens, 2 layers, 2 experts\]"),
        (list(random_ids().split(24)), r"pass torch\.cat\(ids\)"),
        (random_ids().float(), "must hold integers"),
        (random_ids() + 1, "distinct experts from 0 to 3"),
        (random_ids() - 1, "distinct experts from 0 to 3"),
        (random_ids() * 0, r"holds \[0, 0\] for token 0"),
    ],
)
def test_bad_ids_are_refused(ids, message):
    model = model_of()
    with pytest.raises((ValueError, TypeError), match=message), moe_mx.replay_routing(model, ids):
        logits(model)
    assert untouched(model)


@pytest.mark.parametrize(("family", "name"), [("deepseek_v2", "DeepseekV2Moe"), ("llama4", "Llama4TextMoe")])
def test_another_router_is_refused_by_name(family, name):
    with pytest.raises(ValueError, match=f"the routing of {name}"), moe_mx.record_routing(model_of(family)):
        pass


def test_a_block_that_passes_over_its_router_is_refused():
    model = model_of()
    model.model.layers[1].mlp.forward = lambda x: x
    with pytest.raises(RuntimeError, match=r"layers\.1\.mlp did not call its router"):
        own_ids(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_loss_of_an_inner_layer_is_never_recomputed_with_another_routing(reentrant):
    model = model_of()

    def backward(layer):
        with moe_mx.replay_routing(model, random_ids()):
            states = model(batch(), output_hidden_states=True, use_cache=False).hidden_states
        states[layer].square().sum().backward()

    backward(1)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    backward(-1)
    with pytest.raises(RuntimeError, match="leaves out the last hidden state"):
        backward(1)
    gradients(model)
    assert untouched(model)
