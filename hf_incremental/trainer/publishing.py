"""How a trainer saves and pushes."""

import os
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from transformers.trainer_utils import HubStrategy

from hf_incremental.architecture import is_ssfn, unwrapped
from hf_incremental.checkpoint.layout import FOLDER
from hf_incremental.checkpoint.lineage import lineage_of
from hf_incremental.checkpoint.locate import ORIGIN, attached
from hf_incremental.checkpoint.reporting import reported
from hf_incremental.checkpoint.save import RefusedSave, rescued, save_checkpoint, saving, write_model
from hf_incremental.checkpoint.succession import lost_change
from hf_incremental.config import IncrementalConfig
from hf_incremental.errors import IncrementalError
from hf_incremental.hub.card import model_card
from hf_incremental.hub.edits import CARD
from hf_incremental.hub.push import push
from hf_incremental.hub.repository import Repository, explained
from hf_incremental.hub.upload import Upload, check_base
from hf_incremental.trainer.part import TrainerPart

# `Trainer`'s arguments for a card, and the metadata that each fills. It has no use for the others.
_METADATA = {"language": "language", "license": "license", "tags": "tags", "dataset_tags": "datasets"}
_UNUSED = ("model_name", "finetuned_from", "tasks", "dataset", "dataset_args", "dataset_name")


