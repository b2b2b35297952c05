from importlib import metadata

from packaging.requirements import Requirement


def requirements(package):
    parsed = map(Requirement, metadata.requires(package))
    return {each.name: each.specifier for each in parsed if not each.marker}


def test_kvlink_accepts_the_versions_that_vllm_asks_for():
    ours, theirs = requirements("kvlink"), requirements("vllm")
    assert "torch" in ours.keys() & theirs.keys()
    for name in ours.keys() & theirs.keys():
        pinned = [each.version for each in theirs[name] if each.operator == "=="]
        version = pinned[0] if pinned else metadata.version(name)
        assert version in ours[name] & theirs[name], name
