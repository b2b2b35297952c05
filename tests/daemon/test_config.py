import os
from pathlib import Path

import pytest

from kvlink.daemon.config import load
from kvlink.errors import InvalidRequestError
from kvlink.settings import Settings


@pytest.fixture(autouse=True)
def env(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("KVLINK_", "CREDENTIALS_DIRECTORY")):
            monkeypatch.delenv(name)
    return lambda **values: [monkeypatch.setenv(k, str(v)) for k, v in values.items()]


@pytest.fixture
def write(tmp_path):
    def write(content, name="kvlink.toml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def refusal(*args, **flags):
    with pytest.raises(InvalidRequestError) as caught:
        load(*args, **flags)
    return str(caught.value)


def test_flags_beat_the_environment_which_beats_the_file(write, env):
    env(KVLINK_CONFIG=write('name = "file"\nrole = "decode"\nstripes = 3\nmax_links = 5'))
    env(KVLINK_NAME="environment", KVLINK_STRIPES=4, KVLINK_ROLE="")
    expected = Settings(name="flag", role="decode", stripes=4, max_links=5)
    assert load(name="flag", role=None) == expected
    assert load(write("", "other.toml")) == Settings(name="environment", stripes=4)


@pytest.mark.parametrize("field", Settings.__struct_fields__)
def test_every_setting_has_a_variable(env, field):
    default = getattr(Settings(), field)
    if isinstance(default, bool):
        value = not default
    elif isinstance(default, int | float):
        value = default + 1
    else:
        choices = {"role": "decode", "fabrics": "nixl", "log_format": "json", "log_level": "debug"}
        value = (choices | {"transport": "tcp"}).get(field, "127.0.0.1:7")
    env(**{f"KVLINK_{field.upper()}": value})
    needed = {"secret": "the first"} if field == "second_secret" else {}
    value = (value,) if isinstance(default, tuple) else value
    assert load(**needed) == Settings(**needed, **{field: value})


@pytest.mark.parametrize("field", Settings.__struct_fields__)
def test_every_setting_is_documented(field):
    assert f"`{field}`" in (Path(__file__).parents[2] / "docs/cli.md").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(write, encoding, newline):
    write(f" sésame {newline}".encode(encoding), "secret")
    lines = ["version = 1", 'name = "été"', 'secret_file = "secret"', 'stripes = "3"', ""]
    settings = load(write(newline.join(lines).encode(encoding)))
    assert settings == Settings(name="été", secret=" sésame ", stripes=3)


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ('lisen = "127.0.0.1:1"', "unknown setting 'lisen': did you mean 'listen'?"),
        ('secret-file = "x"', "did you mean 'secret_file'?"),
        ("Version = 1", "did you mean 'version'?"),
        ("zzz = 1", "settings are listen, "),
        ('[kvlink]\nname = "x"', "under no [table]"),
        ("version = 2\nnew_key = 1", "has version 2, and this kvlink reads only version 1"),
        ("version = true", "has version True"),
        ("stripes = 0", "stripes cannot be 0: expected `int` >= 1"),
        ("peer_timeout_s = nan", "peer_timeout_s cannot be nan"),
        ("listen = 7600", "listen cannot be 7600: expected `str"),
        ('role = "both"', "role cannot be 'both': choose from prefill, decode, mixed"),
        ("\nname = x", "line 2"),
        ("name = " + "[" * 5000, "is not valid TOML"),
        (b'\nname = "\xe9"', "is not UTF-8 text (line 2)"),
        ('secret_file = "a\\u0000"', "secret_file is not UTF-8 text"),
        ('secret = "a"\nsecret_file = "b"', "sets both secret and secret_file"),
        ("#" * (2 << 20), "is over 1 MiB"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_file_is_named_with_its_fault(write, content, why):
    path = write(content)
    assert why in refusal(path) and str(path) in refusal(path)


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    assert refusal(tmp_path) == f"cannot read the config file {tmp_path}: Is a directory"


@pytest.mark.parametrize(
    ("variables", "why"),
    [
        ({"KVLINK_MAX_LINKS": "many"}, "KVLINK_MAX_LINKS cannot be 'many': expected `int`"),
        ({"KVLINK_INSECURE": "no"}, "KVLINK_INSECURE cannot be 'no': expected `bool`"),
        ({"KVLINK_NAME": "\udcff"}, "KVLINK_NAME is not UTF-8 text"),
        ({"KVLINK_SECRET": ""}, "KVLINK_SECRET is empty"),
        ({"KVLINK_SECRET_FILE": ""}, "KVLINK_SECRET_FILE is empty"),
        ({"KVLINK_SECRET": "a", "KVLINK_SECRET_FILE": "b"}, "are both set"),
    ],
)
def test_a_bad_variable_is_named(env, variables, why):
    env(**variables)
    assert why in refusal()


def test_only_a_nearly_right_variable_draws_a_warning(env, caplog):
    env(KVLINK_LISTN="x", KVLINK_PORT="tcp://127.0.0.1:1", KVLINK_SERVICE_HOST="127.0.0.1")
    assert load() == Settings()
    assert caplog.messages == ["'KVLINK_LISTN' is ignored: did you mean KVLINK_LISTEN?"]


def test_the_secret_comes_from_the_highest_source_that_has_one(write, env, monkeypatch):
    env(CREDENTIALS_DIRECTORY=write("").parent)
    assert load().secret is None
    write("credential\n", "kvlink-secret")
    assert load().secret == "credential"
    assert load(write('secret = "inline"')).secret == "inline"
    env(KVLINK_SECRET_FILE=write("named\n", "named"))
    assert load(write('secret = "inline"')).secret == "named"
    monkeypatch.delenv("KVLINK_SECRET_FILE")
    env(KVLINK_SECRET="environment\n")
    assert load(write('secret_file = "absent"')).secret == "environment"


def test_a_bad_secret_is_refused_and_not_shown(write):
    config = write('secret_file = "secret"')
    assert f"cannot read the secret file {config.parent}/secret" in refusal(config)
    write("\r\n", "secret")
    assert "is empty" in refusal(config)
    write(b"\x80\x81", "secret")
    assert "is not UTF-8 text" in refusal(config)
    assert "8675309" not in refusal(write("secret = 8675309"))


def test_text_may_stand_for_numbers_and_booleans():
    found = load(stripes="3", insecure="true")
    assert (found.stripes, found.insecure) == (3, True)
