"""Settings from outside the process: flags, over the environment, over a TOML file."""

import codecs
import difflib
import logging
import os
import tomllib
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from kvlink.errors import InvalidRequestError
from kvlink.settings import MIB, SIZES, Settings, listed, parse, size_in_bytes, suggestion

log = logging.getLogger(__name__)

_VERSION = 1
_CREDENTIAL = "kvlink-secret"
_SECRETS = ("secret", "secret_file")
_PATHS = ("secret_file", "tls_cert", "tls_key", "tls_ca", "store_path")
_TYPES = {field.name: field.type for field in msgspec.structs.fields(Settings)}
_TYPES["secret_file"] = str
_VARIABLES = {f"KVLINK_{key.upper()}": key for key in _TYPES}

Values = dict[str, Any]


def load(path: Path | None = None, **flags: object) -> Settings:
    """The settings of a command. `path` is its config file, and a flag that is None is unset."""
    path = path or (Path(named) if (named := os.environ.get("KVLINK_CONFIG")) else None)
    sources = [
        _credential(),
        _file(path) if path else {},
        _environment(),
        {
            key: _typed(key, value, f"--{key}".replace("_", "-"))
            for key, value in flags.items()
            if value is not None
        },
    ]
    values: Values = {}
    for found in sources:
        if "secret" in found:  # a `secret_file` below it has lost, and need not be readable
            values.pop("secret_file", None)
        values |= found
    if "secret_file" in values:
        values["secret"] = _secret(Path(values.pop("secret_file")))
    return parse(values)


def _credential() -> Values:
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    found = folder and os.path.lexists(Path(folder, _CREDENTIAL))
    return {"secret_file": f"{folder}/{_CREDENTIAL}"} if found else {}


def _file(path: Path) -> Values:
    try:
        table = tomllib.loads(_text(path, "the config file"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidRequestError(f"{path} is not valid TOML: {error}") from None
    version = table.pop("version", _VERSION)
    if str(version) != str(_VERSION):
        raise InvalidRequestError(
            f"{path} has version {version!r:.40}, and this kvlink reads only version {_VERSION}"
        )
    for key, value in table.items():
        if key not in _TYPES:
            raise InvalidRequestError(f"{path}: unknown setting {key!r:.80}: {_hint(key, value)}")
    found = {key: _typed(key, value, f"{path}: {key}") for key, value in table.items()}
    if all(key in found for key in _SECRETS):
        raise InvalidRequestError(f"{path} sets both secret and secret_file: keep one")
    for key in found.keys() & _PATHS:
        found[key] = path.parent / os.path.expanduser(found[key])
    return found


def _hint(key: str, value: object) -> str:
    if isinstance(value, dict):
        return "settings stand at the top of the file, under no [table]"
    return suggestion(key, [*_TYPES, "version"])


def _environment() -> Values:
    found: Values = {}
    for variable, text in os.environ.items():
        if key := _VARIABLES.get(variable):
            # Empty means unset, but a secret that failed to expand must not open the daemon.
            if text or key in _SECRETS:
                found[key] = _typed(key, text.rstrip("\r\n"), variable)
        elif variable.startswith("KVLINK_") and variable != "KVLINK_CONFIG":
            # Not an error: Kubernetes sets KVLINK_PORT and others for a service of that name.
            typed = variable.removeprefix("KVLINK_").lower()
            for close in difflib.get_close_matches(typed, [*_TYPES, "config"], 1, 0.8):
                log.warning("%r is ignored: did you mean KVLINK_%s?", variable, close.upper())
    if all(key in found for key in _SECRETS):
        raise InvalidRequestError("KVLINK_SECRET and KVLINK_SECRET_FILE are both set: keep one")
    return found


def _typed(key: str, value: object, source: str) -> Any:
    """One value as its field's type, checked here so that an error can say where it came from."""
    kind = _TYPES[key]
    if isinstance(value, str):
        if key in _SECRETS and not value.strip():
            raise InvalidRequestError(f"{source} is empty: give it a value, or leave it unset")
        if any(c == "\0" or "\ud800" <= c <= "\udfff" for c in value):
            raise InvalidRequestError(f"{source} is not UTF-8 text")
        if key in SIZES:
            value = size_in_bytes(source, value)
        elif get_origin(kind) is tuple:
            value = listed(value)
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        shown = "that" if key.endswith("secret") else f"{value!r:.80}"
        choices = get_args(kind) if get_origin(kind) is Literal else ()
        why = f"choose from {', '.join(choices)}" if choices else str(error).split(", got")[0]
        raise InvalidRequestError(f"{source} cannot be {shown}: {why.lower()}") from None


def _secret(path: Path) -> str:
    secret = _text(path, "the secret file").rstrip("\r\n")
    if not secret.strip():
        raise InvalidRequestError(f"the secret file {path} is empty")
    return secret


def _text(path: Path, what: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MIB + 1)
    except OSError as error:
        raise InvalidRequestError(f"cannot read {what} {path}: {error.strerror}") from None
    if len(data) > MIB:
        raise InvalidRequestError(f"{what} {path} is over 1 MiB")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidRequestError(f"{what} {path} is not UTF-8 text (line {line})") from None
