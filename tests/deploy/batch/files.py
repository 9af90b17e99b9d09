"""Batch files for the tests to run, and their results."""

import json

from tests.frontend.site import MODEL


def completion(number, **fields):
    """A request whose prompt is one token, which shows its number."""
    body = {"model": MODEL, "prompt": [1000 + number], "max_tokens": 1, "seed": number} | fields
    return {"custom_id": f"r{number}", "method": "POST", "url": "/v1/completions", "body": body}


def write(path, requests):
    path.write_text("".join(f"{json.dumps(request)}\n" for request in requests))
    return path


def results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def custom_ids(lines):
    return [line["custom_id"] for line in lines]
