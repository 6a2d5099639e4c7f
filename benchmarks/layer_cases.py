"""Each collator through `kc.data.collate`, from ragged batches in memory."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import grain
import numpy as np
import tensorflow as tf
import transformers

import keras_collators as kc
from benchmarks import graph_peers
from benchmarks.harness import Case, Options
from benchmarks.workload import Example, Shape, Workload, hugging_face_tokenizer, shapes

TRANSFORMERS = "transformers"
# Square outputs past this many cells a batch would not leave room for prefetching.
_MOST_SQUARE_CELLS = 2**25


@dataclasses.dataclass
class Bench:
    """What a case's builder gets, and its checks that contenders do the same work."""

    options: Options
    shape: Shape
    tokenizer: Any
    spec: kc.TokenizerSpec

    def workload(self, make: Callable[..., Example] | None = None, cost: int = 1) -> Workload:
        return Workload(self.options, self.shape, make or (lambda row, _: {"input_ids": row}), cost)

    def layer(self, kind: type, **options: Any) -> Any:
        return kind(self.spec, **self.shape.options, **options)

    def python_peer(self, name: str, **options: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):
            return getattr(transformers, name)(self.tokenizer, return_tensors="np", **options)

    def lm_peer(self, **options: Any) -> Any:
        """This class has no `max_length`, but a multiple of the width comes to the same."""
        multiple = self.shape.width if self.shape.is_fixed else None
        return self.python_peer(
            "DataCollatorForLanguageModeling", pad_to_multiple_of=multiple, **options
        )

    def with_special_mask(self, example: Example) -> Example:
        """Spares Hugging Face's collator its slowest step, as its docs advise."""
        special = set(self.spec.special_token_ids)
        return {**example, "special_tokens_mask": [int(i in special) for i in example["input_ids"]]}

    @property
    def fits_squares(self) -> bool:
        return self.shape.batch_size * self.shape.width**2 <= _MOST_SQUARE_CELLS


def check_equal(ours: dict[str, Any], theirs: Any) -> None:
    for name, value in dict(theirs).items():
        np.testing.assert_array_equal(ours[name], value, err_msg=name)


def check_masked(padded: Any, *outputs: Any, rate: float = 0.135) -> None:
    """All give the same shape, and change about the same share of tokens."""
    ids, tokens = np.asarray(padded["input_ids"]), np.sum(padded["attention_mask"])
    for output in outputs:
        changed = np.sum(np.asarray(output["input_ids"]) != ids) / tokens
        np.testing.assert_allclose(changed, rate, atol=0.03 + 2 / tokens**0.5)


def deterministic(work: Workload, layer: Any, peer: Any, floor: Any) -> dict[str, Any]:
    check_equal(layer(work.batches[0]), peer(work.batches[0]))
    return {
        "ours": work.collated(layer),
        "peers": {TRANSFORMERS: work.looped(peer)},
        "floor": work.mapped(floor),
        "at_least": {TRANSFORMERS: 8},
        "at_most_floor": 1.3,
    }


def padding(bench: Bench) -> dict[str, Any]:
    work, layer, shape = bench.workload(), bench.layer(kc.PaddingCollator), bench.shape
    peer = bench.python_peer("DataCollatorWithPadding", **shape.options)
    case = deterministic(work, layer, peer, graph_peers.floor(shape, "input_ids"))
    in_graph = {"tensorflow-text": graph_peers.text_padding(shape, bench.spec)}
    if shape.is_fixed:
        in_graph["KerasHub"] = graph_peers.keras_hub_padding(shape, bench.spec)
    for name, collate in in_graph.items():
        check_equal(layer(work.batches[0]), next(iter(work.dataset.map(collate))))
        case["peers"][name] = work.mapped(collate)
    return case


def causal_lm(bench: Bench) -> dict[str, Any]:
    floor = graph_peers.floor(bench.shape, "input_ids", "input_ids")
    layer = bench.layer(kc.CausalLMCollator)
    return deterministic(bench.workload(), layer, bench.lm_peer(mlm=False), floor)


def token_labels(bench: Bench) -> dict[str, Any]:
    work = bench.workload(lambda row, _: {"input_ids": row, "labels": [i % 9 for i in row]})
    peer = bench.python_peer("DataCollatorForTokenClassification", **bench.shape.options)
    floor = graph_peers.floor(bench.shape, "input_ids", "labels")
    return deterministic(work, bench.layer(kc.TokenClassificationCollator), peer, floor)


def seq2seq(bench: Bench) -> dict[str, Any]:
    work = bench.workload(lambda row, following: {"input_ids": row, "labels": following})
    peer = bench.python_peer("DataCollatorForSeq2Seq", **bench.shape.options)
    floor = graph_peers.floor(bench.shape, "input_ids", "labels")
    return deterministic(work, bench.layer(kc.Seq2SeqCollator), peer, floor)


