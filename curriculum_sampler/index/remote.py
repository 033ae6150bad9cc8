"""An index behind a URL. It is fetched once, since a run reads it at random places."""

import re

from curriculum_sampler.errors import IndexFileError
from curriculum_sampler.support.cache import default_folder
from curriculum_sampler.support.files import digest
from curriculum_sampler.support.remote import RemotePath

_KIND_OF_FILE = re.compile(r"(_index_to_sample(_percentile_merged)?|_index_to_metric|_sample_to_metric)$")
_SMALL_SIBLINGS = ("_index_to_digests.json", "_sample_to_window.json")


def fetched_prefix(url: str) -> str:
    """Give the prefix of a local copy. It also has the files that say what the index's scores are, and what of."""
    asked = RemotePath(re.sub(r"\.(bin|idx|npy)$", "", url))
    stem = _KIND_OF_FILE.sub("", asked.name)
    wanted = (f"{asked.name}.", f"{stem}_index_to_metric.", *(stem + suffix for suffix in _SMALL_SIBLINGS))
    try:
        files = asked.with_name(f"{stem}*").matches()
        if not any(file.name.startswith(f"{asked.name}.") for file in files):
            raise IndexFileError(f"There is no {asked}.idx.", "Check the URL.")
        folder = default_folder() / "indexes" / digest([(file.url, *file.version()) for file in files])
        for file in files:
            if file.name.startswith(wanted):
                file.fetch_to(folder / file.name)
    except OSError as error:
        raise IndexFileError(
            f"Cannot fetch {asked} to {default_folder()}: {error.strerror}.",
            "Check the URL and the disk's space. Give keys and an endpoint through fsspec's own config or variables.",
        ) from None
    return str(folder / asked.name)
