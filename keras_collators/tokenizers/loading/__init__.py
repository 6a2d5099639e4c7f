"""Reading a tokenizer's files into a definition: the fields of a tokenizer.json."""
