import errno
import shutil
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from perdure.errors import ConfigError
from perdure.models.local import checkpoint, convert, header, serve
from perdure.models.local.locate import locate

CONVERT = "import sys; from perdure.models.local.locate import locate; print(locate(sys.argv[1]))"


def reference_logprobs(tiny, tokens):
    """The next token's distribution, computed the way Transformers defines Llama."""

    def weight(name):
        return tiny.weights[f"model.{name}.weight"]

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight(name)

    def heads(x, name):
        return (x @ weight(f"layers.0.self_attn.{name}").T).reshape(len(x), -1, 16).swapaxes(0, 1)

    def rotate(x):
        angles = np.tile(np.outer(range(len(tokens)), 500.0 ** (-np.arange(8) / 8)), 2)
        return x * np.cos(angles) + np.concatenate([-x[..., 8:], x[..., :8]], -1) * np.sin(angles)

    x = weight("embed_tokens")[tokens]
    h = norm(x, "layers.0.input_layernorm")
    queries, keys = rotate(heads(h, "q_proj")), rotate(heads(h, "k_proj")).repeat(2, 0)
    scores = np.exp(queries[:, -1:] @ keys.swapaxes(1, 2) / 4)
    mixed = scores / scores.sum(-1, keepdims=True) @ heads(h, "v_proj").repeat(2, 0)
    x = x[-1] + mixed.ravel() @ weight("layers.0.self_attn.o_proj").T
    h = norm(x, "layers.0.post_attention_layernorm")
    gate, up = (h @ weight(f"layers.0.mlp.{name}_proj").T for name in ("gate", "up"))
    x = x + (gate / (1 + np.exp(-gate)) * up) @ weight("layers.0.mlp.down_proj").T
    logits = norm(x, "norm") @ tiny.weights.get("lm_head.weight", weight("embed_tokens")).T
    return logits - np.log(np.exp(logits).sum())


def assert_predicts_like_the_original(tiny, server, post):
    tokens = list(range(40, 60))
    request = {"prompt": tokens, "n_predict": 1, "n_probs": 20, "grammar": "root ::= [a-z]"}
    top = post(server, "/completion", request)[1]["completion_probabilities"][0]["top_logprobs"]
    expected = reference_logprobs(tiny, tokens)[[entry["id"] for entry in top]]
    assert [entry["logprob"] for entry in top] == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize(
    ("dtype", "shards", "tied"), [("BF16", 1, True), ("F16", 3, False), ("F32", 1, True)]
)
def test_a_converted_model_predicts_what_the_original_does(
    tiny, post, monkeypatch, dtype, shards, tied
):
    monkeypatch.setattr(convert, "CHUNK_VALUES", 1)
    rope = {"rope_theta": 500}
    tiny.config |= rope if tied else {"rope_parameters": rope, "tie_word_embeddings": False}
    if not tied:
        tiny.weights["lm_head.weight"] = tiny.weights["model.embed_tokens.weight"][::-1].copy()
    assert_predicts_like_the_original(tiny, serve(str(tiny.save(dtype, shards))), post)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "qwen2"}, "architecture is qwen2"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "scales its rotary"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "scales its rotary"),
        ({"partial_rotary_factor": 0.5}, "lays out its rotary"),
        ({"no_rope_layers": [0]}, "out of other layers"),
        ({"use_sliding_window": True}, "sliding window"),
        ({"hidden_act": "gelu"}, "activation is gelu"),
        ({"quantization_config": {"bits": 4}}, "already quantised"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "its own code"),
        ({"num_attention_heads": 0}, "below 1"),
        ({"vocab_size": 100}, "does not fit"),
        ({"intermediate_size": 96}, "shape of"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head"),
    ],
)
def test_a_network_that_would_convert_wrongly_is_refused(tiny, change, reason):
    tiny.config |= change
    with pytest.raises(ConfigError, match=f"{reason}.*repository of GGUF files"):
        serve(str(tiny.save()))


@pytest.mark.parametrize(
    "change",
    [
        {"pre_tokenizer": {"type": "Metaspace"}},
        {"normalizer": {"type": "NFC"}},
        {"model": {"type": "Unigram", "vocab": [["a", 0.0]]}},
    ],
)
def test_another_kind_of_tokenizer_is_refused(tiny, change):
    tiny.tokenizer |= change
    with pytest.raises(ConfigError, match="tokenizer does not work like"):
        serve(str(tiny.save()))


