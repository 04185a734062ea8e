"""A stand-in for vLLM that is built from plain transformers and takes tensors by name."""

import re
from types import SimpleNamespace

import torch

from tests.integrations.checkpoints.published import model_of


class Server:
    """It has the methods that TRL calls on its client of a server, and on an engine in its own process."""

    def __init__(self, quantization=None):
        self.quantization = quantization
        self.model, self.received, self.after_sync = model_of(), {}, lambda: None
        runner = SimpleNamespace(model_runner=SimpleNamespace(model=self))
        self.llm_engine = SimpleNamespace(model_executor=SimpleNamespace(driver_worker=runner))

    def get_server_info(self):
        settings = {"model": "/on/another/machine", "quantization": self.quantization}
        return {"model_config": settings | {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False}}

    def update_named_params(self, announced, pairs):
        self.load_weights(pairs)
        assert announced == [(key, str(x.dtype)[6:], list(x.shape)) for key, x in self.received.items()]

    def load_weights(self, pairs):
        self.received |= {key: x.clone() for key, x in pairs}

    def reset_prefix_cache(self):
        state = {key: torch.full_like(x, torch.nan) for key, x in self.model.state_dict().items()}
        for key, x in self.received.items():
            if expert := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", key):
                path, number, part = expert.groups()
                scales = self.received.get(f"{key}_scale_inv", torch.ones(1, 1, device=x.device))
                matrix = state[f"{path}.{'down' if part == 'down' else 'gate_up'}_proj"][int(number)]
                matrix.split(len(x))[part == "up"].copy_(x.float() * torch.kron(scales, scales.new_ones(128, 128)))
            elif not key.endswith("_scale_inv"):
                state[key].copy_(x)
        self.model.load_state_dict(state)
        self.received = {}
        self.after_sync()

    def generate(self, prompts, **_):
        tokens = self.model.generate(torch.tensor(prompts), do_sample=True, min_new_tokens=4, max_new_tokens=4)
        completions = tokens[:, -4:].tolist()
        return prompts, completions, [[[-4.8]] * 4] * len(prompts), None, None
