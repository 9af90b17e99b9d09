"""Between text and tokens: the tokenizer, chat templates, the detokenizer and stop strings."""
