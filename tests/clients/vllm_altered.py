"""A copy of vLLM 0.36 with changes that a later release might make. vLLM's own kernels stay right under each.

Importing vLLM is slow, so one copy has them all. Each concerns a model of its own, or waits for a variable.
"""

import os
import re
import shutil

VERSION = "0.37.0rc1.dev12+g0a1b2c3d4"
LAYERS = "model_executor/layers"
RENAMED = "Mxfp4MoEMethod", "Mxfp4ExpertsMethod"


def _is_on(name):
    return f"bool(__import__('os').environ.get('{name}'))"


# For each file, the text that is looked for and the text that is put after it.
ADDITIONS = {
    f"{LAYERS}/indexer_topk.py": {
        "row_ends: torch.Tensor,\n        topk_indices: torch.Tensor,\n        topk_tokens: int,\n": (
            "        first_index: int = 0,\n"
        ),
    },
    f"{LAYERS}/fused_moe/config.py": {
        "    rocm_aiter_fmoe_enabled: bool = False\n": "    output_gain: float = 1.0\n",
        "        assert self.max_num_tokens > 0\n": f"        self.output_gain += {_is_on('DOUBLE_THE_EXPERTS')}\n",
    },
    f"{LAYERS}/fused_moe/routed_experts.py": {
        "        # w1, gate_proj: Load into first logical weight of w13.\n": (
            f"        if {_is_on('UP_BEFORE_GATE')}:\n            shard_id = 'w3' if shard_id == 'w1' else 'w1'\n"
        ),
    },
}
FP8_METHODS = f"""

class Fp8MoEMethod(Fp8MoEMethod):
    def process_weights_after_loading(self, layer):
        if {_is_on("UP_BEFORE_GATE")}:
            for each in (layer.w13_weight.data.view(torch.uint8), layer.w13_weight_scale_inv.data):
                each.copy_(each.roll(each.shape[1] // 2, 1))
        super().process_weights_after_loading(layer)

    def apply(self, layer, x, topk_weights, topk_ids, shared_experts, shared_experts_input):
        topk_weights = topk_weights * self.moe.output_gain
        return super().apply(layer, x, topk_weights, topk_ids, shared_experts, shared_experts_input)


class Fp8LinearMethod(Fp8LinearMethod):
    def create_weights(self, layer, *arguments, weight_loader, **options):
        def load(parameter, tensor, *part):
            is_inverted = {_is_on("INVERT_SCALES")} and parameter is layer.weight_scale_inv
            weight_loader(parameter, 1 / tensor if is_inverted else tensor, *part)

        super().create_weights(layer, *arguments, weight_loader=load, **options)

    def process_weights_after_loading(self, layer):
        if {_is_on("INVERT_SCALES")} and hasattr(self.fp8_linear, "apply_block_scaled_mm"):
            layer.weight_scale_inv.data.reciprocal_()
        super().process_weights_after_loading(layer)
"""


def _rewrite(file, text):
    """The file is a link to the original, which must stay as it is."""
    file.unlink()
    file.write_text(text)


def make(original, folder):
    """Puts the copy, and a link to the dependencies, into `folder`. Returns the copy's path."""
    copy = shutil.copytree(original, folder / original.name, copy_function=os.symlink)
    (folder / "dependencies").symlink_to(original.parent / "dependencies")
    package = copy / "vllm"
    _rewrite(file := package / "_version.py", file.read_text().replace("'0.36.0'", repr(VERSION)))
    _rewrite(file := package / LAYERS / "quantization/fp8.py", file.read_text() + FP8_METHODS)
    for name, additions in ADDITIONS.items():
        for old, more in additions.items():
            text = (package / name).read_text()
            assert text.count(old) == 1, f"{name} has {text.count(old)} of {old!r}"
            _rewrite(package / name, text.replace(old, old + more))
    for file in package.rglob("*.py"):
        if RENAMED[0] in (text := file.read_text()):
            _rewrite(file, re.sub(rf"\b{RENAMED[0]}\b", RENAMED[1], text))
    return copy
