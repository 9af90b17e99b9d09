"""The parts that native models are made of. Each loads this rank's share of its tensors as it is constructed."""
