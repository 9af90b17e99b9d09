"""Times handovers of KV and loads from tiers: `python -m tokenyard.bench.kv_cache`."""
