"""The names of KV in a store: a tag for the server, and a prefix for each request."""

import copy
import logging
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import kvlink
from kvlink.engines.vllm import identity
from kvlink.engines.vllm.groups import Groups
from kvlink.engines.vllm.messages import Label, Names
from kvlink.types import MAX_EXTRAS, MAX_PREFIX_TOKENS

log = logging.getLogger("vllm.kvlink")

# Of media. Any other name is a client's, and may be reused.
_HASHED = re.compile(r"^(?!.*uuid:).*[0-9a-f]{64}$", re.DOTALL)


def obstacle(
    vllm_config: Any, server: identity.Server, groups: Groups, labels: Sequence[Label]
) -> str | None:
    """Why this server cannot use a store."""
    if groups.recurrent:
        return "its model has recurrent state"
    if not vllm_config.model_config.is_prefix_caching_supported:
        return "vLLM cannot reuse its model's prefixes"
    if not all(label.joinable for label in labels):
        return "the pages of its attention backend cannot be joined across TP ranks"
    if not server.whole.weights or _draft(vllm_config, server) == "":
        return "its weights have no fingerprint: name them with the option `weights`"
    return None


def _draft(vllm_config: Any, server: identity.Server) -> str | None:
    """The fingerprint of a draft model, whose layers are in the cache too."""
    speculative = vllm_config.speculative_config
    draft = speculative and speculative.draft_model_config
    if draft is None or draft.model == vllm_config.model_config.model:
        return None
    return identity.fingerprint(draft, vllm_config.load_config) or server.given_weights or ""


@dataclass(frozen=True)
class Name:
    """All but the tokens that a request's KV depends on."""

    request: Any
    names: Names
    labels: Sequence[Label]
    salt: str
    extras: dict[int, str]
    lookahead: int

    @property
    def known_tokens(self) -> int:
        """How many of its tokens can be named yet."""
        return min(max(0, int(self.request.num_tokens) - self.lookahead), MAX_PREFIX_TOKENS)

    def prefixes(self, tokens: int) -> list[kvlink.Prefix]:
        """One for each kind of layer.

        A draft model's KV depends on the next few tokens. So each place has the token that lies
        so far ahead of it, and the first few are in the salt.
        """
        ids = self.request.all_token_ids[self.lookahead : self.lookahead + tokens]
        untagged = kvlink.Prefix(ids, tag="?", salt=self.salt, extras=self.extras)
        prefixes = [copy.copy(untagged) for _ in self.labels]
        for prefix, label in zip(prefixes, self.labels, strict=True):
            prefix._tag = label.tag(self.names)
        return prefixes


class Naming:
    def __init__(self, vllm_config: Any, server: identity.Server, labels: Sequence[Label]) -> None:
        model, whole = vllm_config.model_config, server.whole
        self._server, self._labels = server, labels
        self._lookahead: int = vllm_config.num_prefill_lookahead_tokens
        kv_dtype = "fp8" if whole.kv_dtype in identity.FP8 else whole.kv_dtype
        media = model.multimodal_config
        digest = identity.hashed((
            whole.weights, str(model.dtype), kv_dtype, whole.scales,
            _draft(vllm_config, server), self._lookahead,
            media and (media.mm_processor_kwargs, media.video_pruning_rate),
            server.given_weights and (model.hf_text_config.to_diff_dict().get("rope_parameters"),
                                      identity.flags(model)),
            [label.page_tokens for label in labels],
        ))  # fmt: skip
        named = f"{whole.model} {digest}" if whole.named else digest
        self._shared = self._names = Names(named, kv_dtype)
        self._saving = True
        if whole.updated:
            self.reset(emptied=True)

    def reset(self, *, emptied: bool) -> None:
        """vLLM does not say which weights come next, so from now on we share KV with nobody."""
        self._names = self._shared._replace(model=f"{self._shared.model}+{secrets.token_hex(8)}")
        self._saving = emptied

    def doubt(self) -> None:
        """KV that may be from other weights is entering vLLM's prefix cache."""
        if self._saving and self._names == self._shared:
            self._saving = False
            log.warning(
                "kvlink saves nothing more in the store, since it has taken KV from a prefill "
                "server whose weights it cannot check"
            )

    def name(self, request: Any) -> Name | None:
        """None if its KV depends on something that has no name."""
        media, lookahead = request.mm_features, self._lookahead
        if not identity.can_hand_over(request) or request.resumable or len(media) > MAX_EXTRAS:
            return None
        if not all(_HASHED.search(feature.identifier) for feature in media):
            return None
        weights = self._server.origin(request).lora
        if (lora := request.lora_request) and not (weights and self._server.loras.is_sure(lora)):
            return None
        extras: dict[int, str] = {}
        for feature in media:
            place = feature.mm_position
            at, said = max(0, place.offset - lookahead), (feature.identifier, place.offset)
            extras[at] = extras.get(at, "") + repr(said)
        salt = repr((request.cache_salt, weights, request.all_token_ids[:lookahead]))
        return Name(request, self._names, self._labels, salt, extras, lookahead)

    def is_sure(self, name: Name) -> bool:
        """Whether the request's KV is what its name says, and so may be saved."""
        lora = name.request.lora_request
        return self._saving and (lora is None or self._server.loras.is_sure(lora))
