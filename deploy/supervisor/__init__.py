"""The supervisor: has Ray place the workers, and replaces those that end. No request or token passes through it."""
