"""Counts this machine's GPUs, without starting Ray or CUDA."""

from itertools import takewhile


def count_gpus() -> int:
    """The number of GPUs that Ray can hand out and CUDA can then open."""
    from ray._private.accelerators.nvidia_gpu import NvidiaGPUAcceleratorManager as Nvidia

    installed = Nvidia.get_current_node_num_accelerators()
    visible = Nvidia.get_current_process_visible_accelerator_ids()
    if visible is None:
        return installed
    # Ray takes the customary CUDA_VISIBLE_DEVICES=-1 for a GPU. CUDA stops reading at such an entry.
    return min(installed, len(list(takewhile(lambda entry: entry and not entry.startswith("-"), visible))))
