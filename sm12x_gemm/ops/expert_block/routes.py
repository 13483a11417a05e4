"""The launches of an expert block: three for a few tokens, and those of `linear` and `moe` for many."""

from dataclasses import fields, replace
from typing import Any

import torch

from ...base.environment import environment
from ...base.formats import FLOAT_TYPES, Quantising, float_code
from ...base.integers import ceil_div
from ...core.arguments import Arguments, extent
from ...core.launch import Launch, announce, choose
from ...core.problem import Problem
from ..linear.feed import Feed
from ..linear.product import Gate, Product
from ..matmul.norm import row_fields
from ..moe.routes import down_fields, slots_fields, sorted_launches
from .block import ROUTER, SHARED, Block, Formats
from .plan import AHEAD, BlockGateUpPlan, ChoosePlan, RouterPlan
from .problem import BlockHalfProblem, ChooseProblem, CombineProblem, RouterProblem

AHEAD_US = 3.0  # about as long as the router and the top-k leave memory idle
PATIENCE = 64  # looks at the ids, each a trip to L2. They come within a few unless their block has not started


def _router_problem(arguments: Arguments, block: Block) -> RouterProblem:
    x, weight = arguments.tensors["x"], arguments.tensors[ROUTER.values]
    types = FLOAT_TYPES[x.dtype], FLOAT_TYPES[weight.dtype]
    norm = block.norm[0] if block.norm else None
    return RouterProblem(len(x), len(weight), x.shape[1], *types, norm, environment().batch_invariant)


def _router(arguments: Arguments, block: Block, makes_logits: bool) -> Launch:
    tensors, choice = arguments.tensors, block.choice
    plan: RouterPlan = choose(_router_problem(arguments, block), arguments)
    x, gate, bias, choice_bias, table, token_ids = (
        tensors[name] for name in ("x", "shared.gate", ROUTER.bias, "router.choice_bias", "router.table", "token_ids")
    )
    arguments.scratch("logits", (len(x), choice.experts), torch.float32)
    if block.shared:
        arguments.scratch("shared weights", (len(x),), torch.float32)
    batches = ceil_div(len(x), plan.tokens)
    tokens = row_fields(*block.layer.tokens)
    given: dict[str, Any] = {"norm": block.norm[1], "normed": tokens} if block.norm else {"x": tokens}
    given |= {
        "weight": row_fields(ROUTER.values, tensors[ROUTER.values]),
        "gate": row_fields("shared.gate", gate),
        "bias": ROUTER.bias,
        "choice_bias": "router.choice_bias",
        "logits": "logits",
        "next": {
            "ids": block.chooser["ids"],
            "shared_weights": "shared weights" if block.shared else None,
            "padding": "padding",
            "token_ids": "token_ids",
            "table": "router.table",
            "top_k": choice.top_k,
            "table_rows": 0 if table is None else len(table),
            "experts": choice.experts,
            "wide_token_ids": token_ids is not None and token_ids.dtype == torch.int64,
        },
        "tokens": len(x),
        "batches": batches,
        "bias_type": 0 if bias is None else float_code(bias.dtype),
        "choice_bias_bytes": 0 if choice_bias is None else choice_bias.nbytes,
    }
    return Launch(plan, batches * (1 + makes_logits * ceil_div(choice.experts, plan.rows)), given)


