"""The lines about devices, dtypes, autocast and NaN. The device "meta", or the CPU, stands in for CUDA."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from autograder.probes.loop import flat_weights
from tests.publish.lines.scene import close, error, gives


@gives("cpu", "meta")
def test_unregistered_buffer(s):
    s.code = "class Layer(nn.Module):\n    " + s.code.replace("\n", "\n    ")
    return s.run().Layer(4).to("meta").projection.device.type


@gives(error("device"), "meta")
def test_device_mismatch(s):
    return s.run(model=s.model.to("meta"), inputs=s.inputs.to("meta")).outputs.device.type


@gives()
def test_hard_coded_device(s):
    try:
        return s.run(device="meta").inputs.is_meta
    except (AssertionError, RuntimeError):  # there is no GPU
        return False


@gives(error("same dtype"), torch.float32)
def test_wrong_dtype(s):
    return s.run(array=np.ones((2, 4))).outputs.dtype


@gives(torch.float64, torch.float32)
def test_silent_promotion(s):
    return s.run(signal=torch.ones(512)).frames.dtype


@gives(72, 200)
def test_integer_overflow(s):
    pixel = torch.tensor(200, dtype=torch.uint8)
    return s.run(first=pixel, second=pixel).blend.item()


@gives(256, 300)
def test_low_precision_sum(s):
    return s.run(device="cpu", batches=torch.ones(300, 1, dtype=torch.bfloat16)).total.item()


@pytest.mark.cuda
@gives(torch.float32, torch.bfloat16)
def test_autocast_wrong_device(s):
    return s.run(model=s.model.cuda(), inputs=s.inputs.cuda()).outputs.dtype


@gives(True, False)
def test_emulated_bf16(s):
    with pytest.MonkeyPatch.context() as patch:  # a card that is older than Ampere, such as a T4
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr(torch.cuda, "get_device_properties", lambda _: type("Card", (), {"major": 7}))
        patch.setattr(torch.cuda, "_check_bf16_tensor_supported", lambda _: True)
        return s.run().use_bf16


@gives(torch.bfloat16, torch.float32)
def test_autocast_not_suspended(s):
    return s.run("cpu", backbone=s.model[0], regressor=s.model[2], images=s.inputs).coordinates.dtype


@gives([torch.float32], [torch.bfloat16])
def test_missing_autocast(s):
    outputs = s.seen(s.model)
    s.run("cpu")
    return [output.dtype for output in outputs]


@gives([True], [False])
def test_backward_under_autocast(s):
    active = []
    s.model[0].weight.register_hook(lambda _: active.append(torch.is_autocast_enabled("cpu")))
    s.run("cpu")
    return active


@gives(torch.bfloat16, torch.float32)
def test_weights_in_half(s):
    return s.run("cpu").model[0].weight.dtype


@gives(torch.bfloat16, torch.float32)
def test_loss_outside_autocast(s):
    return s.run("cpu").loss.dtype


@gives()
def test_fp16_without_scaler(s):
    s.run("cpu", scaler=torch.amp.GradScaler("cpu"), loss_fn=lambda *pair: 1e-8 * F.cross_entropy(*pair))
    return s.gradient().any()


@gives(error("already been called"))
def test_scaler_out_of_order(s):
    expected = sum(s.gradient_of(*part) for part in s.loader)
    s.run(
        scaler=torch.amp.GradScaler("cpu"), window=s.loader, loss_of=lambda p: s.loss_fn(s.model(p[0]), p[1])
    )
    return close(s.gradient(), expected)


@gives()
def test_scaler_bypassed(s):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(s.loss * 1e38).backward()
    return flat_weights(s.run(scaler=scaler).model).isfinite().all()


@gives("last", "first")
def test_nan_source_misplaced(s):
    s.run(found={}).note("first", (), torch.tensor(math.inf))
    s.note("last", (), torch.tensor(math.nan))
    return s.found["layer"]


@gives(error("NaN"), [[1, 0], [0, 0]])
def test_fully_masked_row(s):
    s.run(logits=torch.ones(2, 2), padding=torch.tensor([[False, True], [True, True]]))
    assert not s.attention.isnan().any(), "NaN"
    return s.attention.tolist()


@gives(error("overflow"), [1, 0])
def test_mask_fill_unsuited(s):
    return s.run(logits=torch.ones(2).half(), padding=torch.tensor([False, True])).logits.softmax(0).tolist()


@gives()
def test_masked_too_late(s):
    readings = torch.tensor([1, math.nan])
    s.run(outputs=torch.zeros(2, requires_grad=True), readings=readings, present=readings.isfinite())
    s.loss.backward()
    return s.outputs.grad.tolist() == [-2, 0]


@gives()
def test_infinite_slope_at_zero(s):
    s.run(offsets=torch.zeros(2, requires_grad=True)).length.backward()
    return s.offsets.grad.isfinite().all()


@gives()
def test_mean_of_nothing(s):
    return s.run(token_losses=torch.ones(2), labelled=torch.zeros(2, dtype=torch.bool)).loss == 0


@gives(math.inf, 100)
def test_exp_overflows(s):
    return s.run(raw=torch.tensor(100.0)).variance


@gives()
def test_loss_not_finite(s):
    logits = torch.tensor([0.0, 200])
    return s.run(logits=logits, probabilities=logits.softmax(-1)).entropy == 0


@gives(-math.inf, -200)
def test_log_of_softmax(s):
    return s.run(logits=torch.tensor([[0.0, 200]])).log_probabilities[0, 0]
