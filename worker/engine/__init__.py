"""The scheduler, and the loop that runs its steps on a runner. It imports no torch, and opens no socket."""
