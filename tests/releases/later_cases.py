"""More of what a release stores: the layers, options and models that 0.1.0 did not have."""

import keras
import keras_hub
import numpy as np
import tensorflow as tf

import keras_collators as kc
from tests.releases import cases
from tests.releases.cases import BOS, LONG, SPEC, STATIC, TEXT, TEXTS, Case, collator, rows, tensors
from tests.tokenizers import layouts, small

_rng = np.random.default_rng(1)
TEMPLATE = "{% for m in messages %}[CLS]{{ m.role }}\n{{ m.content | trim }}[SEP]\n{% endfor %}"
MESSAGES = {
    "role": tf.ragged.constant([["system", "user", "assistant"], ["user", "assistant"] * 2]),
    "content": tf.ragged.constant([["Be brief", " Hi [SEP]", "Hello "], ["a", "", "café?", "今"]]),
}


def once(layer, inputs, **options):
    return Case(layer, [([inputs], options)])


def logits(*shape):
    return tf.constant(_rng.normal(size=shape), tf.float32)


def collators():
    sentinels = {"sentinel_start_id": 99, "num_sentinels": 10}
    denoisers, infilling = kc.MixtureOfDenoisersCollator, kc.TextInfillingCollator
    modes = {"R": 4, "S": 90, "X": [4, 90]}
    with_roles = {**TEXT, "tags": cases.flags(TEXT), "topics": tf.ones([4, 11])}
    columns = {"query_input_ids": rows(2, 7), "negatives_input_ids": [rows(3, 1), rows(5)]}
    speech = {"input_features": logits(2, 3, 4), "labels": [[BOS, 7, 8], [BOS, 9]]}
    tagged = {"word_ids": tf.constant([[-1, 0, 0, 1, 2]]), "logits": logits(1, 5, 2)}
    return {
        "roles": once(
            kc.PaddingCollator(SPEC, **STATIC, features={"tags": "token", "topics": "example"}),
            tensors(with_roles),
        ),
        "prefix_lm": collator(kc.PrefixLMCollator, LONG, seed=0),
        "prefix_lm_decoder": collator(
            kc.PrefixLMCollator, TEXT, **STATIC, seed=1, decoder_only=True
        ),
        "denoisers": collator(denoisers, LONG, seed=0, mode_token_ids=modes, **sentinels),
        "infilling": collator(infilling, LONG, seed=0, sentence_end_ids=list(range(5, 90, 9))),
        "infilling_in_order": collator(infilling, TEXT, **STATIC, seed=1, permute_sentences=False),
        "text_columns": once(
            kc.TextColumnsCollator(SPEC, max_lengths={"query": 4}), tensors(columns)
        ),
        "speech": once(kc.Seq2SeqCollator(SPEC, decoder_start_token_id=BOS), tensors(speech)),
        "tokens_to_words": once(kc.TokensToWords(["O", "PER"]), tagged),
    }


def answers():
    options = {"max_length": 16, "truncation": "only_second", "return_offsets_mapping": True}
    tokenizer = kc.Tokenizer(
        small.definition("wordpiece"), return_overflowing_tokens=True, stride=2, **options
    )
    examples = {
        "text": tf.constant(["who", "what"]),
        "text_pair": tf.constant(["the ferry leaves at noon and the bus at one", "a café"]),
        "answer_start": tf.constant([33, 2]),
        "answer_text": tf.constant(["bus", "café"]),
    }
    windows, spans = tokenizer(examples), kc.QuestionAnsweringCollator(tokenizer)
    batch = dict(spans(windows))
    scores = {f"{end}_logits": logits(*batch["input_ids"].shape) for end in ("start", "end")}
    return {
        "windows": once(tokenizer, examples),
        "question_answering": once(spans, dict(windows)),
        "best_answers": once(kc.AnswerExtractor(max_answer_length=4), batch | scores),
        "fit_spans": once(kc.FitFormat("question_answering"), batch),
    }


def tokenizers():
    found = {}
    for name in ("Llama 3", "Qwen", "Llama 2", "Gemma"):
        tokenizer = kc.Tokenizer(layouts.definition(name), **cases.EVERYTHING)
        found[name] = once(tokenizer, TEXTS)
    found["decode_gemma"] = once(kc.Detokenizer(tokenizer), tokenizer(TEXTS)["input_ids"])
    tokenizer = kc.Tokenizer(small.definition("bpe"), chat_template=TEMPLATE)
    pairs = {name: TEXTS[at : at + 2] for at, name in enumerate(["prompt", "chosen", "rejected"])}
    marks = {f"{part}_token_id": at for at, part in enumerate(["prefix", "suffix", "middle"])}
    return found | {
        "chat": once(kc.ChatTokenizer(tokenizer, allow_empty_replies=True), {"messages": MESSAGES}),
        "chat_pairs": once(kc.ChatTokenizer(tokenizer), pairs),
        "fill_in_the_middle": once(
            kc.FillInTheMiddle(tokenizer, rate=0.9, **marks), TEXTS[:8], seed=[1, 2]
        ),
    }


def training():
    scores = {"ref_chosen_logps": logits(4), "ref_rejected_logps": logits(4)}
    pairs = dict(kc.PreferenceCollator(SPEC)(tensors(cases.PAIRS) | scores))
    _, y, weights = kc.FitFormat("preference")(pairs)
    on_logits = [([y, logits(*pairs["labels"].shape, 100), weights], {})]
    classes = dict(kc.PaddingCollator(SPEC)({**TEXT, "label": [0, 1, 1, 0]}))
    return {
        "fit_preference": once(kc.FitFormat("preference"), pairs),
        "fit_class_weights": once(kc.FitFormat("classification", class_weight=[1, 3]), classes),
        "dpo": Case(kc.DPOLoss(beta=0.3), on_logits),
        "reward_accuracy": Case(kc.RewardAccuracy(), on_logits),
    }


def layers():
    return collators() | answers() | tokenizers() | training()


def models():
    def llama():
        return keras_hub.models.LlamaBackbone(100, 1, 2, 8, 16, 1)

    def dense(x):
        return {name: tf.TensorSpec([None, None], value.dtype) for name, value in x.items()}

    tokenizer = kc.Tokenizer(layouts.definition("Llama 3"), chat_template=TEMPLATE)
    chat = kc.ChatTokenizer(tokenizer, allow_empty_replies=True)
    texts = {name: keras.Input([], dtype="string", name=name) for name in ("prompt", "completion")}
    chatting = keras.Model(texts, chat(texts))
    turns = {"prompt": TEXTS[:4], "completion": TEXTS[4:8]}

    keras.utils.set_random_seed(0)
    packed, policy, reference = kc.PackedCausalLM(llama()), llama(), llama()
    reference.trainable = False
    dpo = kc.DPOModel(*map(keras_hub.models.LlamaCausalLM, (policy, reference)))
    tf.random.set_seed(None)
    documents = kc.PackingCollator(SPEC, max_length=8)({"input_ids": rows(4, 3, 5)})
    documents = kc.FitFormat.for_model(packed)(documents)[0]
    pairs = kc.FitFormat.for_model(dpo)(kc.PreferenceCollator(SPEC)(tensors(cases.PAIRS)))[0]
    return {
        "chat": (once(chatting, turns), dict.fromkeys(turns, tf.TensorSpec([None], tf.string))),
        "packed_llama": (once(packed, documents), dense(documents)),
        "dpo": (once(dpo, pairs), dense(pairs)),
    }
