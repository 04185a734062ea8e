"""Small models and chats that the tests of `finetune` share."""

import json

import numpy as np
import pytest
import torch

from moe_mx.cli import main
from moe_mx.recipes.data.packing import ANSWER, FIRST, TOKEN
from moe_mx.recipes.data.tokenizer import Tokenizer
from tests.recipes.runs import TEXT, rows_of

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

SIZES = {
    "vocab_size": 258,
    "eos_token_id": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
}
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
PAIRS = [(f"{n} x {n}?" + " é" * (n % 7), f'It is "{n * n}",\nso.' + "!" * (n % 5)) for n in range(24)]


def chat(*turns):
    return [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def write_chats(folder):
    return write_records(folder / "chats.jsonl", [{"messages": chat(*pair)} for pair in PAIRS])


def make_tokenizer(template=TEMPLATE):
    vocabulary = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(vocabulary)}, []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    bytewise.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def save_base(path, model_type="mixtral", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | {"num_local_experts": 4} | options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
    make_tokenizer().save_pretrained(path)
    (path / "text.txt").write_text(TEXT, encoding="utf-8")
    return path


def arguments(base, out, *more):
    data = [] if "--data" in more else ["--data", base / "text.txt"]
    steps = [] if "--epochs" in more else ["--steps", 4]
    fixed = ["--model", base, "--out", out, "--device", "cpu", "--batch-size", 4, "--learning-rate", 1e-2]
    return [str(argument) for argument in ("finetune", *fixed, *data, *steps, *more)]


def options(folder, *more):
    held_out = write_records(folder / "eval.jsonl", [{"messages": chat(*pair)} for pair in PAIRS])
    data = "--data", write_chats(folder), "--eval-data", held_out
    return *data, "--loss-on", "answers", "--sequence-length", 128, "--batch-size", 2, *more


def finetune(base, out, *more):
    assert main(arguments(base, out, *more)) == 0
    return rows_of(out)


def one_by_one(model):
    """The mean loss on the answers of PAIRS, as the model gives it for one at a time, and their tokens."""
    tokenizer, total, count = make_tokenizer(), 0, 0
    for question, answer in PAIRS:
        prompt = tokenizer(f"user: {question}</s>\nassistant: ")["input_ids"]
        completion = tokenizer(f"{answer}</s>", add_special_tokens=False)["input_ids"]
        labels = torch.tensor([[-100] * len(prompt) + completion])
        total += model(input_ids=torch.tensor([prompt + completion]), labels=labels).loss * len(completion)
        count += len(completion)
    return total / count, count


def tokens_of(files, kind=Tokenizer, template=TEMPLATE):
    """What an encoder makes of files, as text with | before each conversation and brackets around each answer."""
    tokenizer = make_tokenizer(template)
    encoder = kind(tokenizer, "", len(tokenizer))
    return spelled(np.frombuffer(b"".join(piece for file in files for piece in encoder.file(file)), "<u4"), tokenizer)


def spelled(stored, tokenizer):
    text = ""
    for run in np.split(stored, np.flatnonzero(((stored[1:] ^ stored[:-1]) & ANSWER) | (stored[1:] & FIRST)) + 1):
        words = tokenizer.decode((run & TOKEN).tolist())
        text += "|" * bool(run[0] & FIRST) + (f"[{words}]" if run[0] & ANSWER else words)
    return text


def trained_on(base, out, *more):
    """What `finetune` makes of its data, spelled as by `tokens_of`. With --loss-on answers, unless told otherwise."""
    quick = "--steps", 1, "--batch-size", 1, "--precision", "bf16", "--set", "training.eval_every=0"
    held_out = write_records(out.with_name("held-out.jsonl"), [{"prompt": "Held out", "completion": "." * 200}])
    finetune(base, out, "--loss-on", "answers", "--eval-data", held_out, "--checkpoint-every", 0, *quick, *more)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    return spelled(np.fromfile(out / ".cache" / "tokens.bin", "<u4"), tokenizer)
