"""The pieces of RL together, in a loop of one's own. On a GPU, backward runs in another thread and on other kernels."""

import copy

import pytest
import torch

import moe_mx
from tests.helpers import devices

pytest.importorskip("transformers")

from tests.integrations import models
from tests.integrations.checkpoints.published import model_of
from tests.integrations.models import batch, gradients, logits
from tests.integrations.server import Server
from tests.integrations.test_routing import COMMON, arriving, assert_same, ids_of, random_ids

SHARED = moe_mx.Config("shared")


@devices
@pytest.mark.parametrize("family", COMMON)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_replay_in_bf16_has_the_gradients_of_a_plain_pass(device, family, reentrant):
    model = models.model_of(family, attn_implementation="eager").to(device, torch.bfloat16)
    moe_mx.convert(model, SHARED)
    with moe_mx.record_routing(model) as recorded:
        expected = copy.deepcopy(gradients(model))
    other = random_ids(layers=recorded.ids.shape[1])
    with arriving(model) as calls, moe_mx.replay_routing(model, other):
        steered = copy.deepcopy(gradients(model))
    assert_same(ids_of(calls).cpu(), other)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for ids, right in ((recorded.ids.cpu(), expected), (other, steered)):
        model.zero_grad()
        with moe_mx.replay_routing(model, ids):
            loss = model(batch(device), labels=batch(device), use_cache=False).loss
        loss.backward()
        assert_same({name: parameter.grad for name, parameter in model.named_parameters()}, right)


@devices
@pytest.mark.parametrize("format", ["e4m3", "bf16"])
def test_a_server_has_the_logits_of_codes_that_step_in_backward_on_its_rollouts(device, format):
    model, server, seen = model_of().to(device, torch.bfloat16), Server(), []
    for each in (model, server.model.to(device, torch.bfloat16).eval()):
        moe_mx.convert(each, SHARED)
    moe_mx.quantize_experts(model, trainable=True)
    model.gradient_checkpointing_enable()
    optimizer = moe_mx.TileAdafactor(model.parameters(), 3e-3, in_backward=True)
    for _ in range(3):
        server.load_weights(moe_mx.export_tensors(model, format))
        server.reset_prefix_cache()
        seen.append(logits(server.model))
        assert_same(logits(model), seen[-1])
        with moe_mx.record_routing(server.model) as recorded:
            tokens = server.model.generate(batch(device)[:, :8], do_sample=True, min_new_tokens=4, max_new_tokens=4)
        with arriving(model) as calls, moe_mx.replay_routing(model, recorded.ids):
            scores = model(tokens[:, :-1], use_cache=False).logits
        assert_same(ids_of(calls), recorded.ids)
        torch.nn.functional.cross_entropy(scores.mT.float(), tokens[:, 1:]).backward()
        optimizer.step()
    assert not torch.equal(seen[0], seen[1]) and not torch.equal(seen[1], seen[2])