def test_smollm3_converts_and_its_prompts_gain_no_first_token(tiny, post):
    tiny.config |= {"model_type": "smollm3", "no_rope_layers": [1], "rope_theta": 500}
    tiny.tokenizer["model"]["ignore_merges"] = True
    tiny.tokenizer["pre_tokenizer"] = msgspec.to_builtins(checkpoint._SMOLLM3_SPLIT)
    server = serve(str(tiny.save()))
    assert post(server, "/tokenize", {"content": "ab", "add_special": True})[1]["tokens"] == [259]
    assert_predicts_like_the_original(tiny, server, post)


def test_a_tensor_that_would_be_dropped_is_refused(tiny):
    tiny.weights["model.layers.0.self_attn.q_proj.bias"] = np.ones(64, "<f4")
    with pytest.raises(ConfigError, match=r"q_proj\.bias"):
        serve(str(tiny.save()))


def test_integer_weights_are_refused(tiny):
    with pytest.raises(ConfigError, match="stored as I8"):
        serve(str(tiny.save("I8")))


def test_a_model_that_cannot_chat_is_refused(tiny):
    tiny.template = None
    with pytest.raises(ConfigError, match="no chat template"):
        serve(str(tiny.save()))


@pytest.mark.parametrize("kept", [0, 20, -1])
@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
)
def test_a_truncated_source_file_is_reported(tiny, name, kept):
    path = tiny.save() / name
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ConfigError, match="Download the model again"):
        serve(str(tiny.folder))


def test_a_failed_conversion_leaves_no_model_behind(tiny, cache_folder):
    tiny.weights["model.norm.weight"][0] = np.nan
    with pytest.raises(ConfigError, match="not finite"):
        serve(str(tiny.save()))
    assert [path for path in cache_folder.iterdir() if path.suffix != ".lock"] == []


def test_a_model_is_converted_once_and_again_when_it_changes(tiny, capfd):
    first = locate(str(tiny.save()))
    assert "Converting" in capfd.readouterr().err
    assert locate(str(tiny.folder)) == first
    assert capfd.readouterr() == ("", "")
    tiny.config["max_position_embeddings"] = 512
    assert header.read(locate(str(tiny.save()))).context_window == 512


def test_a_killed_conversion_is_redone_and_its_waiter_takes_over(tiny, cache_folder):
    stall = (
        "import time; from perdure.models.local import convert\n"
        "convert._decode = lambda *_: (print('writing', flush=True), time.sleep(600))\n"
    )

    def start(code):
        command = [sys.executable, "-c", code, str(tiny.folder)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    tiny.save()
    with start(stall + CONVERT) as victim:
        try:
            assert victim.stdout.readline() == "writing\n"
            waiters = [start(CONVERT), start(CONVERT)]
            assert all("Waiting" in waiter.stderr.readline() for waiter in waiters)
            assert list(cache_folder.glob("*.gguf")) == []
        finally:
            victim.kill()
    outputs = [waiter.communicate() for waiter in waiters]
    [model] = cache_folder.glob("*.gguf")
    assert [out for out, _ in outputs] == [f"{model}\n"] * 2
    assert sum("Converting" in err for _, err in outputs) == 1
    assert header.read(model).context_window == 16384
    assert list(cache_folder.glob("*.partial")) == []


def test_too_little_disk_is_reported_before_converting(tiny, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.raises(ConfigError, match=r"is full.*needs.*PERDURE_CACHE"):
        serve(str(tiny.save()))


def test_a_disk_that_fills_midway_is_reported_and_freed(tiny, monkeypatch, cache_folder):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(convert, "_append_weights", fail)
    with pytest.raises(ConfigError, match=r"is full.*PERDURE_CACHE"):
        serve(str(tiny.save()))
    assert list(cache_folder.glob("*.partial")) == []


def test_an_unwritable_cache_is_reported(tiny, monkeypatch):
    monkeypatch.setenv("PERDURE_CACHE", str(tiny.save() / "config.json"))
    with pytest.raises(ConfigError, match=r"Cannot write.*PERDURE_CACHE"):
        serve(str(tiny.folder))
