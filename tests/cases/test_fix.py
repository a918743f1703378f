"""What `vramscope fix` does to files, and what it refuses. test_programs.py runs each program's edit."""

import os
import shutil
import subprocess
import sys

import pytest
from recorded import has_source

LEAK = """\
import sys, torch
if "--skip" in sys.argv:
    sys.exit(torch.rand(512, 512).dim() - 2)
torch.manual_seed(0)
weight = torch.ones(512, 512, requires_grad=True)
label, total = "caf\xe9", 0
for step in range(48):
    label = "\xe9"; total += (torch.rand(512, 512) * weight / len("\xe9")).mean()  # r\xe9sum\xe9
    if "--short" in sys.argv and step == 3:
        break
    if "--crash" in sys.argv and step == 47:
        sys.exit(3)
print(f"{total:.3f}")
"""
CURED = LEAK.replace(".mean()", ".mean().detach()")
ENVIRONMENT = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}


def vramscope(folder, *arguments):
    return subprocess.run(["vramscope", *arguments], cwd=folder, env=ENVIRONMENT, capture_output=True)


def recorded(folder, script):
    (folder / "train.py").write_bytes(script)
    done = vramscope(folder, "run", "--output", "before", "--", sys.executable, "train.py")
    assert b"`vramscope fix` makes this edit" in done.stderr, done.stderr
    (folder / "before.out").write_bytes(done.stdout)
    return folder / "train.py"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("job"), LEAK.encode())


@pytest.fixture
def script(job):
    """The recorded file, as it was when it ran."""
    job.unlink()
    job.write_bytes(LEAK.encode())
    return job


def test_many_small_leaks_add_up_to_an_error(record):
    lists = "".join(f"kept{index} = []\n" for index in range(60))
    stores = "".join(f"    kept{index}.append((weight * 2).sin().sum())\n" for index in range(60))
    script = (
        f"import torch\nweight = torch.ones(16384, requires_grad=True)\n{lists}for _ in range(30):\n{stores}"
    )
    run = record(script + "    weight.sum().backward()\n", options=["--fail-on", "error"], env=ENVIRONMENT)
    unreported = sum(finding["bytes"] for finding in run.report["findings"] if finding["severity"] == "note")
    assert (run.status, {alarm["applicability"] for alarm in run.alarms}) == (1, {"safe"})
    assert unreported < 32 << 20


def test_modules_that_make_no_tensor_are_part_of_the_proof(record, tmp_path):
    (tmp_path / "settings.py").write_text("TOKEN = 'hunter2'\n")
    (tmp_path / "log.py").write_text("rows = []\ndef note(value):\n    rows.append(value)\n")
    (tmp_path / "summary.py").write_text("from log import rows\ndef show():\n    print(rows[0])\n")
    script = """
        import log, settings, summary, torch
        weight = torch.ones(512, 512, requires_grad=True)
        for _ in range(48):
            log.note((weight * 2).exp().sin().mean())
        summary.show()
    """
    run = record(script, env=ENVIRONMENT)
    (alarm,) = run.alarms
    assert alarm["unsafe_because"].startswith("summary.py:3 prints the value")
    assert has_source(run.recording, "TOKEN = ''")
    assert not has_source(run.recording, "hunter2")


def test_the_file_keeps_its_mode_and_a_second_fix_is_refused(script):
    script.chmod(0o751)
    assert vramscope(script.parent, "fix", "before").returncode == 0
    assert (script.read_text("utf-8"), script.stat().st_mode & 0o777) == (CURED, 0o751)
    assert sorted(path.name for path in script.parent.glob("[!v]*")) == ["before", "before.out", "train.py"]
    again = vramscope(script.parent, "fix", "before")
    assert (again.returncode, script.read_text("utf-8")) == (2, CURED)
    assert b"has changed since it was recorded" in again.stderr


def test_diff_changes_nothing_and_is_a_patch(script):
    done = vramscope(script.parent, "fix", "before", "--diff")
    assert (done.returncode, script.read_text("utf-8")) == (0, LEAK)
    subprocess.run(["git", "apply", "-p0"], cwd=script.parent, input=done.stdout, check=True)
    assert script.read_text("utf-8") == CURED


@pytest.mark.parametrize(
    "save",
    [
        lambda text: ("# coding: latin-1\n" + text).encode("latin-1"),
        lambda text: text.replace("\n", "\r\n").replace("    ", "\t").rstrip().encode("utf-8-sig"),
    ],
    ids=["latin-1", "windows"],
)
def test_only_the_edited_bytes_change(tmp_path, save):
    script = recorded(tmp_path, save(LEAK))
    assert vramscope(tmp_path, "fix", "before").returncode == 0
    assert script.read_bytes() == save(CURED)


