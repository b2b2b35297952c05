"""What the demo asks of its two model processes, and what they answer."""

from typing import Literal

import msgspec

from kvlink.types import TransferResult


class Job(msgspec.Struct, frozen=True, kw_only=True):
    role: Literal["prefill", "decode"]
    control: str  # this process's daemon
    source: str  # the prefill daemon's address
    model: str
    prompt: str
    max_new_tokens: int
    device: str  # of the model and its KV


class Prefilled(msgspec.Struct, frozen=True):
    prompt_tokens: int
    reference_ids: list[int]  # the new tokens of generation in one process


class SecondTurn(msgspec.Struct, frozen=True):
    prompt_tokens: int
    computed_tokens: int
    matches: bool


class Decoded(msgspec.Struct, frozen=True):
    token_ids: list[int]
    text: str
    computed_tokens: int  # counted at the model's input
    transfer: TransferResult
    why: str  # the link's reason for taking no faster path, if it has one
    second_turn: SecondTurn | None
