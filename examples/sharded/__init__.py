"""A really sharded model whose prefill and decode ranks hand over KV with kvlink."""
