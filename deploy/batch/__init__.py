"""`tokenyard run-batch`: answers the requests in an OpenAI batch file, and carries on after an interruption."""