def masked_lm(bench: Bench) -> dict[str, Any]:
    work, layer, shape = bench.workload(), bench.layer(kc.MaskedLMCollator), bench.shape
    in_graph = {"tensorflow-text": graph_peers.text_masking(shape, bench.spec)}
    if shape.is_fixed:
        in_graph["KerasHub"] = graph_peers.keras_hub_masking(shape, bench.spec)
    first, peer = work.batches[0], bench.lm_peer()
    theirs = [next(iter(work.dataset.map(collate))) for collate in in_graph.values()]
    check_masked(bench.layer(kc.PaddingCollator)(first), layer(first), peer(first), *theirs)
    return {
        "ours": work.collated(layer),
        "peers": {
            TRANSFORMERS: work.looped(peer, bench.with_special_mask),
            **{name: work.mapped(collate, slow=True) for name, collate in in_graph.items()},
        },
        "floor": work.mapped(graph_peers.floor(shape, "input_ids", "input_ids")),
        "at_least": {TRANSFORMERS: 25, "KerasHub": 6, "tensorflow-text": 6},
        "at_most_floor": 1.25,
    }


def whole_word_masked_lm(bench: Bench) -> dict[str, Any]:
    work, layer = bench.workload(), bench.layer(kc.MaskedLMCollator, whole_word_mask=True)
    continuing, width, peers = set(bench.spec.continuation_ids), bench.shape.width, {}

    def with_offsets(example: Example) -> Example:
        """Its words are runs of touching offsets, and it can't pad those itself."""
        ids = example["input_ids"]
        ids = ids + [bench.spec.pad_token_id] * (width - len(ids))
        offsets = [(2 * place - (i in continuing), 2 * place + 1) for place, i in enumerate(ids)]
        return bench.with_special_mask({"input_ids": ids, "offset_mapping": offsets})

    if bench.fits_squares and bench.shape.is_fixed:
        peer = bench.lm_peer(whole_word_mask=True, mask_replace_prob=1, random_replace_prob=0)
        first = work.batches[0]
        theirs = peer([with_offsets(example) for example in first])
        check_masked(bench.layer(kc.PaddingCollator)(first), layer(first), theirs)
        peers["transformers, whole words"] = work.looped(peer, with_offsets)
    peers["transformers, single tokens"] = work.looped(bench.lm_peer(), bench.with_special_mask)
    return {
        "ours": work.collated(layer),
        "peers": peers,
        "floor": work.mapped(graph_peers.floor(bench.shape, "input_ids", "input_ids")),
        "at_least": dict.fromkeys(peers, 15),
        "at_most_floor": 2.5,
    }


def flattening(bench: Bench) -> dict[str, Any] | None:
    if bench.shape.is_fixed:
        return None
    peer = transformers.DataCollatorWithFlattening(return_tensors="np")
    layer = kc.FlatteningCollator(bench.spec)
    case = deterministic(bench.workload(), layer, peer, graph_peers.flat_floor)
    return case | {"at_least": {TRANSFORMERS: 3}, "at_most_floor": 1.5}


