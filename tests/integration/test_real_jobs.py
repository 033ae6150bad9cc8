"""The README's three jobs and the DeepSpeed example, on real text. Each is killed and resumed, and warns of nothing.

As a script, it runs one job in the working directory, from its checkpoint if there is one.
"""

import json
import logging
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch

from curriculum_sampler import CurriculumLoader, CurriculumSampler, TokenWindows, one_pass

from ranks import free_port
from support import ROOT, environment, python

LINES = [line.strip().encode() for topic in topics.values() for line in topic.splitlines() if len(line.strip()) > 8]
SAVED_EVERY = 10
KILLED_AT = 27


def masked_at_random(lines):
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(list(line)) for line in lines], batch_first=True)
    return tokens * (torch.rand(tokens.shape) > 0.1)


def fine_tune():
    lines = LINES[:1000]
    sampler = CurriculumSampler(
        one_pass("length"), len(lines), micro_batch_size=8, scores={"length": list(map(len, lines))}
    )
    return CurriculumLoader(lines, sampler, collate_fn=masked_at_random, num_workers=2)


def pretrain():
    np.frombuffer(b"\n".join(LINES), "uint8")[:60_000].astype("uint16").tofile("web.bin")
    data = TokenWindows("web.bin", 128, dtype="uint16")
    config = {"data_sampling": {"total_tokens": "200K", "batch_schedule": "0:8 10K:16"}}
    return CurriculumLoader(data, CurriculumSampler(config, len(data), lengths=data.lengths), num_workers=2)


def rl():
    config = {"data_sampling": {"sample_results": {"enabled": True}, "total_steps": 80}}
    sampler = CurriculumSampler(config, 300, micro_batch_size=64, num_generations=8)
    prompts = [(number, torch.tensor(list(line[:8]))) for number, line in enumerate(LINES[:300])]
    return CurriculumLoader(prompts, sampler, num_workers=2)


def next_byte_loss(model, loader, tokens):
    return torch.nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:], ignore_index=0)


def policy_loss(model, loader, batch):
    """The model guesses a prompt's last byte. A letter earns a reward for its format."""
    ids, tokens = batch
    policy = torch.distributions.Categorical(logits=model(tokens[:, -2]))
    guesses = policy.sample()
    rewards = (guesses == tokens[:, -1]) + 0.5 * ((guesses >= ord("a")) & (guesses <= ord("z")))
    loader.report_samples(ids, rewards)
    advantages = rewards - rewards.view(-1, 8).mean(dim=1).repeat_interleave(8)
    return -(policy.log_prob(guesses) * advantages).mean()


JOBS = {"fine_tune": (fine_tune, next_byte_loss), "pretrain": (pretrain, next_byte_loss), "rl": (rl, policy_loss)}


def train(job, killed_at):
    make_loader, loss_of = JOBS[job]
    torch.manual_seed(0)
    model = torch.nn.Embedding(256, 256)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    loader = make_loader()
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if Path("saved.pt").exists():
        saved = torch.load("saved.pt")
        torch.set_rng_state(saved["generator"])
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    for batch in loader.until_done():
        step = loader.sampler.curriculum_step
        if step == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        loss = loss_of(model, loader, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(json.dumps([step, loss.item()]), flush=True)
        if step % SAVED_EVERY == 0:
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save(states | {"generator": torch.get_rng_state()}, "saved.pt")


@pytest.mark.parametrize("job", JOBS)
def test_a_readme_job(job, tmp_path):
    def run(folder, killed_at=0):
        (tmp_path / folder).mkdir(exist_ok=True)
        done = python(__file__, job, killed_at, cwd=tmp_path / folder, code=-signal.SIGKILL if killed_at else 0)
        assert done.stderr == ""
        return [json.loads(line) for line in done.stdout.splitlines()]

    whole = run("whole")
    assert run("resumed", KILLED_AT) == whole[: KILLED_AT - 1]
    assert run("resumed") == whole[20:]
    assert [loss for _, loss in whole[20:40]] != [loss for _, loss in whole[:20]]
    assert len(whole) >= 80


def test_the_deepspeed_example(tmp_path):
    def launch(folder, steps):
        rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
        variables = environment(GLOO_SOCKET_IFNAME="lo", MASTER_PORT=str(free_port()), **rank)
        command = [sys.executable, "-u", "-c", WITH_MARKED_WARNINGS, str(tmp_path / folder), str(steps)]
        return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def steps_of(process, killed_at=None):
        printed = []
        for line in process.stdout:
            assert not line.startswith("ours:"), line
            printed += [line] if line.startswith("step ") else []
            if line.startswith(f"step {killed_at} "):
                process.kill()
        assert process.wait() == (0 if killed_at is None else -signal.SIGKILL)
        return printed

    first = steps_of(launch("resumed", 1000), killed_at=7)
    rest = steps_of(launch("resumed", 10))
    saved_step = int(re.match(r"step (\d+)", rest[0])[1]) - 1
    whole = steps_of(launch("whole", saved_step + 10))
    assert saved_step >= 5
    assert first[: 4 * saved_step] + rest == whole


WITH_MARKED_WARNINGS = f"""
import logging, runpy
handler = logging.StreamHandler()
handler.setLevel(logging.WARNING)
handler.setFormatter(logging.Formatter("ours: %(message)s"))
logging.getLogger("curriculum_sampler").addHandler(handler)
runpy.run_path({str(ROOT / "examples" / "train_deepspeed.py")!r})
"""

if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    train(sys.argv[1], int(sys.argv[2]))
