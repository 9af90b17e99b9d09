"""Short constructors for the messages that workers and frontends send to the router."""

from tokenyard.protocol.model import ModelCard
from tokenyard.protocol.prompt import Prompt, block_hashes
from tokenyard.protocol.routing import Hello, Load, Occupancy, Rates, Route, WorkerInfo

BLOCK_SIZE = 16
CARD = ModelCard("weights", BLOCK_SIZE, vocab_size=50_000, max_model_len=16_384)
UNMEASURED = Rates()


def blocks_of(prompt, card=CARD):
    return block_hashes(Prompt(prompt), card)


def hello(worker, cached=(), *, model="smol", state="ready", role="both", card=CARD, pid=1, event_number=0, **figures):
    blocks = blocks_of(cached, card)
    card, blocks_address = (None, None) if state == "starting" else (card, "tcp://127.0.0.1:2")
    info = WorkerInfo(worker, model, "tcp://127.0.0.1:1", "localhost", pid, role, state, card, blocks_address)
    return Hello(info, Occupancy(blocks_total=10_000, **figures), blocks, event_number)


def load(worker, *, event_number=0, arrived=(), prefilling=(), rates=UNMEASURED, **occupancy):
    occupancy = Occupancy(blocks_total=10_000, **occupancy)
    return Load(worker, occupancy, event_number, list(arrived), list(prefilling), rates)


def route(attempt, prompt, cards=(CARD,), **options):
    return Route(attempt, "smol", len(prompt), {card.kv_key: blocks_of(prompt, card) for card in cards}, **options)
