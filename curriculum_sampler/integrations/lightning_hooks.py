"""What the callback does, for both of Lightning's packages: restore a `CurriculumLoader` from any checkpoint.

Lightning saves a loader's state itself, but loads it only when it resumes inside an epoch. After a checkpoint from an
epoch's end, its default, the curriculum would start over in silence. So the package registers this callback through
Lightning's entry point for callbacks. It does nothing in a Trainer that has no `CurriculumLoader`.
"""

from typing import Any

from curriculum_sampler.checkpoint.envelope import encode
from curriculum_sampler.loader import CurriculumLoader
from curriculum_sampler.stream.cursor import Position


class RestoreLoaders:
    def __init__(self) -> None:
        self._saved: list[Any] | None = None
        self._trained: dict[int, Position] = {}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._saved = _loader_states(checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        saved, self._saved = self._saved, None
        if saved is not None:
            for place, loader in _our_loaders(trainer).items():
                if place >= len(saved):
                    loader.sampler.messenger.warn_no_saved_position(trainer.ckpt_path)
                elif trainer.fit_loop._combined_loader_states_to_load:  # else Lightning has loaded it
                    loader.load_state_dict(saved[place])
        self._note_positions(trainer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._note_positions(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """A save on an exception comes after a batch was fetched and before it was trained on: it is still to do."""
        progress = trainer.fit_loop.epoch_loop.batch_progress.current
        states, loaders = _loader_states(checkpoint), _our_loaders(trainer)
        if states and progress.ready > progress.processed:
            for place in loaders.keys() & self._trained.keys():
                states[place] = encode(loaders[place].sampler.cursor.curriculum, self._trained[place])

    def _note_positions(self, trainer: Any) -> None:
        self._trained = {place: loader.sampler.bind().position for place, loader in _our_loaders(trainer).items()}


def _loader_states(checkpoint: dict[str, Any]) -> list[Any]:
    states: list[Any] = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader", [])
    return states


def _our_loaders(trainer: Any) -> dict[int, CurriculumLoader]:
    """By their place among the loaders whose state Lightning saves."""
    combined = getattr(trainer.fit_loop, "_combined_loader", None)
    stateful = [each for each in getattr(combined, "flattened", ()) if hasattr(each, "load_state_dict")]
    return {place: each for place, each in enumerate(stateful) if isinstance(each, CurriculumLoader)}
