"""Gives SGLang the name of kvlink's transfer back end.

Every SGLang process loads this. It stands outside the package so that only a server that names
the back end imports kvlink.
"""

import sys
from typing import Any

NAME = "kvlink"


def register() -> None:
    try:
        from sglang.srt.arg_groups.choices import add_disagg_transfer_backend_choices
        from sglang.srt.disaggregation.utils import TransferBackend

        add_disagg_transfer_backend_choices([NAME])
        former = TransferBackend._missing_
    except (ImportError, AttributeError) as error:
        if _on_the_command_line():
            sys.exit(f"kvlink cannot add its back end to this release of SGLang: {error}")
        return

    def missing(_: type, value: object) -> Any:
        """An enum asks this about a value that it lacks, and hands an error on to its caller."""
        if value != NAME:
            return former(value)
        from kvlink.engines.sglang import hooks

        return hooks.install(NAME)

    TransferBackend._missing_ = classmethod(missing)
    if _on_the_command_line():
        from kvlink import IncompatibleError
        from kvlink.engines.sglang import releases

        try:
            releases.require_fit()
        except IncompatibleError as error:
            sys.exit(str(error))  # SGLang would log any other exception, and go on


def _on_the_command_line() -> bool:
    return f"--disaggregation-transfer-backend={NAME}=" in "=".join([*sys.argv, ""])
