from pydoc_data.topics import topics

import pytest
import transformers


@pytest.fixture(scope="session", params=["right", "left"])
def tokenizer(request):
    name = "google-bert/bert-base-uncased"
    return transformers.AutoTokenizer.from_pretrained(name, padding_side=request.param)


@pytest.fixture(scope="session")
def examples(tokenizer):
    paragraphs = topics["specialnames"].split("\n\n")[:48]
    return [dict(tokenizer(text, truncation=True, max_length=90)) for text in paragraphs]
