"""Reads a safetensors model folder, and refuses whatever the converter would get wrong.

A wrong conversion does not fail: it loads, and writes worse text. So this module accepts only
what it recognises, which is the Llama and SmolLM3 networks with the tokenizers of SmolLM models.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from perdure.errors import ConfigError

T = TypeVar("T")

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
# The files, other than the weights, that affect the converted model.
CONFIG_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX,
)
ARCHITECTURES = ("llama", "smollm3")
ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4}


class Unsupported(Exception):
    """The model is sound, but not one that the converter can reproduce."""


class _ModelType(Struct):
    model_type: str = "unknown"


class Config(Struct):
    """The fields of a model's `config.json` that the converter reads."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    vocab_size: int
    model_type: str
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    partial_rotary_factor: float = 1.0
    rope_interleaved: bool = False
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    quantization_config: dict[str, Any] | None = None
    auto_map: dict[str, Any] | None = None
    no_rope_layers: list[int] | None = None
    no_rope_layer_interval: int = 4
    use_sliding_window: bool = False

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope_base(self) -> float:
        # Transformers 5 moved the value into `rope_parameters`.
        return float((self.rope_parameters or {}).get("rope_theta", self.rope_theta))


class AddedToken(Struct):
    id: int
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False


class _Vocabulary(Struct):
    type: str = ""
    vocab: dict[str, int] | list[Any] = []
    byte_fallback: bool = False
    ignore_merges: bool = False


class _PreTokenizer(Struct):
    type: str
    pretokenizers: list["_PreTokenizer"] = []
    individual_digits: bool = False
    add_prefix_space: bool = False
    use_regex: bool = True
    pattern: dict[str, str] = {}
    behavior: str = ""
    invert: bool = False


_SMOLLM2_SPLIT = _PreTokenizer(
    "Sequence", [_PreTokenizer("Digits", individual_digits=True), _PreTokenizer("ByteLevel")]
)
_SMOLLM3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SMOLLM3_SPLIT = _PreTokenizer(
    "Sequence",
    [
        _PreTokenizer("Split", pattern={"Regex": _SMOLLM3_WORDS}, behavior="Isolated"),
        _PreTokenizer("ByteLevel", use_regex=False),
    ],
)
# llama.cpp does not read tokenizer.json: it picks one of its built-in splitters by name. Each is
# listed with the `pre_tokenizer` and the `ignore_merges` that it reproduces.
_SPLITTERS = {"smollm": (_SMOLLM2_SPLIT, False), "llama-bpe": (_SMOLLM3_SPLIT, True)}


class _Tokenizer(Struct):
    model: _Vocabulary
    added_tokens: list[AddedToken] = []
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: _PreTokenizer | None = None


class _Index(Struct):
    weight_map: dict[str, str]


