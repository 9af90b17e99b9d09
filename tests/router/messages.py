"""Short ways to write what workers and frontends tell the router."""

from tokenyard.protocol.blocks import hash_blocks, root_hash
from tokenyard.protocol.routing import Hello, Load, ModelCard, Occupancy, Route, WorkerInfo

BLOCK_SIZE = 16
CARD = ModelCard("weights", BLOCK_SIZE, vocab_size=50_000, max_model_len=16_384)


def blocks_of(prompt):
    return hash_blocks(root_hash(CARD.identity, ""), prompt, BLOCK_SIZE)


def hello(worker, cached=(), *, model="smol", state="ready", event_number=0, **occupancy):
    card = None if state == "starting" else CARD
    info = WorkerInfo(worker, model, "tcp://127.0.0.1:1", "localhost", pid=1, state=state, card=card)
    return Hello(info, Occupancy(blocks_total=10_000, **occupancy), blocks_of(cached), event_number)


def load(worker, *, event_number=0, arrived=(), prefilling=(), **occupancy):
    return Load(worker, Occupancy(blocks_total=10_000, **occupancy), event_number, list(arrived), list(prefilling))


def route(attempt, prompt, **options):
    return Route(attempt, "smol", len(prompt), blocks_of(prompt), **options)
