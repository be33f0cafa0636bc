import huggingface_hub
import pytest

from akv.gguf import Source, find

PUBLISHED = [
    "config.json",
    "Model-F16.gguf",
    "Model-Q4_K_M.gguf",
    "Model-UD-Q4_K_XL.gguf",
    "BF16/Model-BF16-00001-of-00002.gguf",
    "BF16/Model-BF16-00002-of-00002.gguf",
    "mmproj-F16.gguf",
]


@pytest.fixture(autouse=True)
def repositories(monkeypatch, tmp_path_factory):
    listed = {
        "own/many": PUBLISHED,
        "own/one": ["README.md", "config.json", "one.gguf", "mmproj-one.gguf"],
        "own/both": ["config.json", "model.safetensors", "both-q8_0.gguf"],
    }

    def list_repo_files(repository):
        if repository not in listed:
            raise OSError("the hub is out of reach")
        return listed[repository]

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache := tmp_path_factory.mktemp("hub")))
    return cache


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("own/many:Q4_K_M", PUBLISHED[2:3]),
        ("own/many:q4_k_m", PUBLISHED[2:3]),
        ("hf.co/own/many:Q4_K_M", PUBLISHED[2:3]),
        ("own/many:Model-Q4_K_M.gguf", PUBLISHED[2:3]),
        ("own/many/Model-Q4_K_M.gguf", PUBLISHED[2:3]),
        ("https://huggingface.co/own/many/resolve/main/Model-Q4_K_M.gguf?download=true", PUBLISHED[2:3]),
        ("own/many:Q4_K_XL", PUBLISHED[3:4]),
        ("own/many:F16", PUBLISHED[1:2]),
        ("own/many:BF16", PUBLISHED[4:6]),
        ("own/many/BF16/Model-BF16-00002-of-00002.gguf", PUBLISHED[4:6]),
    ],
)
def test_a_name_means_the_same_files_however_it_is_written(name, parts):
    assert find(name) == Source(tuple(parts), "own/many")


def test_a_repository_with_one_model_needs_no_more_than_its_name():
    assert find("own/one") == Source(("one.gguf",), "own/one")


def test_other_weights_come_first_unless_a_gguf_is_named():
    assert find("own/both") is None
    assert find("own/both:Q8_0") == Source(("both-q8_0.gguf",), "own/both")
    assert find("own/unknown") is None


def test_several_candidates_are_listed_with_a_name_that_works():
    with pytest.raises(ValueError, match=r"4 GGUF models\. Name one, as in own/many/BF16/") as caught:
        find("own/many")
    assert "Model-UD-Q4_K_XL.gguf" in str(caught.value)
    assert "mmproj" not in str(caught.value)
    with pytest.raises(ValueError, match=r"no GGUF file for Q4_K, only .*Model-Q4_K_M"):
        find("own/many:Q4_K")


def test_folders_and_files_on_this_machine_are_named_in_the_same_ways(tmp_path, monkeypatch):
    fill(tmp_path / "models", PUBLISHED)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert find("models:Q4_K_M") == find("models/Model-Q4_K_M.gguf") == Source(("models/Model-Q4_K_M.gguf",))
    assert find("~/models/BF16") == Source(tuple(f"{tmp_path}/models/{part}" for part in PUBLISHED[4:6]))
    assert find("models/config.json") is None
    for missing in ("absent.gguf", "models/absent.gguf", "./models/a/b.gguf"):
        with pytest.raises(ValueError, match="no such file"):
            find(missing)


def test_what_was_downloaded_is_found_and_read_without_the_hub(repositories):
    fill(repositories / "models--own--far", [f"snapshots/{'a' * 40}/far-Q8_0.gguf", "refs/main"])
    (repositories / "models--own--far/refs/main").write_text("a" * 40)
    source = find("own/far:Q8_0")
    assert source == find("own/far") == Source(("far-Q8_0.gguf",), "own/far")
    with source.open("far-Q8_0.gguf") as file:
        assert file.read().endswith(b"far-Q8_0.gguf")
    with pytest.raises(OSError, match="out of reach"):
        find("own/further:Q8_0")
