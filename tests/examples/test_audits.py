"""`kc.describe` finds nothing wrong with what the examples train and validate on."""

import pytest
import tensorflow as tf

import keras_collators as kc

pytestmark = pytest.mark.slow
SMALL = ["--num-layers", "1"]


class Built(Exception):
    """Stops an example where it would train, and carries the reports."""


@pytest.fixture
def audit(example, monkeypatch):
    """Runs an example up to its training, with FitFormat left out, and audits its datasets."""
    common, seen = example("common"), {}
    load_tokenizer, for_model = common.load_tokenizer, kc.FitFormat.for_model

    def remember_tokenizer(*args, **options):
        return seen.setdefault("tokenizer", load_tokenizer(*args, **options))

    def no_format(*args, **options):
        seen["task"] = for_model(*args, **options).task
        return tf.autograph.experimental.do_not_convert(lambda batch: batch)

    def stop(model, batches, validation, *args, **options):
        options = {"tokenizer": seen["tokenizer"], "task": seen["task"], "max_batches": 20}
        raise Built(
            kc.describe(batches, **options), kc.describe(validation, training=False, **options)
        )

    def stop_at_the_reference(pairs, model):
        """DPO has no `common.train`. It scores its training pairs, and then the others."""
        seen["task"] = "preference"
        if seen.setdefault("pairs", pairs) is not pairs:
            stop(model, seen["pairs"], pairs)

    monkeypatch.setattr(kc, "add_reference_log_probs", stop_at_the_reference)
    monkeypatch.setattr(common, "load_tokenizer", remember_tokenizer)
    monkeypatch.setattr(common, "train", stop)
    monkeypatch.setattr(kc.FitFormat, "for_model", no_format)

    def run(name, *arguments):
        module = example(name)
        for measure in ("entity_f1", "score", "tokens_per_second"):
            monkeypatch.setattr(module, measure, lambda *_: 0, raising=False)
        with pytest.raises(Built) as built:
            module.main([*SMALL, *arguments])
        return built.value.args

    return run


@pytest.mark.parametrize(
    "name",
    [
        "masked_lm",
        "instruction_tuning",
        "seq2seq",
        "text_classification",
        "token_classification",
        "multiple_choice",
        "question_answering",
        "chat_tuning",
        "dpo",
    ],
)
def test_no_flag_is_raised(audit, name):
    for report in audit(name):
        assert report.targets_per_row.sum() > 0
        assert not report.flags, report
