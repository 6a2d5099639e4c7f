"""Copies the pieces that a plan names into rows, with the features that `pack` gives."""

from collections.abc import Collection

import tensorflow as tf

from keras_collators import keys
from keras_collators.arguments import Arguments
from keras_collators.data.store import shuffling
from keras_collators.data.store.arrays import owners, run_of, spans
from keras_collators.data.store.best_fit_plan import BestFitPlan
from keras_collators.data.store.plans import Plan, RowPieces
from keras_collators.data.store.views import StoreView
from keras_collators.data.store.wrap_plan import WrapPlan
from keras_collators.features import table
from keras_collators.ops import labels, prompts

# Against the cells that are read at once, an image counts as this many.
_CELLS_OF_AN_IMAGE = 2**14


class PackedRows:
    """One store's rows of `max_length` tokens.

    Attributes:
        slots: The images that a row has room for. 0 if the store has none.
        cells: A measure of a row's size.
    """

    def __init__(
        self,
        view: StoreView,
        names: Collection[str],
        max_length: int,
        strategy: str,
        overlong: str,
        max_images: int | None,
    ) -> None:
        check, self._contents = Arguments("packed"), view.contents
        self._width = check.integer("max_length", max_length)
        check.choice("strategy", strategy, ("best_fit", "wrap"))
        check.choice("overlong", overlong, ("split", "truncate", "drop", "error"))
        self._names = sorted({*names} - ({keys.IMAGES} if self._contents.image_spans else set()))
        self._refuse_unpackable()
        longest = view.lengths[:, 0].max(initial=0)
        if overlong == "error" and longest > max_length:
            raise ValueError(
                f"packed has max_length={max_length}, and a document has {longest} tokens. Raise "
                'it, or set `overlong` to "split", "truncate" or "drop".'
            )
        self.plan: Plan
        self.slots, max_images = 0, check.optional("max_images", max_images)
        if strategy == "best_fit":
            self.plan = plan = BestFitPlan(view, self._width, overlong, max_images)
            if self._contents.image_spans:
                self.slots = max_images or max(plan.most_images, 1)
        elif self._contents.image_spans:
            raise ValueError(
                'packed: strategy="wrap" cuts at the end of each row, which may be inside an '
                'image. Use "best_fit".'
            )
        else:
            self.plan = WrapPlan(view, self._width, overlong)
        self.cells = self._width + self.slots * _CELLS_OF_AN_IMAGE
        if not self.plan.num_rows:
            raise ValueError(
                f"packed: with max_length={max_length} and overlong={overlong!r}, no token of "
                f"'{self._contents.path}' is left."
            )
        facts = self._contents.facts.get("tokenizer", {})
        pads = [facts.get("pad_token_id"), facts.get("eos_token_id"), 0]
        self.pad_id: int = next(pad for pad in pads if pad is not None)

    def read(self, places: tf.Tensor, epoch_keys: tf.Tensor | None) -> dict[str, tf.Tensor]:
        """The row at each place of the epoch with that key. Past the epoch's end it is empty."""
        height = places.shape[0] or tf.size(places)
        rows = tf.where(places < self.plan.num_rows)[:, 0]
        places = tf.gather(places, rows)
        if epoch_keys is not None:
            epoch_keys = tf.gather(epoch_keys, rows)
            places = shuffling.permuted(places, self.plan.num_rows, epoch_keys)
        pieces = self.plan.pieces(places, epoch_keys)
        return self._filled(pieces._replace(row=tf.gather(rows, pieces.row)), height)

    def _filled(self, pieces: RowPieces, height: int | tf.Tensor) -> dict[str, tf.Tensor]:
        """A row's padding is one more piece, so that each feature is one range or one gather.

        pieces   a a a b b | c c
        numbers  1 1 1 2 2 | 1 1 0 0 0
        places   0 1 2 0 1 | 0 1 0 1 2
        """
        rows = tf.range(tf.cast(height, tf.int64))
        ends = run_of(pieces.row, rows) + 1
        used = tf.math.unsorted_segment_sum(pieces.length, pieces.row, height)
        counter = tf.range(tf.size(pieces.row, tf.int64))
        number = counter - run_of(pieces.row, pieces.row - 1)
        zeros = tf.zeros_like(rows)
        fields = tf.dynamic_stitch(
            [tf.cast(counter + pieces.row, tf.int32), tf.cast(ends + rows, tf.int32)],
            [
                tf.stack([pieces.length, number, pieces.context, pieces.source, pieces.example], 1),
                tf.stack([self._width - used, zeros, zeros, zeros, zeros], 1),
            ],
        )
        long_length, _, _, source, example = tf.unstack(fields, 5, 1)
        length, number, context, _, _ = tf.unstack(tf.cast(fields, tf.int32), 5, 1)

        def grid(values: tf.Tensor) -> tf.Tensor:
            return tf.reshape(values, [height, self._width])

        def count_from(firsts: tf.Tensor) -> tf.Tensor:
            return grid(spans(firsts, firsts + length).values)

        cells = spans(source, source + long_length)
        index, size = grid(cells.values), len(self._contents.features[keys.INPUT_IDS].values)
        if size < self._width:  # Padding reads from the store's start.
            index = tf.minimum(index, size - 1)
        places = count_from(tf.zeros_like(length))
        numbers = count_from(number) - places
        real = numbers > 0
        batch, pads = {}, table.pad_values(self.pad_id)
        for name in self._names:
            feature, wanted = self._contents.features[name], real
            own = index if feature.offsets else grid(tf.gather(example, owners(cells)))
            if name in prompts.MARK_KEYS:
                wanted &= count_from(-context) >= 0
            values = tf.cast(feature.values.take(own), feature.dtype)
            batch[name] = labels.only(wanted, values, pads.get(name, 0))
        mask = tf.cast(real, tf.int32)
        positions = places * mask
        batch[keys.LABELS] = labels.causal(batch, positions > 0)
        marks = {
            keys.ATTENTION_MASK: mask,
            keys.DOCUMENT_IDS: numbers,
            keys.POSITION_IDS: positions,
        }
        return batch | marks | ({keys.IMAGES: self._images(pieces, height)} if self.slots else {})

    def _images(self, pieces: RowPieces, height: int | tf.Tensor) -> tf.Tensor:
        """`[rows, slots]` files. A free slot has an empty string."""
        assert self._contents.image_spans is not None
        starts, stored = (
            self._contents.image_spans[0].tensor(),
            self._contents.features[keys.IMAGES],
        )
        edges = pieces.source, pieces.source + pieces.length
        numbers = spans(*(run_of(starts, edge - 1) + 1 for edge in edges))
        row = tf.gather(pieces.row, owners(numbers))
        slot = tf.range(tf.size(row, tf.int64)) - run_of(row, row - 1) - 1
        files = stored._replace(offsets=stored.offsets[1:]).take(numbers.values)
        found = tf.strings.unsorted_segment_join(
            files, row * self.slots + slot, height * self.slots
        )
        return tf.reshape(found, [height, self.slots])

    def _refuse_unpackable(self) -> None:
        if keys.INPUT_IDS not in self._contents.aligned:
            raise ValueError(
                f"packed needs one text for each example, and this store has {self._contents.ids}. "
                "Give store.examples(...) to kc.data.collate, for pairs with a PreferenceCollator."
            )
        if keys.HEADER_LENGTH in self._names:
            raise ValueError(
                "packed would teach every reply of this store, and its `label` says which are bad. "
                "Give store.examples(...) to an UnpairedPreferenceCollator, for KTO. To train on "
                "the good ones, prepare only those, and pack store.without('label')."
            )
        for name in self._names:
            is_weight = name == keys.LOSS_WEIGHTS
            if is_weight and not self._contents.features[name].offsets:
                continue
            if name not in self._contents.aligned or not (
                is_weight or table.fixed_role(name) == "token"
            ):
                raise ValueError(
                    f"packed: {name!r} belongs to an example, and a row holds several. To train on "
                    f"every example whatever that says, pack store.without({name!r}). To keep it, "
                    "give store.examples(...) to kc.data.collate."
                )
