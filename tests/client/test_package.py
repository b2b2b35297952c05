import importlib.resources
import json

import kvlink

WITHOUT_TORCH = """
import json, sys, kvlink
with kvlink.start() as a, kvlink.start() as b:
    a.check(b.address), a.status(), kvlink.Region("k", [1, 2]), kvlink.Shard(2, 2)
print(json.dumps("torch" in sys.modules))
"""


def test_importing_and_linking_do_not_import_torch(fleet):
    assert fleet.python("-c", WITHOUT_TORCH).said() is False


def test_the_package_says_that_it_is_typed():
    assert importlib.resources.files(kvlink).joinpath("py.typed").is_file()


def test_every_error_is_exported():
    kinds = [kvlink.KVLinkError, *kvlink.KVLinkError.__subclasses__()]
    assert {kind.__name__ for kind in kinds} <= set(kvlink.__all__)


def test_status_is_plain_data(pair):
    src = pair.source()
    pair.move("pull", src, ([1],), pair.poisoned(), ([2],))
    lease = pair.p.publish("k", src.region([0]))
    for status in (pair.p.status(), pair.d.status()):
        assert json.loads(json.dumps(status, allow_nan=False)) == status
    lease.cancel()