class FewTokens:
    """The router; the top-k with the first half of all experts; and their second half with the sum."""

    def __init__(self, arguments: Arguments, block: Block) -> None:
        self.arguments, self.block = arguments, block
        first, second = block.layer.problems(False)
        shared = [each.matrix for each in block.shared] if block.shared else [None, None]
        self.halves = (
            self._half(first, choice=block.choice, shared=shared[0]),
            self._half(second, shared=shared[1]) if block.shared else second,
        )

    @staticmethod
    def _half(problem: Problem, **more: Any) -> BlockHalfProblem:
        own: dict[str, Any] = {field.name: getattr(problem, field.name) for field in fields(problem)}
        return replace(BlockHalfProblem(**own, **more), whole_scales=False)  # only a tile kernel asks

    def announce(self) -> None:
        for problem in self.halves:
            announce(problem, self.arguments)

    def _ahead(self, plan: BlockGateUpPlan) -> dict[str, Any]:
        """As much of the shared expert as memory delivers meanwhile, of those tensors that have no large gaps."""
        left, found = round(self.arguments.gpu.read_gb_s * 1e3 * AHEAD_US) // plan.chunk_bytes, {}
        for field, name in zip(AHEAD, (name for each in SHARED for name in (each.scales, each.values)), strict=True):
            tensor = self.arguments.tensors[name]
            is_able = tensor is not None and tensor.data_ptr() % 16 == 0 and extent(tensor) < 2 * tensor.nbytes
            chunks = min(left, extent(tensor) // plan.chunk_bytes) if is_able else 0
            found[field], left = {"start": name, "chunks": chunks}, left - chunks
        return found

    def launches(self) -> list[Launch]:
        arguments, block, layer = self.arguments, self.block, self.block.layer
        gate_up, down = (choose(problem, arguments) for problem in self.halves)
        count, grid = len(layer.x), gate_up.blocks(len(layer.x))
        first = {"slots": slots_fields(arguments, layer), "chooser": block.chooser, "tokens": count}
        first |= {"patience": PATIENCE, "spread": min(grid, arguments.sms)}
        second = down_fields(layer)
        if block.shared:
            w13, w2 = block.shared
            arguments.scratch("shared hidden", (count, w2.matrix.k), torch.bfloat16)
            first |= {"shared_weight": w13.fields, "shared_hidden": "shared hidden", **self._ahead(gate_up)}
            second["shared"] = {"weight": w2.fields, "hidden": "shared hidden", "weights": "shared weights"}
        return [_router(arguments, block, True), Launch(gate_up, grid, first), Launch(down, down.blocks(count), second)]


class ManyTokens:
    """The norm; the router as a linear layer; the top-k; the shared expert as two more; and the routed ones, sorted."""

    def __init__(self, arguments: Arguments, block: Block, shared_formats: Formats | None, wish: Quantising) -> None:
        self.arguments, self.block = arguments, block
        layer, self.router, self.shared = block.layer, None, []

        def result(name: str, columns: int, dtype: torch.dtype) -> tuple[str, torch.Tensor]:
            return name, torch.empty((len(layer.x), columns), dtype=dtype, device="meta")

        # No MMA takes float32, so such a router keeps its own kernel.
        if arguments.tensors[ROUTER.values].dtype != torch.float32:
            self.router = Product(arguments, ROUTER, result("logits", block.choice.experts, torch.float32), None, False)
        if block.shared and shared_formats:
            wish, gate = "prefill" if wish else False, Gate(layer.activation, layer.limit)
            hidden = result("shared hidden", block.shared[1].matrix.k, layer.x.dtype)
            rows = result("shared rows", layer.x.shape[1], torch.bfloat16)
            # The GEMM that takes quantised tokens cannot give the gate rows and the up rows a scale each.
            parts = 2 if block.shared[0].fields["global_part_stride"] else 1
            self.shared = [
                Product(arguments, SHARED[0], hidden, shared_formats[0], parts == 1 and wish, gate, parts),
                Product(arguments, SHARED[1], rows, shared_formats[1], wish),
            ]
        self.choosing = ChooseProblem(block.choice)
        self.summing = CombineProblem(layer.top_k, FLOAT_TYPES[layer.x.dtype]) if block.shared else None

    def announce(self, most_exact: int | None) -> None:
        for product in filter(None, (self.router, *self.shared)):
            product.announce()
        self.block.layer.announce(self.arguments, most_exact)
        for problem in filter(None, (self.choosing, self.summing)):
            announce(problem, self.arguments)

    def launches(self, most_exact: int | None) -> list[Launch]:
        arguments, block, layer = self.arguments, self.block, self.block.layer
        launches = [_router(arguments, block, makes_logits=not self.router)]
        if self.router:
            launches += self.router.launches(Feed(arguments, layer.tokens, [None]))
        plan: ChoosePlan = choose(self.choosing, arguments)
        grid = ceil_div(len(layer.x), plan.threads // 32)
        launches.append(Launch(plan, grid, {"chooser": block.chooser, "tokens": len(layer.x)}))
        tokens = layer.tokens
        for product in self.shared:
            feed, tokens = Feed(arguments, tokens, [product.form]), product.out
            arguments.scratch(tokens[0], tokens[1].shape, tokens[1].dtype)
            launches += feed.launches + product.launches(feed)
        *routed, last = sorted_launches(arguments, layer, *layer.plans(arguments, most_exact))
        if self.summing:
            shared = {"shared_rows": "shared rows", "shared_weights": "shared weights"}
            last = Launch(choose(self.summing, arguments), last.grid, {**last.fields, **shared})
        return [*launches, *routed, last]
