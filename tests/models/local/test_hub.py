import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from perdure.errors import ConfigError
from perdure.models import local
from perdure.models.local import serve
from perdure.models.local.locate import locate

SPLIT = ["F16/m-F16-00001-of-00002.gguf", "F16/m-F16-00002-of-00002.gguf"]
FILES = ["m-Q2_K.gguf", "m.q4_k_m.gguf", "m-Q6_K.gguf", "m-Q6_K_L.gguf", "m-BF16.gguf", *SPLIT]


@pytest.mark.parametrize(
    ("suffix", "wanted"),
    [
        ("", ["m.q4_k_m.gguf"]),
        (":q6_k", ["m-Q6_K.gguf"]),
        (":F16", SPLIT),
        ("/m-Q2_K.gguf", ["m-Q2_K.gguf"]),
        (f"/{SPLIT[1]}", SPLIT),
    ],
)
def test_only_the_chosen_quantisation_is_downloaded(hub, suffix, wanted):
    hub.files = {name: name.encode() for name in [*FILES, "mmproj-F16.gguf", "config.json"]}
    assert locate(f"acme/tiny{suffix}").read_text() == wanted[0]
    assert hub.downloaded() == set(wanted)


@pytest.mark.parametrize("suffix", [":Q3_K", "/other.gguf"])
def test_a_wrong_choice_lists_the_right_ones(hub, suffix):
    hub.files = dict.fromkeys(FILES, b"")
    with pytest.raises(ConfigError, match=r"has no .*m-Q2_K\.gguf"):
        serve(f"acme/tiny{suffix}")


def test_two_different_models_are_not_guessed_between(hub):
    hub.files = dict.fromkeys(["big-Q8_0.gguf", "small-Q8_0.gguf"], b"")
    with pytest.raises(ConfigError, match=r"several.*big-Q8_0\.gguf, small-Q8_0\.gguf"):
        serve("acme/tiny")


def test_a_gguf_repository_is_served_and_then_needs_no_network(hub, tiny_gguf, capfd):
    hub.files = {"only.gguf": tiny_gguf.read_bytes()}
    assert serve("acme/tiny").context_window == 8192
    assert "Downloading acme/tiny" in capfd.readouterr().err
    hub.requests.clear()
    assert serve("acme/tiny", 512).context_window == 512
    assert hub.requests == []
    assert capfd.readouterr() == ("", "")


def test_a_converted_repository_needs_neither_the_network_nor_its_download(hub, tiny, monkeypatch):
    monkeypatch.setattr(local, "DEFAULT_MODEL", "acme/tiny")
    hub.publish(tiny.save(shards=2))
    server = serve("default")
    shutil.rmtree(constants.HF_HUB_CACHE)
    hub.requests.clear()
    assert serve("acme/tiny", 8192) == server
    assert hub.requests == []


def test_a_deleted_conversion_is_made_again(hub, tiny):
    hub.publish(tiny.save())
    locate("acme/tiny").unlink()
    assert locate("acme/tiny").exists()


def test_an_unconvertible_repository_is_refused_before_its_weights_are_downloaded(hub, tiny):
    tiny.config["model_type"] = "gemma"
    hub.publish(tiny.save())
    with pytest.raises(ConfigError, match="GGUF"):
        serve("acme/tiny")
    assert "model.safetensors" not in hub.downloaded()


def test_a_repository_without_a_model_is_refused(hub):
    hub.files = {"README.md": b"hello"}
    with pytest.raises(ConfigError, match="neither GGUF"):
        serve("acme/tiny")


def test_an_unknown_repository_is_reported(hub):
    with pytest.raises(ConfigError, match=r"acme/absent.*Check the spelling"):
        serve("acme/absent")


def test_a_gated_repository_says_how_to_get_access(hub):
    hub.files, hub.gated = {"m.gguf": b"x"}, True
    with pytest.raises(ConfigError, match=r"gated.*HF_TOKEN"):
        serve("acme/tiny")


def test_no_network_is_reported(hub):
    hub.stop()
    with pytest.raises(ConfigError, match="Check the network"):
        serve("acme/tiny")


def test_offline_mode_is_named_as_the_cause(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match="HF_HUB_OFFLINE"):
        serve("acme/tiny")


def test_a_model_that_another_program_downloaded_is_found_without_a_network(hub):
    root = Path(constants.HF_HUB_CACHE) / "models--acme--tiny"
    model = root / "snapshots" / ("c" * 40) / "m.gguf"
    for path in (model, root / "refs" / "main"):
        path.parent.mkdir(parents=True)
        path.write_text("c" * 40)
    hub.stop()
    assert locate("acme/tiny") == model


def test_an_unwritable_download_folder_is_reported(hub):
    hub.files = {"m.gguf": b"x"}
    Path(constants.HF_HUB_CACHE).touch()
    with pytest.raises(ConfigError, match=r"Cannot write.*HF_HUB_CACHE"):
        serve("acme/tiny")


@pytest.mark.parametrize("name", ["", "gpt", "m.gguf", "models/m.gguf", "./a/b", "/a/b", "a\0b"])
def test_a_missing_path_is_not_looked_up_on_the_hub(hub, name):
    with pytest.raises(ConfigError, match="no model file or folder"):
        serve(name)
    assert hub.requests == []
