"""The lines about losses, shapes and language models."""

import warnings

import torch
import torch.nn.functional as F
from torch import nn

from tests.publish.lines.scene import close, error, gives


@gives()
def test_softmax_before_cross_entropy(s):
    return s.run(logits=100.0 * F.one_hot(s.targets)).loss == 0


@gives()
def test_nll_without_log(s):
    return s.run(logits=100.0 * F.one_hot(s.targets)).loss == 0


@gives(error("different to the input size"), 0)
def test_loss_broadcast(s):
    with warnings.catch_warnings(action="error"):
        return s.run(model=nn.Identity(), inputs=s.inputs[:, :1], targets=s.inputs[:, 0]).loss


@gives(error("out of bounds"))
def test_label_out_of_range(s):
    return s.run(logits=100 * torch.eye(5), stars=torch.arange(1, 6)).loss == 0


@gives()
def test_error_silenced(s):
    return s.run(logits=100 * torch.eye(5), stars=torch.arange(1, 6)).loss == 0


@gives()
def test_reshape_for_permute(s):
    photos = torch.randn(2, 4, 5, 3)
    return s.run(photos=photos).photos[:, 0].equal(photos[..., 0])


@gives(error("not compatible"), (2, 12))
def test_view_needs_contiguous(s):
    return s.run(hidden=torch.randn(2, 3, 4)).rows.shape


def _first_sample_ignores_the_second(s, hidden, result):
    first = vars(s.run(hidden=hidden.requires_grad_()))[result][0]
    return not torch.autograd.grad(first.square().sum(), hidden)[0][1].any()


@gives()
def test_batch_taken_for_sequence(s):
    return _first_sample_ignores_the_second(s, torch.randn(2, 3, 256), "mixed")


@gives()
def test_samples_mixed(s):
    return _first_sample_ignores_the_second(s, s.inputs, "centred")


@gives()
def test_softmax_over_wrong_dimension(s):
    return close(s.run(scores=torch.randn(2, 3, 3)).attention.sum(-1), 1)


@gives()
def test_future_visible(s):
    q, k, v = torch.randn(3, 1, 5, 4)
    return close(s.run(q=q, k=k, v=v, n=5).mixed[:, 0], v[:, 0])


def _perfect_predictions(s, **names):
    tokens = torch.arange(5).repeat(2, 1)
    return s.run(tokens=tokens, scores=100.0 * F.one_hot(tokens + 1, 7), next_tokens=tokens + 1, **names).loss


@gives(100, 0)
def test_labels_not_shifted(s):
    return _perfect_predictions(s)


@gives(100, 0)
def test_labels_shifted_backwards(s):
    return _perfect_predictions(s)


@gives(error("Expected target size"), 0)
def test_classes_in_wrong_dimension(s):
    return _perfect_predictions(s)


def _gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 7, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, pad_token_id=0)).eval()


def _tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(".abcdef")}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".", pad_token=".")


@gives(100, 0)
def test_labels_shifted_twice(s):
    model = _gpt()
    ids = s.seen(model.transformer.wte, lambda inputs, _: inputs)
    model.lm_head.register_forward_hook(lambda *_: 100.0 * F.one_hot(ids[-1] + 1, 7))
    return _perfect_predictions(s, model=model)


@gives([1, -100, -100], [1, 0, -100])
def test_eos_not_learned(s):
    tokenizer = _tokenizer()
    batch = tokenizer(["a .", "a b ."], padding=True, return_tensors="pt")
    return s.run(tokenizer=tokenizer, labels=batch.input_ids.clone(), **batch).labels[0].tolist()


@gives([1, 2], [0, 1])
def test_positions_count_columns(s):
    mask = torch.tensor([[0, 1, 1]])
    return s.run(input_ids=mask, attention_mask=mask).position_ids.flatten()[1:].tolist()


@gives([".", "d"], ["a", "d"])
def test_padding_continued(s):
    """The tokens that the answers follow."""
    model = _gpt()
    model.generation_config.max_new_tokens = 1
    s.run(model=model, tokenizer=_tokenizer(), prompts=["a", "b c d"])
    return s.tokenizer.convert_ids_to_tokens(s.answers[:, -2].tolist())


@gives(error("index out of range"), (1, 1, 8))
def test_embedding_index_out_of_range(s):
    s.run(model=_gpt(), tokenizer=_tokenizer())
    return s.model(**s.tokenizer("<tool>", return_tensors="pt")).logits.shape
