"""A KerasHub Whisper learns from a folder of clips."""

import pytest

import keras_collators as kc
from tests.examples.conftest import example  # noqa: F401


@pytest.mark.slow
def test_the_whistles_are_learned(example, monkeypatch):  # noqa: F811
    common = example("common")
    train = common.train

    def audit_and_train(model, fit_format, batches, validation, args):
        tokenizer = validation.layers[0]
        report = kc.describe(validation, tokenizer, task=fit_format.task, training=False)
        assert not report.flags, report
        return train(model, fit_format, batches, validation, args)

    monkeypatch.setattr(common, "train", audit_and_train)
    options = "--steps 120 --seconds 0.5 --max-length 2 --num-layers 1 --no-xla"
    before, after = example("speech").main(options.split())["exact transcripts"]
    assert before < 0.3 and after > 0.9
