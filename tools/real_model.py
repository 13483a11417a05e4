"""Runs real text through a small public model whose linear layers are quantised to FP8 and use fp8_gemm_nt.

Each layer's result is checked against float64 on the same inputs, and the sentence embeddings against those of the
same model on sm12x_gemm.reference. Needs transformers and a supported GPU.
"""

import argparse
import copy
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import sm12x_gemm
from sm12x_gemm import reference, testing
from sm12x_gemm.base.gpus import UnsupportedGpuError
from sm12x_gemm.core import planner, runtime
from sm12x_gemm.ops.gemm.problem import GemmProblem

SENTENCES = (
    "The ferry leaves at dawn.",
    "Yeast turns the sugar in the dough into gas, and that is what makes a loaf rise in a warm kitchen.",
    "She replaced the brake pads herself and was surprised at how little time it took.",
    "Glaciers carve U-shaped valleys, while rivers tend to cut narrow ones shaped like a V.",
    "The committee postponed its vote until the auditors had explained where the missing 40,000 euros went.",
    "A hash table finds a key in constant time on average, as long as it is never allowed to get too full.",
    "Could you tell me which platform the night train to Vienna leaves from?",
    "Bees show each other the way to flowers by dancing at an angle to the sun.",
    "After three days of rain the pitch was so soft that the final had to be moved to another town.",
    "The second movement opens with a lone oboe, and the strings do not come in for almost a minute.",
    "Take one tablet twice a day with food, and stop at once if a rash appears.",
    "Nobody in the village could remember a winter when the lake had not frozen.",
)
# A few tokens for the stream kernel, then hundreds and over a thousand for the tile kernel.
BATCHES = (SENTENCES[:1], SENTENCES, [" ".join(SENTENCES[first:] + SENTENCES[:first]) for first in range(6)])

# A last-bit difference in one layer can move an activation of the next to the neighbouring FP8 value, so two right
# runs drift apart: to a cosine of about 0.9985 for the default model.
MIN_COSINE = 0.995


class Fp8Linear(torch.nn.Module):
    """Runs on the reference maths, or with `log` on the kernels, noting each call's kernel and error there."""

    def __init__(self, name: str, layer: torch.nn.Linear, log: list[tuple[str, float]] | None) -> None:
        super().__init__()
        self.name, self.bias, self.log = name, layer.bias, log
        self.b = reference.per_block_cast_to_fp8(layer.weight.detach(), use_ue8m0=False)

    def forward(self, x: Tensor) -> Tensor:
        library: Any = reference if self.log is None else sm12x_gemm
        a = library.per_token_cast_to_fp8(x.flatten(0, -2).contiguous(), use_ue8m0=False)
        (m, k), n = a[0].shape, len(self.b[0])
        d = torch.full((m, n), torch.nan, dtype=torch.bfloat16, device=x.device)
        library.fp8_gemm_nt(a, self.b, d)
        if self.log is not None:
            plan = planner.plan(GemmProblem(m, n, k), runtime.runtime_for(x.device).gpu)
            left, right = reference.dequantise(a), reference.dequantise(self.b).T
            try:
                share = testing.check(d, left @ right, left.abs() @ right.abs(), testing.core_for(x.device, plan))
            except testing.Mismatch as error:
                raise testing.Mismatch(f"{self.name}, {m} x {n} x {k} on {plan.kernel}: {error}") from None
            self.log.append((plan.kernel, share))
        y = d.to(x.dtype).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


def quantised(model: torch.nn.Module, log: list[tuple[str, float]] | None) -> torch.nn.Module:
    model = copy.deepcopy(model)
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    if not layers:
        raise ValueError("the model has no torch.nn.Linear layers")
    for name, layer in layers:
        model.set_submodule(name, Fp8Linear(name, layer, log))
    return model


def embed(model: torch.nn.Module, tokens: dict[str, Tensor]) -> Tensor:
    """The direction of the mean of each sentence's hidden states."""
    with torch.no_grad():
        states = model(**tokens).last_hidden_state
    return torch.nn.functional.normalize((states * tokens["attention_mask"][..., None]).sum(1), dim=-1)


def compare(model: torch.nn.Module, batches: Sequence[dict[str, Tensor]]) -> None:
    """Prints a line for each batch. Raises testing.Mismatch."""
    log: list[tuple[str, float]] = []
    on_kernels, on_reference = quantised(model, log), quantised(model, None)
    for tokens in batches:
        log.clear()
        ours = embed(on_kernels, tokens)
        cosine, unquantised = ((ours * embed(other, tokens)).sum(-1).min().item() for other in (on_reference, model))
        kernels = ", ".join(f"{count} on {name}" for name, count in Counter(name for name, _ in log).items())
        print(
            f"{tokens['attention_mask'].numel()} tokens: GEMMs ({kernels}) used at most "
            f"{max(share for _, share in log):.0%} of the error allowed. Least cosine of the embeddings: "
            f"{cosine:.5f} to the reference, {unquantised:.5f} to the unquantised model."
        )
        if not cosine >= MIN_COSINE:
            raise testing.Mismatch(f"an embedding's cosine to the reference is {cosine:.5f}, under {MIN_COSINE}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2", help="hub id or folder")
    parser.add_argument("--text", action="append", help="a sentence to use instead of the built-in ones; repeatable")
    args = parser.parse_args(argv)
    import transformers  # slow, so after --help

    try:
        device = runtime.current_device()
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        model = transformers.AutoModel.from_pretrained(args.model).to(device, torch.float32).eval()
        batches = [
            tokenizer(list(batch), padding=True, truncation=True, return_tensors="pt").to(device)
            for batch in ([args.text] if args.text else BATCHES)
        ]
        compare(model, batches)
    except (testing.Mismatch, UnsupportedGpuError, OSError, ValueError) as error:
        print(f"FAILED: {error}", file=sys.stderr)
        return 1
    print("The model on the kernels matches the model on the reference maths.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
