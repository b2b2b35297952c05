"""The connector's own options."""

from typing import Annotated, Any

import msgspec

from kvlink import address
from kvlink.engines.vllm.messages import Seconds
from kvlink.errors import InvalidRequestError
from kvlink.settings import listed


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    lease_s: Seconds = 30
    timeout_s: Seconds = 30
    weights: Annotated[str, msgspec.Meta(max_length=200)] | None = None  # None: their fingerprint
    split_kv: bool = False
    store: str | tuple[str, ...] = ()  # the first takes the saves
    prefill: Any = None  # vllm-ascend's recipes give each side's parallel sizes, which peers tell
    decode: Any = None

    @property
    def stores(self) -> list[str]:
        given = listed(self.store) if isinstance(self.store, str) else self.store
        return list(dict.fromkeys(map(address.canonical, given)))

    def __post_init__(self) -> None:
        try:
            self.stores  # noqa: B018
        except InvalidRequestError as error:
            raise ValueError(f"`store`: {error}") from None


def parse(extra_config: dict[str, Any]) -> Options:
    try:
        return msgspec.convert(extra_config, Options)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(
            f"kv_connector_extra_config: {error}. It takes lease_s, timeout_s, weights, "
            "split_kv and store; the daemon's settings come from the environment, as in "
            "KVLINK_LISTEN"
        ) from None