def permutation_lm(bench: Bench) -> dict[str, Any] | None:
    if not bench.fits_squares:
        return None
    work = bench.workload(cost=bench.shape.width // 16)
    layer = bench.layer(kc.PermutationLMCollator)
    peer = bench.python_peer("DataCollatorForPermutationLanguageModeling")
    even = bench.shape.width if bench.shape.is_fixed else 2
    pad = kc.PaddingCollator(bench.spec, pad_to_multiple_of=even)

    def to_even_width(batch: list[Example]) -> list[Example]:
        """It has no length arguments, and refuses an odd width."""
        ids = batch[0]["input_ids"]
        longest = max(len(example["input_ids"]) for example in batch)
        extra = longest + -longest % even - len(ids)
        return [{"input_ids": ids + [bench.spec.pad_token_id] * extra}, *batch[1:]]

    first = work.batches[0]
    check_masked(pad(first), layer(first), peer(to_even_width(first)), rate=1 / 6)
    return {
        "ours": work.collated(layer),
        "peers": {TRANSFORMERS: work.looped(lambda batch: peer(to_even_width(batch)))},
        "floor": work.mapped(graph_peers.square_floor(bench.shape)),
        "at_least": {TRANSFORMERS: 3},
        "at_most_floor": 1.5,
    }


def multiple_choice(bench: Bench) -> dict[str, Any]:
    work = bench.workload(lambda row, following: {"input_ids": [row, following]}, cost=2)
    layer, floor = (
        bench.layer(kc.MultipleChoiceCollator),
        graph_peers.floor(bench.shape, "input_ids"),
    )

    def peer(batch: list[Example]) -> dict[str, Any]:
        """What its collator does around `pad`. The collator itself has no NumPy path."""
        rows = [{"input_ids": row} for example in batch for row in example["input_ids"]]
        padded = bench.tokenizer.pad(rows, return_tensors="np", **bench.shape.options)
        return {name: value.reshape(len(batch), 2, -1) for name, value in padded.items()}

    case = deterministic(work, layer, peer, lambda b: floor({"input_ids": b["input_ids"].values}))
    return case | {"at_least": {}, "at_most_floor": None}


def packing(bench: Bench) -> dict[str, Any] | None:
    if not bench.shape.is_fixed:
        return None
    work, width = bench.workload(), bench.shape.width
    layer = kc.PackingCollator(bench.spec, max_length=width)
    examples = [
        {"ids": np.array(e["input_ids"], np.int32)} for batch in work.batches for e in batch
    ]
    packed = grain.experimental.BestFitPackIterDataset(
        grain.MapDataset.source(examples).to_iter_dataset(grain.ReadOptions(0, 0)),
        length_struct={"ids": width},
        num_packing_bins=bench.shape.batch_size,
    )
    ours = sum(np.sum(layer(batch)["attention_mask"]) for batch in work.batches)
    np.testing.assert_equal(ours, sum(np.count_nonzero(row["ids_segment_ids"]) for row in packed))

    def peer() -> int:
        for _ in packed:
            pass
        return len(work.batches)

    return {
        "ours": work.collated(layer),
        "peers": {"Grain": peer},
        "floor": work.mapped(graph_peers.flat_floor),
        "at_most_floor": 1.5,
    }


def without_peer(
    work: Workload, layer: Any, floor: graph_peers.Collate, at_most_floor: float | None = None
) -> dict[str, Any]:
    """None of the peers has this objective without PyTorch."""
    return {
        "ours": work.collated(layer),
        "peers": {},
        "floor": work.mapped(floor),
        "at_most_floor": at_most_floor,
    }


def denoiser(bench: Bench, kind: type, **options: Any) -> dict[str, Any]:
    floor = graph_peers.floor(bench.shape, "input_ids", "input_ids")
    case = without_peer(bench.workload(), bench.layer(kind, **options), floor, 3)
    return case | {"at_most_startup": 2}


def sentence_order(bench: Bench) -> dict[str, Any]:
    half = bench.shape.width // 2
    work = bench.workload(lambda a, b: {"first_ids": a[1:-1][:half], "second_ids": b[1:-1][:half]})
    floor = graph_peers.floor(bench.shape, "first_ids", "second_ids")
    return without_peer(work, bench.layer(kc.SentenceOrderCollator), floor, 1.5)


def span_corruption(bench: Bench) -> dict[str, Any]:
    return denoiser(bench, kc.SpanCorruptionCollator, sentinel_start_id=bench.spec.vocab_size - 1)


def preference(bench: Bench, **options: Any) -> dict[str, Any]:
    half = bench.shape.width // 2
    work = bench.workload(
        lambda a, b: {"prompt_ids": a[:half], "chosen_ids": b[:half], "rejected_ids": b[-half:]},
        cost=2,
    )
    floor = graph_peers.floor(bench.shape, *["chosen_ids", "rejected_ids"] * 3, masks=2)
    return without_peer(work, bench.layer(kc.PreferenceCollator, **options), floor, 1.5)


def unpaired_preference(bench: Bench) -> dict[str, Any]:
    half = bench.shape.width // 2
    work = bench.workload(
        lambda a, b: {"prompt_ids": a[:half], "completion_ids": b[:half], "label": len(a) % 2},
        cost=2,
    )
    floor = graph_peers.floor(bench.shape, *["prompt_ids", "completion_ids"] * 4, masks=2)
    return without_peer(work, bench.layer(kc.UnpairedPreferenceCollator), floor)


def strip_tokens(bench: Bench) -> dict[str, Any] | None:
    if bench.shape.is_fixed:
        return None

    def floor(batch: dict[str, Any]) -> Any:
        return tf.ragged.boolean_mask(batch["input_ids"], batch["input_ids"] > 0)

    return without_peer(bench.workload(), kc.StripTokens(bench.spec.special_token_ids), floor)


BUILDERS = {
    "Masked LM": (masked_lm, Shape()),
    "Whole-word masked LM": (whole_word_masked_lm, Shape()),
    "Padding": (padding, Shape()),
    "Causal LM": (causal_lm, Shape()),
    "Token labels": (token_labels, Shape()),
    "Seq2seq": (seq2seq, Shape()),
    "Multiple choice": (multiple_choice, Shape()),
    "Flattening": (flattening, Shape(padding="longest")),
    "Permutation LM": (permutation_lm, Shape(width=128)),
    "Packing layer": (packing, Shape()),
    "Sentence order": (sentence_order, Shape()),
    "Span corruption": (span_corruption, Shape()),
    "Preference": (preference, Shape()),
    "Shared prompt": (functools.partial(preference, share_prompt=True), Shape()),
    "Unpaired preference": (unpaired_preference, Shape()),
    "Strip tokens": (strip_tokens, Shape(padding="longest")),
}


def cases(options: Options) -> Iterator[Case]:
    tokenizer = hugging_face_tokenizer(options.tokenizer)
    spec = kc.TokenizerSpec.from_tokenizer(tokenizer)
    for name, (build, headline) in BUILDERS.items():
        for shape in shapes(options, headline) if options.wants(name) else ():
            parts = build(Bench(options, shape, tokenizer, spec))
            if parts and shape != headline:
                # Elsewhere on the grid, the aim is only to beat every peer.
                parts |= {"at_least": {}, "at_most_floor": None, "at_most_startup": None}
            if parts:
                yield Case(name, str(shape), "batch", **parts)
