"""Folders and archives give the verdict that their files give."""

import gzip
import io
import os
import pickle
import tarfile
import zipfile

import pytest
from explaining import GIB, TRACEBACK, alarm, oom, report, run

FRAMES = [{"filename": "/home/ada/net.py", "line": 41, "name": "forward"}]
BLOCK = {"address": 0, "size": GIB, "requested_size": GIB, "state": "active_allocated", "frames": FRAMES}
SNAPSHOT = {
    "segments": [{"device": 0, "address": 0, "total_size": GIB, "stream": 0, "blocks": [BLOCK]}],
    "device_traces": [[{"action": "oom", "size": GIB // 2, "device_free": 0, "stream": 0, "frames": FRAMES}]],
}
LOG = (TRACEBACK + oom(live=11, idle=4)).encode()


def tar(files, mode="w"):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode=mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def zipped(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return packed.getvalue()


PACKERS = {
    "tar": tar,
    "tar.gz": lambda files: tar(files, "w:gz"),
    "zip": zipped,
    "a tar.gz in a zip": lambda files: zipped({"inner.tgz": tar(files, "w:gz")}),
}
BESIDE_THE_LOG = {
    "out/rank0.log": b"step 1\n",
    "out/train.py": f'MESSAGE = """{oom(request=40)}"""'.encode(),
    "out/.cache/old.log": oom(request=40).encode(),
    "out/weights.safetensors": b"\x10" + bytes(7) + oom(request=40).encode(),
    "out/last.pt": zipped({"last/data.pkl": oom(request=40).encode()}),
}


def folder(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


@pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
def test_a_snapshot_that_holds_a_failure_is_found_in_an_archive(pack):
    data = pickle.dumps(SNAPSHOT)
    assert alarm(pack({"rank0.pickle": data}))["figures"] == alarm(data)["figures"]


@pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
def test_only_the_logs_of_an_archive_are_evidence(pack):
    finding = alarm(pack(BESIDE_THE_LOG | {"out/rank1.log.gz": gzip.compress(LOG)}))
    assert finding["kind"] == "fragmentation"
    assert finding["details"][-1].endswith("/out/rank1.log.gz")


def test_a_folder_is_read_past_its_pipes_loops_and_bad_files(tmp_path):
    folder(tmp_path, BESIDE_THE_LOG | {"out/rank1.log": LOG, "cut.pickle": pickle.dumps(SNAPSHOT)[:-20]})
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path)
    found = report(files=[tmp_path])
    assert [finding["kind"] for finding in found["findings"]] == ["fragmentation"]
    assert any("cut.pickle was not read" in notice for notice in found["notices"])


def test_many_logs_without_a_failure_get_one_notice():
    [notice] = report(tar({f"{rank}.log": b"step 1\n" for rank in range(40)}))["notices"]
    assert "and 37 more" in notice


def test_an_archive_that_was_cut_off_is_read_as_far_as_it_goes():
    found = report(tar({"a.log": LOG, "b.bin": os.urandom(100_000), "c.log": LOG}, "w:gz")[:50_000])
    assert found["findings"][0]["kind"] == "fragmentation"
    assert any("truncated" in notice for notice in found["notices"])


def huge_member():
    member = tarfile.TarInfo("endless.log")
    member.size = 33 * GIB
    return member.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: zipped({}), "it holds no log or snapshot"),
        (lambda: zipped({"a.log": LOG})[:-30], "zip archive is damaged"),
        (lambda: BESIDE_THE_LOG["out/last.pt"], "a checkpoint from torch.save"),
        (lambda: tar({"run/1/000001.segment": b"\x89vramscope\r\n"}), "`vramscope report`"),
        (lambda: zipped({str(index): b"" for index in range(10_001)}), "more than 10,000 files"),
        (huge_member, "more than 32 GiB"),
        (lambda: tar({"a": tar({"b": tar({"c": tar({"d": LOG})})})}), "nested more than 3 deep"),
    ],
    ids=range(7),
)
def test_what_is_empty_damaged_or_past_a_limit_is_refused(make, reason):
    done = run("-", text=make())
    assert (done.returncode, done.stdout) == (2, b"")
    assert reason in done.stderr.decode()
