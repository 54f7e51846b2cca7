"""The optional files beside an encoder's weights. One that could not be fetched is never taken to be absent."""

import json
import logging
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError

from hf_incremental.errors import CheckpointError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceFiles:
    """Of a folder or a Hub id."""

    place: str
    revision: str | None = None

    def path(self, name: str) -> Path | None:
        if Path(self.place).is_dir():
            return path if (path := Path(self.place, name)).is_file() else None
        try:
            return Path(hf_hub_download(self.place, name, revision=self.revision))
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:  # The client passes on the errors of whichever HTTP library it is built on.
            if isinstance(error, LocalEntryNotFoundError) and (
                _is_404(error.__cause__) or self._counts_as_absent(name)
            ):
                return None
            raise CheckpointError(
                f"{name} of {self.place} could not be fetched, and the encoder's features depend on it. Try again, "
                f"or name a `pooling` in `attach_ssfn_head`.\n{error}"
            ) from error

    def json(self, name: str, kind: type = dict) -> Any:
        """An empty `kind` if there is no such file."""
        if (path := self.path(name)) is None:
            return kind()
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
        except ValueError as error:
            raise CheckpointError(f"Expected JSON in {path}, but could not read it ({error}). Repair it.") from None
        if not isinstance(content, kind):
            raise CheckpointError(f"Expected a {kind.__name__} in {path}, but got {content!r:.50}. Repair it.")
        return content

    def _counts_as_absent(self, name: str) -> bool:
        """The cache remembers a file that the Hub lacked. Offline, a whole snapshot cannot be told from a part."""
        if try_to_load_from_cache(self.place, name, revision=self.revision) is not None:
            return True
        if is_offline_mode():
            logger.warning(f"The offline copy of {self.place} has no {name}. If the Hub has one, download it first.")
        return is_offline_mode()


def _is_404(error: BaseException | None) -> bool:
    """A mirror answers without the header by which the Hub says that a file is absent."""
    return isinstance(error, HfHubHTTPError) and error.response.status_code == HTTPStatus.NOT_FOUND
