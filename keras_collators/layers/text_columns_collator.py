"""Several texts in one example, each padded at its own width."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features import structs, table
from keras_collators.features.batch import Batch
from keras_collators.features.roles import Declarations
from keras_collators.features.table import Role
from keras_collators.keys import ATTENTION_MASK, INPUT_IDS, LABELS
from keras_collators.layers.collator import Collator
from keras_collators.layers.options import CollatorOptions
from keras_collators.layers.padder import Padder
from keras_collators.ops import checks, compilation, padding, rows
from keras_collators.ops.rows import Feature

_OWNER = "TextColumnsCollator"


@keras.saving.register_keras_serializable(package="keras_collators")
class TextColumnsCollator(Collator):
    """Pads each of an example's texts, such as a query, a positive and negatives, on its own.

    Args:
        tokenizer: As for `PaddingCollator`, whose other arguments apply to every column.
        max_lengths: `max_length` for single columns, as `{"query": 32}`.
        num_texts: For a column of lists, a static number of texts. One with more is an error.

    Reads every `<column>_input_ids`, as a `Tokenizer` with `text_columns` gives them: `[batch,
    tokens]`, or `[batch, texts, tokens]`. Features such as `<column>_token_type_ids` go with their
    column. Adds `<column>_attention_mask`, and for lists `<column>_text_mask` `[batch, texts]`,
    which is 0 for a text that is only padding.

    >>> batch = {"query_input_ids": [[5], [6, 7]], "negatives_input_ids": [[[8], [9]], [[5]]]}
    >>> batch = kc.TextColumnsCollator(kc.TokenizerSpec(20, 0))(batch)
    >>> batch["query_input_ids"].numpy().tolist(), batch["negatives_text_mask"].numpy().tolist()
    ([[5, 0], [6, 7]], [[1, 1], [1, 0]])
    """

    ragged_rank = 2

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_lengths: Mapping[str, int] | None = None,
        num_texts: Mapping[str, int] | None = None,
        **kwargs: Unpack[CollatorOptions],
    ) -> None:
        max_lengths = _by_column("max_lengths", max_lengths)
        if max_lengths and kwargs.get("padding") == "max_length" and not kwargs.get("max_length"):
            kwargs["max_length"] = max(max_lengths.values())
        super().__init__(tokenizer, **kwargs)
        self.max_lengths, self.num_texts = max_lengths, _by_column("num_texts", num_texts)

    def _collate(
        self,
        features: Mapping[str, Feature],
        paths: structs.Paths,
        seed: tf.Tensor | None,
        declared: Declarations,
    ) -> Batch:
        reader, rest = self._padder(paths, declared.features).reader, dict(features)
        known: dict[str, Role] = {**dict.fromkeys(self.pad_values, "token"), **reader.declared}
        columns = {}
        for prefix in self._prefixes(features):
            names = [
                name for name in rest if self._goes_with(prefix, name, features, reader.declared)
            ]
            columns[prefix] = self._pad_column(prefix, {n: rest.pop(n) for n in names}, known)
        batch = reader.with_roles(rest)
        batch.update({name: reader.dense(name, feature) for name, feature in rest.items()})
        if key := table.label_key(batch):
            batch.put(LABELS, batch.take(key), reader.declared.get(key, "example"))
        for prefix, column in columns.items():
            for name, feature in column.items():
                batch.put(prefix + name, feature, column.roles[name])
        return batch

    def _prefixes(self, features: Mapping[str, Feature]) -> list[str]:
        """Longest first, so that `query_title_` takes its features before `query_`."""
        names = [n for n in features if n == INPUT_IDS or n.endswith("_input_ids")]
        prefixes = [name.removesuffix(INPUT_IDS) for name in names]
        unknown = [c for c in (*self.max_lengths, *self.num_texts) if f"{c}_" not in prefixes]
        if unknown or not prefixes:
            raise ValueError(
                f"{_OWNER} needs `{(unknown or ['<column>'])[0]}_input_ids`, and this batch has "
                f"only {sorted(features)}. Give the Tokenizer `text_columns`."
            )
        return sorted(prefixes, key=len, reverse=True)

    def _goes_with(
        self, prefix: str, name: str, features: Mapping[str, Feature], declared: Mapping[str, Role]
    ) -> bool:
        own = name.removeprefix(prefix)
        if not name.startswith(prefix):
            return False
        if name in declared or (not prefix and own in table.LABEL_KEYS):
            return declared.get(name) in ("token", "position")
        role = table.KEYS[own].role if own in table.KEYS else None
        if own == "text_mask" or role == "position":
            return True
        # One of no declared role goes along, to be checked against the column's tokens.
        deep = features[name].shape.rank >= features[prefix + INPUT_IDS].shape.rank
        return deep and (name in self.pad_values or role in ("token", None))

    def _pad_column(
        self, prefix: str, features: Mapping[str, Feature], declared: Mapping[str, Role]
    ) -> Batch:
        """The column's features under their names without the prefix."""
        own = {name.removeprefix(prefix): feature for name, feature in features.items()}
        padder, column = self._column_padder(prefix, features, declared), prefix.removesuffix("_")
        ids, given_mask = own[INPUT_IDS], own.pop("text_mask", None)
        if ids.shape.rank != 3 and column not in self.num_texts:
            return self._collation(padder).run(own, {}, None)

        texts = rows.as_ragged(padder.reader.ids(own, INPUT_IDS, rank=3))
        counts = rows.lengths(texts)
        for name, feature in own.items():
            found = rows.lengths(rows.as_ragged(feature))
            message = f"{_OWNER}: `{prefix}{name}` has {{}} texts, and their ids {{}}."
            checks.require(tf.reduce_all(tf.equal(found, counts)), message, found, counts)
        flat = {name: rows.as_ragged(feature).values for name, feature in own.items()}
        padded = self._collation(padder).run(flat, {}, None)
        count = self._count(column, rows.longest(ids) if ids.shape[1] is None else ids.shape[1])
        filled = tf.minimum(tf.reduce_sum(padded[ATTENTION_MASK], axis=1), 1)
        padded.put("text_mask", tf.ones_like(filled) if texts is ids else filled, "token")
        if given_mask is not None:
            padded["text_mask"] = rows.as_ragged(given_mask).values
        for name, value in padded.items():
            fill = padder.reader.fill(name, value)
            padded[name] = padding.pad_right(texts.with_values(value), count, fill)
        return padded

    def _count(self, column: str, most: rows.Size) -> rows.Size:
        if column not in self.num_texts:
            if compilation.in_xla() and not isinstance(most, int):
                raise ValueError(
                    f"{_OWNER} has no static shape to compile. Give it `num_texts` for `{column}`."
                )
            return most
        count = self.num_texts[column]
        message = f"{_OWNER} has num_texts={count} for `{column}`, and an example has {{}}."
        checks.require(most <= count, message + " Raise it.", most)
        return count

    def _column_padder(
        self, prefix: str, features: Mapping[str, Feature], declared: Mapping[str, Role]
    ) -> Padder:
        """One that knows the column's features by their names without the prefix."""

        def own(settings: Mapping[str, Any]) -> dict[str, Any]:
            return {n.removeprefix(prefix): v for n, v in settings.items() if n in features}

        padder = self._padder()
        reader = dataclasses.replace(
            padder.reader,
            owner=f"{_OWNER}, in `{prefix}input_ids`",
            declared=own(declared),
            pad_values={**padder.reader.pad_values, **own(self.pad_values)},
        )
        limit = self.max_lengths.get(prefix.removesuffix("_"), self.max_length)
        layout = dataclasses.replace(padder.layout, max_length=limit)
        rearranges = padder.rearranges or bool(limit)
        return dataclasses.replace(padder, reader=reader, layout=layout, rearranges=rearranges)


def _by_column(name: str, values: Mapping[str, int] | None) -> dict[str, int]:
    check = Arguments(_OWNER)
    given = check.instance(name, values, Mapping | None, "a dict from columns to numbers") or {}
    return {check.instance(name, c, str, "names"): check.integer(name, given[c]) for c in given}
