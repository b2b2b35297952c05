"""What KV depends on: the prompt, which a key names, and the server, which a ticket names."""

import array
import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from vllm.platforms import current_platform

from kvlink import address
from kvlink.engines import weights
from kvlink.engines.vllm import releases
from kvlink.engines.vllm.loras import Loras
from kvlink.engines.vllm.messages import Greeting, Names, Origin, Ticket
from kvlink.wire.peer import TRACEPARENT

_COUNTED_MEDIA = re.compile(r"renderer\d+-mm-\d+-")  # not by content, but by each server's count
_LATER_PROMPT = re.compile(r"cmpl-.*-[1-9]\d*-[0-9a-f]{8}", re.DOTALL)
FP8 = {"fp8", "fp8_e4m3"}


def digest(request: Any, tokens: int) -> str:
    """A key ends with it, so it fits no other prompt."""
    media = [feature.identifier for feature in request.mm_features]
    lora = request.lora_request and request.lora_request.lora_name
    named = hashlib.sha256(repr((tokens, lora, request.cache_salt, media)).encode())
    named.update(array.array("q", request.prompt_token_ids[:tokens]))
    return named.hexdigest()[:32]


def can_hand_over(request: Any) -> bool:
    """One that asks for the prompt's logprobs, say, is computed whole by the decoder."""
    counted = any(_COUNTED_MEDIA.search(feature.identifier) for feature in request.mm_features)
    return request.prompt_embeds is None and not counted and not releases.skips_external_kv(request)


def family(id: str) -> str:
    """What the choices of one request with `n` above 1 share: vLLM puts a number before it."""
    return re.sub(r"^\d+_(?=.*-[0-9a-f]{8}$|cmpl-|chatcmpl-)", "", id)


def is_later_prompt(id: str) -> bool:
    """The answer to a request with several prompts has only the first one's ticket."""
    return bool(_LATER_PROMPT.fullmatch(family(id)))


def traceparent(request: Any) -> str | None:
    given = (request.trace_headers or {}).get("traceparent")
    return given if given and re.match(TRACEPARENT, given) else None


def names(vllm_config: Any) -> Names:
    return Names(vllm_config.model_config.served_model_name, vllm_config.cache_config.cache_dtype)


def flags(model: Any) -> dict[str, Any]:
    """Those that change the KV that a checkpoint computes, but for its quantization."""
    given, rope = model.hf_overrides, str(getattr(model.hf_text_config, "rope_parameters", ""))
    found = {
        "overrides": model.hf_config.to_diff_dict() if callable(given) else given,
        "config": model.hf_config_path and model.hf_config.to_diff_dict(),
        "no window": model.disable_sliding_window,
        "length": ("longrope" in rope or "dynamic" in rope) and model.max_model_len,
    }
    return {name: value for name, value in found.items() if value}


def fingerprint(model: Any, load: Any) -> str:
    """Of a checkpoint and its flags. Empty if unknown."""
    if load.load_format == "dummy":
        return ""
    settings = flags(model) | {"quantization": (model.quantization, model.quantization_config)}
    return weights.of_model(model.model, settings, model.revision, load.download_dir)


class Server:
    """This server, as its tickets describe it and as it judges those of others."""

    def __init__(self, vllm_config: Any, named_weights: str | None) -> None:
        self.names, self.peers = names(vllm_config), tuple[str, ...]()
        self.given_weights = named_weights
        model, found = vllm_config.model_config, named_weights
        if found is None:
            found = fingerprint(model, vllm_config.load_config)
        named = named_weights is None and model.served_model_name != model.model
        updated = bool(vllm_config.weight_transfer_config)  # which needs no reset
        self.whole = Origin(*self.names, weights=found, named=named, updated=updated)
        self.loras, self._network = Loras(vllm_config.lora_config), _network()

    def greeted(self, workers: Sequence[Greeting]) -> None:
        self.peers = tuple(worker.address for worker in workers)
        scales: dict[str, tuple[float, float]] = {}
        for name, (k, v) in (each for worker in workers for each in worker.scales.items()):
            others = scales.get(name, (k, v))  # a rank has the largest scale of its own heads
            scales[name] = max(k, others[0]), max(v, others[1])
        fp8 = scales and (str(current_platform.fp8_dtype()), sorted(scales.items()))
        local = any(address.names_loopback(address.split(peer)[0]) for peer in self.peers)
        self.whole = replace(
            self.whole,
            scales=hashed(fp8) if fp8 else "",
            network=self._network if local else "",
            twin=workers[0].twin,
        )

    def origin(self, request: Any) -> Origin:
        if (lora := request.lora_request) is None:
            return self.whole
        return replace(self.whole, lora=self.loras.look(lora))

    def reset(self, *, emptied: bool) -> None:
        """`emptied` is whether vLLM has cleared its prefix cache."""
        self.whole = replace(self.whole, updated=True)
        if emptied:
            self.loras.reset()

    def vouches(self, request: Any, ticket: Ticket) -> bool:
        """Whether an accepted ticket's KV is known to come from our checkpoint."""
        theirs = ticket.origin
        known = theirs and theirs.weights and not theirs.updated
        return bool(theirs and known and (theirs.lora or not request.lora_request))

    def objection(self, request: Any, ticket: Ticket) -> tuple[str, str] | None:
        """Why the ticket's KV is of no use here: a reason, and a sentence."""
        if (theirs := ticket.origin) is None:
            return None
        if theirs.network not in ("", self._network):
            return "loopback_ticket", (
                f"its ticket names {ticket.peers[0]} on another host: "
                "give the prefill server KVLINK_LISTEN=0.0.0.0:7600 and a secret"
            )
        ours = self.origin(request)
        for what in ("weights", "lora", "scales"):
            there, here = getattr(theirs, what), getattr(ours, what)
            if there and here and there != here:
                return f"other_{what}", f"prefill has the {what} {there}, and we have {here}"
        return None

    def names_for(self, ticket: Ticket) -> Names:
        """The prefill server's names, where they are known to mean what ours do.

        A fingerprint can miss a small edit, so two chosen names must be equal too.
        """
        if (theirs := ticket.origin) is None:
            return self.names
        (model, kv_dtype), known = self.names, self.whole.weights
        same = known and theirs.weights == known and not (theirs.named and self.whole.named)
        return Names(
            theirs.model if same else model,
            theirs.kv_dtype if {theirs.kv_dtype, kv_dtype} <= FP8 else kv_dtype,
        )


def _network() -> str:
    """Equal in processes that share a loopback interface."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashed((boot, os.readlink("/proc/self/ns/net")))


def hashed(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
