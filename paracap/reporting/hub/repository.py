"""A model repository on the Hub. Each push is one commit, so it never holds half of a model.

`HfApi.upload_folder` is not used: with Xet it may split a push into several commits, and cannot be cancelled.
"""

import logging
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, validate_repo_id

from paracap import runs
from paracap.common.errors import UserError
from paracap.reporting.hub import retrying
from paracap.reporting.hub.contents import Files, list_model_files
from paracap.reporting.hub.retrying import retry_request, set_request_timeout
from paracap.reporting.hub.usage import insert_repo_id

logger = logging.getLogger(__name__)

PRESERVED_FILES = {".gitattributes", "LICENSE"}  # They belong to the repository, not to a model in it.


class UnsafePushError(UserError):
    """A push would overwrite or expose something, so it is not retried."""


@dataclass
class Repository:
    source: Path
    """The first argument of `paracap publish`: a run directory or a recipe name."""
    marker: str
    """The name of the empty file that identifies `source` in the repository."""
    name: str
    private: bool = True
    replace: bool = False
    reveal: bool = False

    def __post_init__(self) -> None:
        self.api = HfApi(token=True)
        set_request_timeout()

    def open(self) -> None:
        """Create the repository if needed, and check that this run may be pushed to it."""
        with self._wrap_errors(finished=False):
            retry_request(self._open)

    def push_checkpoint(self, directory: Path, step: int, should_continue: Callable[[], bool]) -> None:
        """Push a checkpoint. `should_continue` is polled until the commit, and cancels it."""

        def push() -> None:
            # Only a finished model has a recipe, and it is never overwritten.
            if should_continue() and runs.RECIPE not in self._list_files():
                public = runs.read_json(self.source / runs.ENVIRONMENT).get("public_data", False)
                files = list_model_files(directory, fingerprints=self.reveal or public)
                self._commit(files, f"Checkpoint at step {step}", should_continue)

        retry_request(push)

    def publish(self, files: Files) -> str:
        """Push `files`, which are a finished model and its card. Return the repository's URL."""
        card = cast(bytes, files[runs.CARD]).decode()
        with self._wrap_errors(finished=True):
            retry_request(self._open)
            retry_request(lambda: self._validate(card))
            logger.info(f"Pushing the model and its card to {self.name}.")
            files[runs.CARD] = insert_repo_id(card, self.name).encode()
            retry_request(lambda: self._commit(files, "Add the trained model and its card"))
        return f"{self.api.endpoint}/{self.name}"

    def _open(self) -> None:
        validate_repo_id(self.name)
        if "/" not in self.name:
            self.name = f"{self.api.whoami()['name']}/{self.name}"
        self.api.create_repo(self.name, private=self.private, exist_ok=True)
        self.api.auth_check(self.name, write=True)
        self._list_files()

    def _validate(self, card: str) -> None:
        """Validate the card's metadata before the upload. The client would do so only at the commit."""
        payload = {"content": card, "repoType": "model"}
        url = f"{self.api.endpoint}/api/validate-yaml"
        hf_raise_for_status(get_session().post(url, json=payload, headers=build_hf_headers(token=True)))

    def _list_files(self) -> set[str]:
        """Return the repository's files. Raise `UnsafePushError` if it is not safe to push to."""
        info = self.api.model_info(self.name, timeout=retrying.TIMEOUT)
        files = {file.rfilename for file in info.siblings or ()} - PRESERVED_FILES
        if self.marker in files:
            return files
        if files and not self.replace:
            raise UnsafePushError(
                f"{self.name} holds files that are not from this run, such as {max(files)}. Choose another "
                f"repository, or replace them once the run has finished: {self._format_command()} --replace"
            )
        if self.private and not info.private:
            raise UnsafePushError(
                f"{self.name} exists and is public. Make it private, choose another repository, "
                "or agree to publish openly with --hub_private_repo false."
            )
        return files

    def _commit(self, files: Files, message: str, should_continue: Callable[[], bool] = lambda: True) -> None:
        files = files | {self.marker: b""}
        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        for addition in additions:  # For several at once, the client starts threads that delay an exit.
            if should_continue():
                self.api.preupload_lfs_files(self.name, [addition])
        present = self._list_files()  # Another run may have pushed during the upload.
        deletions = [CommitOperationDelete(name) for name in sorted(present - set(files)) if self.replace]
        if should_continue():
            self.api.create_commit(self.name, [*deletions, *additions], commit_message=message)

    def _format_command(self) -> str:
        options = {
            "--hub_private_repo false": not self.private,
            "--replace": self.replace,
            "--hub_reveal_data": self.reveal,
        }
        command = shlex.join(["paracap", "publish", str(self.source), self.name])
        return " ".join([command, *filter(options.get, options)])

    @contextmanager
    def _wrap_errors(self, *, finished: bool) -> Iterator[None]:
        try:
            yield
        except UnsafePushError:
            raise
        except UserError as error:
            hint = f"\nThe model is safe. To publish it: {self._format_command()}" if finished else ""
            raise UserError(f"Could not publish to {self.name}. {error}{hint}") from None
