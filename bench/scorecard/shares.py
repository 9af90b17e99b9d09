"""How near a rate comes to the machine's limits, counting only the work that any engine would have to do."""

from msgspec import Struct

from ..workloads import WORKLOADS, Group


class ModelShape(Struct, frozen=True):
    """The sizes of a model like Llama or Mixtral, from its config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    num_local_experts: int = 0
    num_experts_per_tok: int = 1

    @property
    def layer_weights(self) -> int:
        """The layers' weights that one token is multiplied by. Of the experts, only its own and their router count."""
        kv_size = self.hidden_size // self.num_attention_heads * self.num_key_value_heads
        feed_forward = 3 * self.intermediate_size * self.num_experts_per_tok + self.num_local_experts
        widths = 2 * self.hidden_size + 2 * kv_size + feed_forward
        return self.num_hidden_layers * self.hidden_size * widths

    @property
    def head_weights(self) -> int:
        return self.vocab_size * self.hidden_size

    def flops(self, start: int, end: int) -> int:
        """The arithmetic to take the tokens from `start` to `end` through the layers, attention included."""
        attended = sum(range(start + 1, end + 1))
        return 2 * (end - start) * self.layer_weights + 4 * self.num_hidden_layers * self.hidden_size * attended


def is_bound_by_memory(workload: str) -> bool:
    """Whether a workload has one client, whose every token reads all the weights. A batch is bound by arithmetic."""
    return WORKLOADS[workload][0].clients == 1


def bytes_per_token(shape: ModelShape, weight_bytes: float) -> float:
    return (shape.layer_weights + shape.head_weights) * weight_bytes


def flops_per_token(shape: ModelShape, workload: str) -> float:
    """A workload's arithmetic for each output token, prompts included. A shared prefix counts once."""
    [group] = WORKLOADS[workload]
    assert isinstance(group, Group) and group.requests
    end = group.prefix_tokens + group.prompt_tokens + group.output_tokens - 1  # the last token is not fed back
    each = shape.flops(group.prefix_tokens, end) + 2 * group.output_tokens * shape.head_weights
    total = group.prefixes * shape.flops(0, group.prefix_tokens) + group.requests * each
    return total / (group.requests * group.output_tokens)