@pytest.mark.parametrize(("folder", "status", "text"), [("elsewhere", 0, CURED), ("site-packages", 2, LEAK)])
def test_a_link_is_followed_unless_it_leads_into_a_package(script, tmp_path, folder, status, text):
    (tmp_path / "site-packages/numpy-2.0.dist-info").mkdir(parents=True)
    (tmp_path / "elsewhere").mkdir()
    script.symlink_to(target := shutil.move(script, tmp_path / folder))
    assert vramscope(script.parent, "fix", "before").returncode == status
    assert (os.readlink(script), script.read_text("utf-8")) == (target, text)


def test_a_package_that_is_installed_in_any_folder_is_refused(script, tmp_path):
    (tmp_path / "train-1.0.dist-info").mkdir()
    (tmp_path / "train-1.0.dist-info" / "RECORD").write_text("train.py,sha256=0,1\n")
    script.symlink_to(shutil.move(script, tmp_path))
    done = vramscope(script.parent, "fix", "before")
    assert (done.returncode, script.read_text("utf-8")) == (2, LEAK)
    assert b"installed package" in done.stderr


def test_a_read_only_file_is_refused(script):
    script.chmod(0o444)
    done = vramscope(script.parent, "fix", "before")
    assert (done.returncode, script.read_text("utf-8")) == (2, LEAK)
    assert b"read-only" in done.stderr


def test_running_again_proves_the_edit(script):
    done = vramscope(script.parent, "fix", "before", "--", sys.executable, "train.py")
    assert (done.returncode, script.read_text("utf-8")) == (0, CURED)
    assert b"graph-retained at train.py:8: gone" in done.stderr
    assert done.stdout.endswith((script.parent / "before.out").read_bytes())


@pytest.mark.parametrize(
    ("option", "reason"), [("--skip", b"train.py:8 was not seen to run"), ("--short", b"did not get as far")]
)
def test_a_run_that_does_less_proves_nothing(script, option, reason):
    done = vramscope(script.parent, "fix", "before", "--", sys.executable, "train.py", option)
    assert (done.returncode, script.read_text("utf-8")) == (1, CURED)
    assert reason in done.stderr
    assert b"gone" not in done.stderr


def test_a_finding_that_remains_is_reported(script, tmp_path):
    done = vramscope(script.parent, "fix", "before", "--", sys.executable, shutil.copy(script, tmp_path))
    assert (done.returncode, script.read_text("utf-8")) == (1, CURED)
    assert b"still there" in done.stderr


@pytest.mark.parametrize(
    "command",
    [
        [sys.executable, "train.py", "--crash"],
        ["sh", "-c", f"{sys.executable} train.py --crash | tee log"],
        ["./missing"],
    ],
    ids=["fails", "fails behind a pipe", "missing"],
)
def test_the_edit_is_undone_if_the_job_then_fails(script, command):
    done = vramscope(script.parent, "fix", "before", "--", *command)
    assert (done.returncode, script.read_text("utf-8")) == (1, LEAK)
    assert b"undone" in done.stderr
    (script.parent / "log").unlink(missing_ok=True)


def test_extended_attributes_stay(script):
    try:
        os.setxattr(script, "user.origin", b"upstream")
    except OSError:
        pytest.skip("this file system has no extended attributes")
    assert vramscope(script.parent, "fix", "before").returncode == 0
    assert (script.read_text("utf-8"), os.getxattr(script, "user.origin")) == (CURED, b"upstream")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")
@pytest.mark.parametrize(
    ("mode", "status", "text"), [(0o644, 2, LEAK), (0o666, 0, CURED)], ids=["closed", "open"]
)
def test_another_users_file_is_edited_only_if_it_may_be_written_and_stays_theirs(script, mode, status, text):
    script.chmod(mode)
    os.chown(script, 12345, 12345)
    without_privilege = ["setpriv", "--bounding-set", "-all", "--inh-caps", "-all"]
    done = subprocess.run([*without_privilege, "vramscope", "fix", "before"], cwd=script.parent)
    assert (done.returncode, script.read_text("utf-8"), script.stat().st_uid) == (status, text, 12345)


def test_status_2_means_that_nothing_was_edited(script):
    with open("/dev/full", "w") as full:
        done = subprocess.run(["vramscope", "fix", "before"], cwd=script.parent, stdout=full)
    assert (done.returncode, script.read_text("utf-8")) == (1, CURED)
