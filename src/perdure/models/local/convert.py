"""Converts a Llama or SmolLM3 safetensors folder to a Q8_0 GGUF file in the cache, once.

Weights pass through a few rows at a time, so memory does not grow with the model.
"""

import errno
import math
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Encoding
from numpy.typing import NDArray

from perdure.errors import ConfigError
from perdure.models.local import cache, checkpoint, progress
from perdure.models.local.checkpoint import Config, ModelFolder, Tensor, Unsupported

# Part of each cached file's name. Raise it when the output changes.
VERSION = 1
CHUNK_VALUES = 1 << 20


def convert(folder: Path, label: str, fetch: Callable[[list[str]], object] | None = None) -> Path:
    """Return the GGUF form of the model in `folder`, which messages call `label`.

    `fetch` puts the named weight files in the folder. It is called only after the checks have
    passed, so that a refusal does not cost a download of gigabytes.
    """
    try:
        source = checkpoint.read_checkpoint(folder)
        special = _special_tokens(folder)
        if fetch:
            fetch(source.weight_files)
        tensors = checkpoint.read_tensors(folder, source)
    except Unsupported as reason:
        raise ConfigError(
            f"Cannot convert {label}: {reason}. Name a repository of GGUF files instead, as "
            "local:OWNER/REPO-GGUF; a model's page on huggingface.co lists them under "
            "Quantizations."
        ) from None
    sources = [folder / name for name in (*checkpoint.CONFIG_FILES, *source.weight_files)]
    stamp = cache.digest(VERSION, cache.fingerprint([path for path in sources if path.exists()]))
    title = re.sub(r"[^\w.-]", "_", Path(label).name, flags=re.ASCII)[:80] or "model"

    def write(target: Path) -> None:
        total = sum(_stored_bytes(tensor) for tensor in tensors)
        if shutil.disk_usage(target.parent).free < total:
            raise OSError(errno.ENOSPC, f"the converted model needs {progress.size(total)}")
        progress.say(f"Converting {label} to GGUF ({progress.size(total)}), once")
        with closing(gguf.GGUFWriter(target, source.config.model_type)) as writer:
            writer.add_name(title)
            _add_network(writer, source.config)
            _add_tokens(writer, source)
            special.add_to_gguf(writer, quiet=True)
            _write_header(writer, source.config, tensors)
        _append_weights(target, source.config, tensors, total)

    return cache.build_once(f"{title}-{stamp}-Q8_0.gguf", write)


def _special_tokens(folder: Path) -> gguf.SpecialVocab:
    try:
        special = gguf.SpecialVocab(folder, load_merges=True)
    except (OSError, ValueError, TypeError, AttributeError, LookupError) as error:
        raise ConfigError(
            f"Cannot read the tokenizer's files in {folder}: {error}. Download the model again."
        ) from error
    if not special.chat_template:
        raise Unsupported("it has no chat template, so it is not an instruction-tuned model")
    # Unless the file says otherwise, llama.cpp starts some models' prompts with a token of its own.
    special.add_special_token.setdefault("bos", False)
    return special


def _add_network(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope_base)


def _add_tokens(writer: gguf.GGUFWriter, source: ModelFolder) -> None:
    # The embedding may have more rows than the tokenizer has tokens.
    numbers = range(source.config.vocab_size)
    kinds = [
        gguf.TokenType.NORMAL if number in source.tokens else gguf.TokenType.UNUSED
        for number in numbers
    ]
    for token in source.added_tokens:
        kinds[token.id] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(source.splitter)
    writer.add_token_list([source.tokens.get(number, f"[PAD{number}]") for number in numbers])
    writer.add_token_types(kinds)


def _write_header(writer: gguf.GGUFWriter, config: Config, tensors: list[Tensor]) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for tensor in tensors:
        name = f"{names[tensor.name.removesuffix('.weight')]}.weight"
        writer.add_tensor_info(
            name, tensor.shape, np.dtype(np.float32), _stored_bytes(tensor), _encoding(tensor)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def _append_weights(target: Path, config: Config, tensors: list[Tensor], total: int) -> None:
    with target.open("ab") as file, progress.bar("Converting", total) as advance:
        for tensor in tensors:
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            for rows in _read_rows(tensor, config.head_size):
                if tensor.name.endswith(("q_proj.weight", "k_proj.weight")):
                    rows = _pair_rotary_rows(rows, config.head_size)
                advance(file.write(gguf.quantize(rows, _encoding(tensor)).tobytes()))
        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


def _encoding(tensor: Tensor) -> Encoding:
    if len(tensor.shape) == 1:
        return Encoding.F32
    block_values, _ = gguf.GGML_QUANT_SIZES[Encoding.Q8_0]
    return Encoding.F16 if tensor.shape[-1] % block_values else Encoding.Q8_0


def _stored_bytes(tensor: Tensor) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, _encoding(tensor)))


def _read_rows(tensor: Tensor, head_size: int) -> Iterator[NDArray[Any]]:
    """Yield the tensor as float32, in chunks that never split an attention head."""
    width = tensor.shape[-1]
    step = max(1, CHUNK_VALUES // (width * head_size)) * width * head_size
    count = math.prod(tensor.shape)
    with tensor.file.open("rb") as file:
        file.seek(tensor.offset)
        for done in range(0, count, step):
            raw = file.read(min(step, count - done) * checkpoint.ITEM_BYTES[tensor.dtype])
            values = _decode(raw, tensor.dtype)
            if not np.isfinite(values).all():
                raise ConfigError(
                    f"{tensor.file} is damaged: {tensor.name} holds values that are not finite. "
                    "Download the model again."
                )
            yield values.reshape(-1, width)


def _decode(raw: bytes, dtype: str) -> NDArray[Any]:
    if dtype == "BF16":
        # NumPy has no bfloat16, which is the upper half of a float32.
        return (np.frombuffer(raw, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(raw, "<f2" if dtype == "F16" else "<f4").astype(np.float32)


def _pair_rotary_rows(rows: NDArray[Any], head_size: int) -> NDArray[Any]:
    """Reorder each attention head's rows for llama.cpp's rotary embeddings.

    Transformers pairs row i with row i + half, and llama.cpp pairs neighbouring rows.
    """
    half = head_size // 2
    order = [row for first in range(half) for row in (first, first + half)]
    return rows.reshape(-1, head_size, rows.shape[1])[:, order].reshape(rows.shape)
