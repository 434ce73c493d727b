"""Mistakes in choosing what runs in half precision."""

from autograder.mistakes import Mistake

LESSON = "13_bf16_autocast"

MISTAKES = (
    Mistake(
        "missing-autocast",
        "The forward pass does not run under the right autocast",
        explanation="Autocast affects only what runs inside its block, and only on the type of "
        "device that it was given.",
        look="Check what stands inside the `with` block, its device type and its dtype.",
        remedy="Run the model and the loss inside `torch.autocast(device.type, dtype=...)`.",
        lesson=LESSON,
    ),
    Mistake(
        "backward-under-autocast",
        "The backward pass runs under autocast",
        explanation="Backward operations already use the dtypes of their forward operations. "
        "Autocast can lower those that were kept in float32 on purpose.",
        look="Check where the `with` block ends.",
        remedy="End the autocast block after the loss.",
        lesson=LESSON,
    ),
    Mistake(
        "weights-in-half",
        "The weights themselves are in half precision",
        explanation="An update much smaller than its weight is rounded away when it is added. "
        "Autocast casts copies for each operation, and leaves the weights in float32.",
        look="Look for `half()`, `bfloat16()` or `to(dtype)` on the model.",
        remedy="Keep the model in float32, and run its forward pass under `torch.autocast`.",
        lesson=LESSON,
        symptom="In half precision my model learns more slowly, or stops",
        raises=r"Attempting to unscale FP16 gradients",
    ),
    Mistake(
        "loss-outside-autocast",
        "The loss is computed in half precision",
        explanation="Autocast runs loss functions in float32. Outside its block, "
        "they keep the dtype of the model's half-precision output.",
        look="Check which lines stand inside the `with` block.",
        remedy="Compute the loss inside the autocast block.",
        lesson=LESSON,
        symptom="My logged loss takes only a few different values",
    ),
    Mistake(
        "emulated-bf16",
        "bfloat16 is chosen on a GPU that only emulates it",
        explanation="GPUs before compute capability 8 have fast arithmetic for float16 alone. "
        "They still run bfloat16, slowly, and by default PyTorch calls that support.",
        look="What exactly does your test ask the GPU? Read its arguments' defaults.",
        remedy="Ask `torch.cuda.is_bf16_supported(including_emulation=False)`, and else use float16.",
        lesson=LESSON,
        symptom="Mixed precision made my training slower",
    ),
    Mistake(
        "dtype-unsuited",
        "The dtype does not suit the hardware",
        explanation="Half precision pays only where the device has arithmetic for it. "
        "Where it has both kinds, bfloat16 is as fast as float16 and needs no scaler.",
        look="Follow your conditions for this device. Do they ask about it, or about the machine?",
        remedy="Decide from the given device's type, and for a GPU from its compute capability.",
        lesson=LESSON,
    ),
    Mistake(
        "autocast-not-suspended",
        "A part that needs float32 still runs under autocast",
        explanation="Autocast casts a layer's inputs down whatever their dtype was, "
        "and casting the output up does not bring the lost digits back.",
        look="Is autocast on, for this type of device, when that layer runs?",
        remedy="Run the part under `torch.autocast(device.type, enabled=False)`, on inputs cast to float32.",
        lesson=LESSON,
        symptom="My regression outputs come in coarse steps",
    ),
    Mistake(
        "autocast-leaked",
        "Autocast is left in another state",
        explanation="Autocast is a switch for the whole thread, so the caller's next lines are affected.",
        look="What sets autocast back when your function returns?",
        remedy="Change autocast only in a `with` block.",
        lesson=LESSON,
    ),
)
