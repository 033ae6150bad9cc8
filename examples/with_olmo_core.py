"""Our loader for OLMo-core 3.0's `Trainer`. Give it as `data_loader`, with a duration in steps or tokens."""

import torch
from olmo_core.data import DataCollator, TextDataLoaderBase
from olmo_core.distributed.utils import get_rank, get_world_size

from curriculum_sampler import CurriculumLoader, CurriculumSampler


class OlmoLoader(TextDataLoaderBase):
    """`data` is a `TokenWindows` with no overlap. OLMo-core splits a rank's batch by itself, so there is one a step."""

    total_batches = None  # the whole run is one of its epochs

    def __init__(self, config, data, windows_per_step, work_dir, group=None):
        rank, world_size = get_rank(group), get_world_size(group)
        tokens_per_step = windows_per_step * data.length
        placement = {"dp_rank": rank, "dp_world_size": world_size}
        super().__init__(collator=DataCollator(0), work_dir=work_dir, global_batch_size=tokens_per_step, **placement)
        micro = windows_per_step // world_size
        options = {"sources": data.sources, "lengths": data.lengths, "drop_last": True}  # its batches have one shape
        sampler = CurriculumSampler(config, len(data), micro, 1, rank, world_size, **options)
        self.loader = CurriculumLoader(data, sampler)

    def _iter_batches(self):
        return ({"input_ids": windows} for windows in self.loader.until_done())

    def get_mock_batch(self):
        return {"input_ids": torch.zeros(self.loader.sampler.micro_batch_size, self.loader.dataset.length, dtype=int)}

    def reshuffle(self, epoch=None, **_):
        self._epoch = epoch

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state_dict):
        self.loader.load_state_dict(state_dict)
