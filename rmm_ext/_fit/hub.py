"""`--fetch`: a Hugging Face model's small files, and of its weights only the shapes.

Such a copy would spoil a real run, so it is kept in our own cache and never in the user's.
"""

import importlib
import json
import struct
import tempfile
from pathlib import Path
from typing import Any

from rmm_ext._fit.errors import FitError

_SMALL_FILES = (".json", ".txt", ".model", ".tiktoken", ".jinja", ".py", ".yaml", ".spm")
_LARGEST_HEADER = 100_000_000  # as safetensors allows


def _hub(part: str = "") -> Any:
    try:
        return importlib.import_module(f"huggingface_hub{part}")
    except ImportError:
        raise FitError("--fetch needs huggingface_hub. Install it beside the job.") from None


def _first_bytes(url: str, count: int) -> bytes:
    utils = _hub(".utils")
    session = utils.get_session()
    headers = utils.build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
    response = session.get(url, headers=headers, timeout=60)
    utils.hf_raise_for_status(response)
    return bytes(response.content[:count])


def _write_shapes(url: str, path: Path) -> None:
    """The file gets its real header and length. The rest is a hole, which takes no disk."""
    (length,) = struct.unpack("<Q", _first_bytes(url, 8))
    if length > _LARGEST_HEADER:
        raise ValueError(f"{path.name} is not a safetensors file")
    start = _first_bytes(url, 8 + length)
    entries = [each for name, each in json.loads(start[8:]).items() if name != "__metadata__"]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(start)
        file.truncate(len(start) + max((each["data_offsets"][1] for each in entries), default=0))


def _download(model: str, target: Path) -> None:
    hub = _hub()
    info = hub.model_info(model)
    names = [each.rfilename for each in info.siblings]
    if not any(name.endswith(".safetensors") for name in names):
        raise ValueError("it has no safetensors weights, whose shapes could be read alone")
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        folder = Path(scratch, target.name)
        snapshot = folder / "snapshots" / info.sha
        for name in names:
            if not (snapshot / name).resolve().is_relative_to(folder.resolve()):
                raise ValueError(f"it names a file outside itself, {name!r}")
            if name.endswith(".safetensors"):
                _write_shapes(hub.hf_hub_url(model, name, revision=info.sha), snapshot / name)
            elif name.endswith(_SMALL_FILES):
                hub.hf_hub_download(model, name, revision=info.sha, cache_dir=scratch)
        (folder / "refs").mkdir(exist_ok=True)
        (folder / "refs/main").write_text(info.sha)
        folder.rename(target)


def fetch(model: str, cache: Path) -> Path:
    """The model's folder, in the layout of Hugging Face's cache. It is downloaded once."""
    try:
        _hub(".utils").validate_repo_id(model)
        target = cache / f"models--{model.replace('/', '--')}"
        if not target.exists():
            cache.mkdir(parents=True, exist_ok=True)
            _download(model, target)
    except FitError:
        raise
    except Exception as error:  # each release of the library has other errors for HTTP
        reason = str(error).strip().partition("\n")[0]
        raise FitError(
            f"cannot fetch {model!r}: {reason}. Check the name, and HF_TOKEN if the model is gated."
        ) from None
    return target


def variables(fetched: list[Path], folder: Path) -> dict[str, str]:
    """Fills the empty folder with links, so that the job sees these models over the user's own."""
    own = Path(_hub(".constants").HF_HUB_CACHE)
    entries = {path.name: path for path in (*own.glob("*--*"), *fetched)}
    for name, path in entries.items():
        (folder / name).symlink_to(path.absolute())
    return {"HF_HUB_CACHE": str(folder), "HF_HUB_OFFLINE": "1"}
