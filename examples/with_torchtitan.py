"""Our loader for torchtitan 0.3. Make `TitanLoader.Config(...)` the `dataloader` of the trainer's config."""

from dataclasses import dataclass

from torchtitan.components.dataloader import BaseDataLoader

from curriculum_sampler import CurriculumLoader, CurriculumSampler, TokenWindows


class TitanLoader(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        curriculum: str  # a config file, whose train_batch_size is the trainer's global batch
        eos: int
        dtype: str = "uint32"

    def __init__(self, config, *, dp_world_size, dp_rank, seq_len, local_batch_size, **_):
        data = TokenWindows(config.dataset_path, seq_len, config.dtype, overlap=1, key="input", eos=config.eos)
        options = {"rank": dp_rank, "world_size": dp_world_size, "lengths": data.lengths, "drop_last": True}
        self.loader = CurriculumLoader(
            data, CurriculumSampler(config.curriculum, len(data), local_batch_size, **options)
        )

    def __iter__(self):
        for batch in self.loader.until_done():
            inputs = {"input": batch["input"][:, :-1], "positions": batch["position_ids"][:, :-1]}
            yield inputs, batch["labels"][:, 1:]

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state_dict):
        self.loader.load_state_dict(state_dict)
