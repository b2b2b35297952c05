"""The manifests in examples/kubernetes. No cluster runs them here."""

from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from vllm.config import KVTransferConfig
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvlink.settings import Settings


@pytest.mark.parametrize(("pool", "role"), [("prefill", "kv_producer"), ("decode", "kv_consumer")])
def test_a_pool_fits_the_schema_and_vllms_flags_and_our_settings(pool, role):
    manifests = list(yaml.safe_load_all(Path(f"examples/kubernetes/{pool}.yaml").read_text()))
    for manifest in manifests:
        kubernetes_validate.validate(manifest, "1.35", strict=True)
    (container,) = manifests[0]["spec"]["template"]["spec"]["containers"]
    flags = make_arg_parser(FlexibleArgumentParser()).parse_args(container["args"])
    assert isinstance(flags.kv_transfer_config, KVTransferConfig)
    assert flags.kv_transfer_config.kv_role == role
    ours = {each["name"] for each in container["env"]} - {"VLLM_HOST_IP"}
    assert ours <= {f"KVLINK_{name.upper()}" for name in Settings.__struct_fields__}
