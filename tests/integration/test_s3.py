"""Token files and indexes on a real S3 server on loopback, which is moto's."""

import pickle
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import s3fs

from curriculum_sampler import (
    AnalysisError,
    CurriculumLoader,
    CurriculumSampler,
    IndexFileError,
    TokenDocuments,
    TokenWindows,
    analyze,
)

from ranks import free_port
from support import TESTS, config, metric, paths

EOS = 9


@contextmanager
def serving(port):
    """Give the storage options of a server with an empty bucket."""
    line = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    options = {"key": "dummy", "secret": "dummy-secret", "endpoint_url": f"http://127.0.0.1:{port}"}
    options |= {"client_kwargs": {"region_name": "eu-west-1"}, "config_kwargs": {"retries": {"max_attempts": 0}}}
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        try:
            while "Running on" not in server.stderr.readline():
                assert server.poll() is None
            server.stderr.close()
            storage(options).mkdir("bucket")
            yield options
        finally:
            server.kill()


def storage(options):
    return s3fs.S3FileSystem(**options, skip_instance_cache=True)


@pytest.fixture(scope="module")
def shared_server():
    with serving(free_port()) as options:
        yield options


@pytest.fixture(autouse=True)
def _shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    Path("web").mkdir()
    for number in range(3):
        np.random.default_rng(number).integers(EOS, 40, 80_000, np.uint16).tofile(f"web/{number}.bin")


@pytest.fixture
def options(shared_server, _shards):
    upload(shared_server, "web")
    return shared_server


def upload(options, folder, to=None):
    for path in Path(folder).rglob("*.*"):
        storage(options).put_file(str(path), f"bucket/{to or folder}/{path.relative_to(folder)}")


def loader_of(data, **keywords):
    sampler = CurriculumSampler(None, len(data), 8, lengths=data.lengths, total_steps=6)
    return CurriculumLoader(data, sampler, **keywords)


def listed(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("start_method", [None, "fork", "spawn"])
def test_the_batches_are_those_from_disk(options, start_method):
    remote = TokenWindows("s3://bucket/web/*.bin", 64, "uint16", storage_options=options)
    workers = {"num_workers": 2, "multiprocessing_context": start_method} if start_method else {}
    local = loader_of(TokenWindows("web/*.bin", 64, "uint16"))
    right = listed([next(iter(local))])
    resumed = loader_of(remote, **workers)
    resumed.load_state_dict(local.state_dict())
    assert listed(resumed) == listed(local) != right
    assert remote.where(1250) == ("s3://bucket/web/1.bin", 0)
    assert "dummy-secret" not in repr(remote) + str(pickle.dumps(resumed.sampler))


def test_each_format_and_its_documents_are_those_from_disk(options):
    folder = TESTS / "fixtures" / "token-files"
    upload(options, folder, "formats")
    np.save("a.npy", np.arange(100, 200))
    storage(options).put_file("a.npy", "bucket/a.npy")
    megatron = next(folder.glob("*.idx")).with_suffix("")
    for local, url in ((megatron, f"formats/{megatron.name}"), ("a.npy", "a.npy")):
        remote = TokenWindows(f"s3://bucket/{url}", 4, storage_options=options)
        assert listed(remote) == listed(TokenWindows(local, 4))
    remote = TokenDocuments(f"s3://bucket/formats/{megatron.name}", 16, storage_options=options)
    assert listed(remote) == listed(TokenDocuments(megatron, 16))
    remote = TokenDocuments("s3://bucket/web/*.bin", 16, "uint16", EOS, storage_options=options)
    local = TokenDocuments("web/*.bin", 16, "uint16", EOS)
    assert listed(remote.__getitems__(range(0, 999, 50))) == listed(local.__getitems__(range(0, 999, 50)))
    assert remote.lengths.tolist() == local.lengths.tolist()


def test_an_index_is_fetched_once(options, monkeypatch):
    import fsspec.config

    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    data = TokenWindows("s3://bucket/web/*.bin", 64, "uint16")

    def sampler_on(folder, lengths=data.lengths):
        keys = {key: path.replace("scores", folder, 1) for key, path in paths(Path("scores"), "voc").items()}
        return CurriculumSampler(config({"voc": metric(low=215, high=300) | keys}), len(lengths), 8, lengths=lengths)

    analyze(data, ["voc"], "scores")
    upload(options, "scores")
    remote = sampler_on("s3://bucket/scores")
    fetched = {path: path.stat().st_mtime_ns for path in Path("cache").rglob("voc*")}
    assert next(iter(pickle.loads(pickle.dumps(remote)))) == next(iter(remote)) == next(iter(sampler_on("scores")))
    assert {path: path.stat().st_mtime_ns for path in Path("cache").rglob("voc*")} == fetched != {}
    assert b"s3://bucket/scores" in pickle.dumps(remote)
    with pytest.raises(IndexFileError, match="other windows"):
        sampler_on("s3://bucket/scores", TokenWindows("web/*.bin", 32, "uint16").lengths)
    with pytest.raises(IndexFileError, match="There is no s3://bucket/none"):
        sampler_on("s3://bucket/none")


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_file_that_changes_is_an_error_that_loses_no_position(options, num_workers):
    right = listed(loader_of(TokenWindows("web/*.bin", 64, "uint16")))
    loader = loader_of(
        TokenWindows("s3://bucket/web/*.bin", 64, "uint16", storage_options=options), num_workers=num_workers
    )
    next(iter(loader))
    tokens = np.fromfile("web/1.bin", np.uint16)
    tokens[30_000] += 1
    storage(options).pipe("bucket/web/1.bin", tokens.tobytes())
    with pytest.raises(AnalysisError, match="s3://bucket/web/1.bin has changed"):
        list(loader)
    local = loader_of(TokenWindows("web/*.bin", 64, "uint16"))
    local.load_state_dict(loader.state_dict())
    assert listed(local) == right[1:]


def test_a_server_that_goes_away_is_an_error_that_loses_no_position():
    right = listed(loader_of(TokenWindows("web/*.bin", 64, "uint16")))
    port = free_port()
    with serving(port) as options:
        upload(options, "web")
        loader = loader_of(TokenWindows("s3://bucket/web/*.bin", 64, "uint16", storage_options=options))
        assert next(iter(loader)).tolist() == right[0]
    with pytest.raises(AnalysisError, match="Cannot read s3://bucket/web/.* any more.*No batch is lost"):
        list(loader)
    with serving(port) as options:
        upload(options, "web")
        assert listed(loader) == right[1:]


def test_a_url_that_leads_nowhere_is_named(options):
    for url in ("s3://bucket/none/*.bin", "s3://none/a.bin", "s3://bucket/web", "nowhere://a.bin"):
        with pytest.raises(AnalysisError, match=url.replace("*", ".")):
            TokenWindows(url, 64, "uint16", storage_options=options)
