"""Load tests: requests arrive on a schedule of their own, from one client or from many on a Ray cluster."""
