import json
import os
import struct

import pytest
import torch
from safetensors.torch import save_file

import moe_mx
from moe_mx import MXTensor
from tests.helpers import devices

FACTS = {"version": 1, "dim": -1, "format": "e2m1", "length": 3, "region": "block"}


@devices
@pytest.mark.parametrize(
    ("format", "dim", "region"), [("e4m3", -2, "tile"), ("e5m2", -1, "row"), ("e2m1", -2, "block")]
)
@pytest.mark.parametrize("shape", [(131, 257), (2, 45, 3), (0, 5)])
def test_round_trip(tmp_path, device, format, dim, region, shape):
    q = moe_mx.quantize(torch.randn(shape, device=device).exp(), dim, format, region=region)
    q.save(tmp_path / "q.safetensors")
    loaded = MXTensor.load(tmp_path / "q.safetensors", device)
    assert (loaded.format, loaded.dim, loaded.region, loaded.shape) == (format, dim, region, shape)
    assert torch.equal(loaded.dequantize(), q.dequantize()) and loaded.data.transpose(dim, -1).is_contiguous()
    assert os.listdir(tmp_path) == ["q.safetensors"]


def test_version_1_stays_readable(tmp_path):
    header = {
        "__metadata__": {"moe_mx.MXTensor": json.dumps(FACTS)},
        "data": {"dtype": "U8", "shape": [1, 2], "data_offsets": [0, 2]},
        "scales": {"dtype": "U8", "shape": [1, 1], "data_offsets": [2, 3]},
    }
    text = json.dumps(header).encode()
    (tmp_path / "q").write_bytes(struct.pack("<Q", len(text)) + text + bytes([0xF1, 0x03, 128]))
    assert MXTensor.load(tmp_path / "q").dequantize().tolist() == [[1.0, -12.0, 3.0]]


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        (None, "did not write it"),
        (FACTS | {"version": 2}, "upgrade moe_mx"),
        (FACTS | {"length": 9}, "length is 9"),
        (FACTS | {"region": "tile"}, "not shared across each tile"),
        ({"version": 1}, "lacks 'dim'"),
        ([], "list indices"),
    ],
)
def test_a_wrong_description_is_named(tmp_path, facts, message):
    tensors = {"data": torch.ones(2, 2).byte(), "scales": torch.tensor([[1], [2]]).byte()}
    save_file(tensors, tmp_path / "q", None if facts is None else {"moe_mx.MXTensor": json.dumps(facts)})
    with pytest.raises(ValueError, match=f"cannot load .*q as an MXTensor: .*{message}"):
        MXTensor.load(tmp_path / "q")


def test_damaged_and_missing_files(tmp_path):
    path = tmp_path / "q"
    moe_mx.quantize(torch.randn(4, 64)).save(path)
    for content in (path.read_bytes()[:-1], b"", b"not safetensors"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="cannot load"):
            MXTensor.load(path)
    for other, kind in [(tmp_path / "none", FileNotFoundError), (tmp_path, IsADirectoryError)]:
        with pytest.raises(kind):
            MXTensor.load(other)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    moe_mx.quantize(torch.ones(1, 2)).save(tmp_path / "q")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*q'"):
        moe_mx.quantize(torch.zeros(1, 2)).save(tmp_path / "q")
    assert os.listdir(tmp_path) == ["q"] and MXTensor.load(tmp_path / "q").dequantize().tolist() == [[1, 1]]
