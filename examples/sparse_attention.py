"""One decode step of DeepSeek V3.2's attention: picks each request's best keys, and attends to them in an FP8 cache."""

import torch

import sm12x_gemm

REQUESTS, HEADS, CONTEXT, TOP_K, PAGE = 2, 16, 512, 128, 64


def main(device: str = "cuda") -> None:
    # A key takes 656 bytes: 512 FP8 values, their four float32 scales, and 64 bfloat16 values of RoPE.
    keys = torch.randn(REQUESTS * CONTEXT, 576, device=device).bfloat16()
    values, scales = sm12x_gemm.per_token_cast_to_fp8(keys[:, :512], use_ue8m0=False)
    parts = [part.contiguous().view(torch.uint8) for part in (values, scales, keys[:, 512:])]
    cache = torch.cat(parts, 1).view(-1, PAGE, 1, 656)

    # The indexer's logits would come from fp8_paged_mqa_logits. The second request is shorter than TOP_K.
    logits = torch.randn(REQUESTS, CONTEXT, device=device)
    lengths = torch.tensor([CONTEXT, 100], dtype=torch.int32, device=device)
    chosen = sm12x_gemm.indexer_topk(logits, lengths, TOP_K)

    # Here each request's pages are consecutive, and each request has one row.
    block_table = torch.arange(len(cache), dtype=torch.int32, device=device).view(REQUESTS, -1)
    request_ids = torch.arange(REQUESTS, dtype=torch.int32, device=device)
    q = torch.randn(REQUESTS, HEADS, 576, device=device).bfloat16()
    out = sm12x_gemm.sparse_mla(q, cache, chosen, block_table, request_ids, 576**-0.5)

    unquantised = keys.view(-1, PAGE, 1, 576)
    exact = sm12x_gemm.reference.sparse_mla(q, unquantised, chosen, block_table, request_ids, 576**-0.5)
    print(f"relative error: {(out - exact).float().norm() / exact.float().norm():.3f}")


if __name__ == "__main__":
    main()
