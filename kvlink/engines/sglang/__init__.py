"""SGLang's transfer back end, which it finds through kvlink_sglang.py. See docs/sglang.md."""
