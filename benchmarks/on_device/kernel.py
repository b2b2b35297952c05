"""The least that a Triton kernel can do to move blocks. It shares nothing with kvlink's."""

import torch
import triton
import triton.language as tl

TILE_WORDS = 8192


@triton.jit
def _move(
    src, src_ids, src_blocks, dst, dst_ids, dst_blocks, blocks, pieces,
    WORDS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    piece = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    tensor, block, word = piece // blocks, piece % blocks, tl.arange(0, WORDS)[None, :]
    read = src + (tensor * src_blocks + tl.load(src_ids + block)) * WORDS + word
    written = dst + (tensor * dst_blocks + tl.load(dst_ids + block)) * WORDS + word
    tl.store(written, tl.load(read, piece < pieces), piece < pieces)


def move(src, src_ids, dst, dst_ids):
    """`dst[:, dst_ids] = src[:, src_ids]` in one launch. A block's size is a power of two."""
    words, pieces = src.shape[2] // 4, len(src) * len(src_ids)
    rows = max(1, TILE_WORDS // words)
    reading = src.view(torch.int32), src_ids, src.shape[1]
    writing = dst.view(torch.int32), dst_ids, dst.shape[1]
    _move[(triton.cdiv(pieces, rows),)](
        *reading, *writing, len(src_ids), pieces, words, rows, num_warps=8
    )
