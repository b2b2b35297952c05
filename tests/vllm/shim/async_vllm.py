"""`python -m async_vllm serve` is `vllm serve` with async scheduling, as on a GPU.

vLLM's CPU platform turns that off. The processes that vLLM spawns import this module too.
"""

from vllm.platforms.cpu import CpuPlatform

_adjust = CpuPlatform.check_and_update_config


def adjust(vllm_config):
    _adjust(vllm_config)
    vllm_config.scheduler_config.async_scheduling = True


CpuPlatform.check_and_update_config = staticmethod(adjust)

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