class _TensorEntry(Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class ModelFolder:
    """A model folder's checked configuration, its vocabulary and the names of its weight files."""

    config: Config
    tokens: dict[int, str]
    added_tokens: list[AddedToken]
    splitter: str
    weight_files: list[str]


@dataclass(frozen=True)
class Tensor:
    """Where one tensor's data lies in a safetensors file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: Path
    offset: int


def read_checkpoint(folder: Path) -> ModelFolder:
    """Read a model folder, and check all that can be checked before its weights are downloaded."""
    kind = _load(folder / "config.json", _ModelType).model_type
    if kind not in ARCHITECTURES:
        raise Unsupported(f"its architecture is {kind}, not {' or '.join(ARCHITECTURES)}")
    config = _load(folder / "config.json", Config)
    _check_network(config)
    if not (folder / "tokenizer.json").exists():
        raise Unsupported("it has no tokenizer.json")
    tokenizer = _load(folder / "tokenizer.json", _Tokenizer)
    splitter, tokens = _splitter(tokenizer), _tokens(tokenizer)
    if not tokens or min(tokens) < 0 or max(tokens) >= config.vocab_size:
        raise Unsupported("its tokenizer does not fit its vocab_size")
    return ModelFolder(config, tokens, tokenizer.added_tokens, splitter, _weight_files(folder))


def _check_network(config: Config) -> None:
    sizes = (config.hidden_size, config.intermediate_size, config.num_hidden_layers)
    if min(*sizes, config.num_attention_heads, config.max_position_embeddings) < 1:
        raise Unsupported("its config.json gives a size below 1")
    rope = {"rope_type": "default"} | (config.rope_parameters or {})
    rope.pop("rope_theta", None)
    if config.rope_scaling or rope != {"rope_type": "default"}:
        raise Unsupported("it scales its rotary embeddings")
    if config.partial_rotary_factor != 1 or config.rope_interleaved:
        raise Unsupported("it lays out its rotary embeddings in another way")
    # For SmolLM3, llama.cpp always leaves the rotary embeddings out of every fourth layer.
    usual = [int(layer % 4 != 3) for layer in range(config.num_hidden_layers)]
    if config.no_rope_layer_interval != 4 or config.no_rope_layers not in (None, usual):
        raise Unsupported("it leaves its rotary embeddings out of other layers")
    if config.use_sliding_window:
        raise Unsupported("it attends through a sliding window")
    if config.hidden_act != "silu":
        raise Unsupported(f"its activation is {config.hidden_act}, not silu")
    if config.quantization_config:
        raise Unsupported("its weights are already quantised")
    if config.auto_map:
        raise Unsupported("it brings its own code")


def _splitter(tokenizer: _Tokenizer) -> str:
    """Return llama.cpp's name for the way in which this tokenizer splits text."""
    model = tokenizer.model
    is_plain = (
        model.type == "BPE"
        and isinstance(model.vocab, dict)
        and not (model.byte_fallback or tokenizer.normalizer)
        and not any(token.lstrip or token.rstrip for token in tokenizer.added_tokens)
    )
    for name, settings in _SPLITTERS.items():
        if is_plain and settings == (tokenizer.pre_tokenizer, model.ignore_merges):
            return name
    raise Unsupported("its tokenizer does not work like SmolLM's")


def _tokens(tokenizer: _Tokenizer) -> dict[int, str]:
    tokens = {number: text for text, number in dict(tokenizer.model.vocab).items()}
    return tokens | {token.id: token.content for token in tokenizer.added_tokens}


def _weight_files(folder: Path) -> list[str]:
    if not (folder / INDEX).exists():
        return [SINGLE]
    names = sorted(set(_load(folder / INDEX, _Index).weight_map.values()))
    if any(Path(name).name != name for name in names):
        raise Unsupported(f"its {INDEX} names files outside its folder")
    return names


def read_tensors(folder: Path, source: ModelFolder) -> list[Tensor]:
    """Return the tensors that the configuration calls for, checked for size and shape."""
    found = {t.name: t for name in source.weight_files for t in _read_header(folder / name)}
    shapes = _shapes(source.config)
    if source.config.tie_word_embeddings:
        found.pop("lm_head.weight", None)
    # Old checkpoints store the rotary frequencies, which llama.cpp computes.
    if extra := [name for name in found if name not in shapes and "rotary_emb" not in name]:
        raise Unsupported(f"it has a tensor that plain Llama lacks, {extra[0]}")
    for name, shape in shapes.items():
        if name not in found:
            raise Unsupported(f"it lacks the tensor {name}")
        if found[name].shape != shape:
            raise Unsupported(f"the shape of {name} disagrees with its config.json")
    return [found[name] for name in shapes]


def _shapes(config: Config) -> dict[str, tuple[int, ...]]:
    width, inner = config.hidden_size, config.intermediate_size
    queries = config.num_attention_heads * config.head_size
    keys = config.kv_heads * config.head_size
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (config.vocab_size, width)}
    for number in range(config.num_hidden_layers):
        shapes |= {f"model.layers.{number}.{part}.weight": shape for part, shape in layer.items()}
    shapes["model.norm.weight"] = (width,)
    if not config.tie_word_embeddings:
        shapes["lm_head.weight"] = (config.vocab_size, width)
    return shapes


def _read_header(path: Path) -> list[Tensor]:
    try:
        file_bytes = path.stat().st_size
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            if start > min(file_bytes, 100_000_000):  # The format's own limit on a header.
                raise _damaged(path, "it is cut short, or is not safetensors")
            header = msgspec.json.decode(file.read(start - 8), type=dict[str, Any])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _TensorEntry])
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise _damaged(path, error) from error
    tensors = []
    for name, entry in entries.items():
        if entry.dtype not in ITEM_BYTES:
            raise Unsupported(f"{name} is stored as {entry.dtype}")
        begin, end = entry.data_offsets
        wanted = math.prod(entry.shape) * ITEM_BYTES[entry.dtype]
        if begin < 0 or end - begin != wanted or start + end > file_bytes:
            raise _damaged(path, f"it is cut short at {name}")
        tensors.append(Tensor(name, entry.dtype, entry.shape, path, start + begin))
    return tensors


def _load(path: Path, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=shape)
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, cause: object) -> ConfigError:
    cause = getattr(cause, "strerror", None) or cause
    return ConfigError(f"Cannot read {path}: {cause}. Download the model again.")