class Publishing(TrainerPart):
    """The part of `IncrementalTrainerMixin` that writes checkpoints. It replaces all of `Trainer`'s pushing, which
    would upload the whole output folder, with the replay rows and a pickle that holds the token."""

    _deferred_saves: set[Path]

    def save_model(
        self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False, *, overwrite: bool = False
    ) -> None:
        """Save the model, its processor and its incremental state, whole or not at all.

        Args:
            output_dir: By default that of the `TrainingArguments`.
            overwrite: Save even if that undoes a deletion or another edit in the folder's checkpoint, or a task that
                was saved to the model's own folder since it was loaded.
        """
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        own_folder = folder if self.args.should_save else None
        if self.is_in_train:
            # A callback's save at the end, or over a checkpoint, waits until there is a state to go with the weights.
            if not _internal_call and (self.control.should_training_stop or (folder / FOLDER).exists()):
                self._deferred_saves.add(folder)
                return
            with self._loop.whole.meanwhile() if self._loop and self._loop.whole else saving(self.model, self.args):
                write_model(self.model, self._processor, own_folder, resumable=True)
            return
        if self._task:
            self._finish()
        # A script that is run again replaces its earlier result, as under `Trainer`.
        origins = (self.model.config.name_or_path, getattr(unwrapped(self.model), ORIGIN, None))
        in_place = any(origin and Path(origin).resolve() == folder.resolve() for origin in origins)
        objection = partial(lost_change, folder, attached(self.model), only_edits=not in_place)
        with saving(self.model, self.args):
            try:
                save_checkpoint(self.model, self._processor, own_folder, None if overwrite else objection)
            except RefusedSave as error:
                raise rescued(error, self.model, self._processor, folder) from None
        if own_folder and self.args.push_to_hub and not _internal_call:
            self._push(folder)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Create the repository, private unless asked otherwise, and prove the right to write to it."""
        if self.args.should_save:
            self._repository(token, None, private)

    def push_to_hub(
        self,
        commit_message: str | None = None,
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        *,
        repo_id: str | None = None,
        create_pr: bool = False,
        hub_rows: str | None = None,
        overwrite: bool = False,
        base_model: str | None = None,
        **card: Any,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Save to `output_dir`, and push that checkpoint and its card in one commit, tagged `task-N`.

        Args:
            commit_message, blocking, token, revision: As for `Trainer`.
            private: Whether a new repository is private. By default it is.
            repo_id: For this push, in place of `hub_model_id`.
            create_pr: Open a pull request, and leave the branch and the tags as they are.
            hub_rows: For this push, in place of `IncrementalConfig.hub_rows`.
            overwrite: Push even if the repository holds a model that this one was not continued from.
            base_model: The Hub id of a base model that was loaded from a folder.
            **card: `language`, `license`, `tags` and `dataset_tags`, as for `Trainer`.

        Returns:
            The commit, or its future if not `blocking`. None on a process that does not save.
        """
        metadata = self._metadata(card)
        if self.is_in_train:
            raise IncrementalError("Weights from the middle of a task have no state, so push once `train` has ended.")
        self.save_model(_internal_call=True)
        if not self.args.should_save:
            return None
        options = {"message": commit_message, "overwrite": overwrite, "metadata": metadata}
        base_model = base_model or card.get("finetuned_from")
        return self._push(
            Path(self.args.output_dir),
            (token, revision, private, repo_id, create_pr),
            hub_rows,
            base_model,
            blocking,
            **options,
        )

    def create_model_card(self, **card: Any) -> None:
        """Save, and write the card to `output_dir`, where it can be edited before a push."""
        # TRL asks for one at each intermediate checkpoint.
        if self.is_in_train:
            return
        self.save_model(_internal_call=True)
        if not self.args.should_save:
            return
        upload = self._upload(Path(self.args.output_dir), self.incremental.hub_rows, card.get("finetuned_from"))
        path, tag = upload.folder / CARD, f"task-{len(upload.manifest['tasks'])}"
        with reported(f"{path} cannot be written"):
            earlier = [path.read_text(encoding="utf-8")] if path.exists() else []
            path.write_text(
                model_card(upload, self._repository_name(), earlier, self._metadata(card), tag), encoding="utf-8"
            )

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """An intermediate checkpoint has no state, so the finished task is pushed in its place."""
        if self.args.hub_strategy != HubStrategy.END:
            self._deferred_saves.add(Path(self.args.output_dir))

    def _check_push(self) -> None:
        """What would refuse the push is found before any work."""
        if not (self.args.push_to_hub and self.args.should_save):
            return
        for adapter in getattr(self.model, "peft_config", {}).values():
            check_base(adapter.base_model_name_or_path)
        repository = self._repository(private_rows=self.incremental.hub_rows == "private" and self._will_store_rows())
        with explained(f"Cannot push to {repository.id}"):
            repository.check_parent(repository.head(), *lineage_of(self.model))

    def _will_store_rows(self) -> bool:
        state = attached(self.model)
        return not is_ssfn(self.model) and self.incremental.after(state.settings if state else None).replay != "none"

    def _push(
        self,
        folder: Path,
        target: tuple[Any, ...] = (),
        hub_rows: str | None = None,
        base_model: str | None = None,
        blocking: bool = True,
        **options: Any,
    ) -> CommitInfo | Future[CommitInfo]:
        rows = IncrementalConfig(hub_rows=hub_rows or self.incremental.hub_rows).hub_rows
        upload = self._upload(folder, rows, base_model)
        repository = self._repository(*target, private_rows=upload.has_rows and rows == "private")
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        options.setdefault("metadata", self._metadata({}))
        send = partial(push, upload, repository, **options)
        return send() if blocking else repository.api.run_as_future(send)

    def _upload(self, folder: Path, hub_rows: str, base_model: str | None) -> Upload:
        if not attached(self.model):
            raise IncrementalError("The model has learned no task, so it has no incremental state. Call `train` first.")
        return Upload(folder, hub_rows, base_model)

    def _repository_name(self) -> str:
        return str(self.args.hub_model_id or self.hub_model_id or Path(self.args.output_dir).absolute().name)

    def _repository(
        self,
        token: str | None = None,
        branch: str | None = None,
        private: bool | None = None,
        name: str | None = None,
        create_pr: bool = False,
        *,
        private_rows: bool = False,
    ) -> Repository:
        args = self.args
        private = args.hub_private_repo if private is None else private
        branch, token = branch or args.hub_revision, token or args.hub_token
        repository = Repository(name or self._repository_name(), branch, token, private, private_rows, create_pr)
        self.hub_model_id: str | None = self.hub_model_id if name else repository.id
        return repository

    def _metadata(self, card: dict[str, Any]) -> dict[str, Any]:
        if unknown := sorted(card.keys() - {*_METADATA, *_UNUSED}):
            raise IncrementalError(f"Neither a push nor a model card takes the argument `{unknown[0]}`.")
        metadata = {key: card[name] for name, key in _METADATA.items() if card.get(name)}
        tags = metadata.get("tags", [])
        return metadata | {"tags": [*([tags] if isinstance(tags, str) else tags), *(self.model.model_tags or ())]}
