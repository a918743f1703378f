"""A simulated job sees its own changes to files, and nobody else does. None of these needs PyTorch."""

import os
import select
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

FIT = ["vramscope", "fit", "--gpu", "t4", "--"]
# In a namespace with no user mapped nothing can be mounted, as in Docker and on Ubuntu 24.04.
NO_MOUNTS = ["unshare", "--user"]


def needs(wrapper):
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip(f"{wrapper[0]} is refused here")
    return wrapper


def state(folder):
    """All that a job could change in a folder. A change of any attribute moves the ctime."""
    found = {path: path.lstat() for path in [folder, *folder.rglob("*")]}
    return {
        path: (status.st_ctime_ns, path.is_file() and path.read_bytes()) for path, status in found.items()
    }


def make_project(folder):
    for name in "best.pt", "log", "runs/1/model.pt", "runs/1/deep/state", "runs/2/model.pt", "data/set":
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"real {name}")
    (folder / "latest").symlink_to("runs/2")
    (folder / "absolute").symlink_to(folder / "data")
    return folder


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path / "project")


RANDOM_CHANGES = """
import errno, random, stat
os.chdir(sys.argv[1])
root, pick = os.getcwd(), random.Random(int(sys.argv[2])).choice
NAMES = "best.pt log runs 1 2 deep state model.pt data set latest absolute new".split()

def tree():
    for folder, folders, files in os.walk(root):
        yield from (os.path.join(folder, name) for name in folders + files)

def path():
    known = pick(sorted(tree()) + [root + "/new"])
    below, beside = (os.path.join(folder, pick(NAMES)) for folder in (known, os.path.dirname(known)))
    known = pick([known, known, below, beside])
    return pick([known, os.path.relpath(known)])

def write(name, mode):
    with open(name, mode) as file:
        file.write("made up")

def describe(name):
    found = os.lstat(name)
    holds = os.readlink(name) if stat.S_ISLNK(found.st_mode) else os.path.isfile(name) and open(name).read()
    return name, oct(found.st_mode), holds, found.st_mtime == 7

CHANGES = [
    lambda: write(path(), pick(["w", "a", "x", "r+"])),
    lambda: write(path(), "w"),
    lambda: os.mkdir(path()),
    lambda: os.rmdir(path()),
    lambda: os.unlink(path()),
    lambda: os.rename(path(), path()),
    lambda: os.rename(path(), path()),
    lambda: os.link(path(), path(), follow_symlinks=False),
    lambda: os.symlink(os.path.join(root, os.path.relpath(path(), root)), path()),
    lambda: os.chmod(path(), pick([0o700, 0o750])),
    lambda: os.utime(path(), (7, 7)),
    lambda: os.truncate(path(), 2),
    lambda: sorted(os.listdir(path())),
]
for step in range(150):
    try:
        result = pick(CHANGES)()
    except OSError as error:
        result = errno.errorcode[error.errno]
    print(repr((step, result, sorted(map(describe, tree())))).replace(root, ""))
"""


@pytest.mark.parametrize("seed", range(3))
def test_random_changes_look_as_they_would_outside(fit, project, tmp_path, seed):
    before = state(project)
    answer = fit(RANDOM_CHANGES + "take(1)", "--gpu", "t4", arguments=[project, str(seed)])
    assert answer.status == 0, answer.stderr
    assert state(project) == before
    command = [
        sys.executable,
        "-c",
        "import os, sys" + RANDOM_CHANGES,
        make_project(tmp_path / "twin"),
        str(seed),
    ]
    assert answer.stdout.splitlines() == subprocess.check_output(command, text=True).splitlines()


def test_no_route_leads_to_a_real_file(fit, project):
    script = """
        import errno, fcntl, mmap, pathlib, shutil, subprocess
        os.chdir(sys.argv[1])
        reading, appending, shared = int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
        text = lambda name: pathlib.Path(name).read_text()

        open(f"/dev/fd/{reading}", "w").write("reopened")
        os.write(appending, b" and more")
        assert (text("best.pt"), text("log")) == ("reopened", "real log and more")

        for name in "data/set", "data":
            opened = os.open(name, os.O_RDONLY)
            os.fchmod(opened, 0o700), os.fchown(opened, -1, os.getgid()), os.utime(opened, (7, 7))
            assert (os.stat(name).st_mode & 0o777, os.stat(name).st_mtime) == (0o700, 7)
        with open("runs/2/model.pt") as file:
            FS_IOC_SETFLAGS = 0x40086602
            for change in [
                lambda: os.setxattr(file.fileno(), "user.a", b"1"),
                lambda: fcntl.ioctl(file, FS_IOC_SETFLAGS, bytes(8)),
            ]:
                try:
                    change()
                except OSError as error:
                    assert error.errno in (errno.ENOTTY, errno.ENOTSUP)
        with open("latest/model.pt", "r+b") as file:
            mmap.mmap(file.fileno(), 0)[:4] = b"fake"
        assert text("runs/2/model.pt").startswith("fake")

        open(shared, "w").write("shared")
        assert text(shared) == "shared"

        IO_URING_SETUP, OPENAT2 = 425, 437
        libc = ctypes.CDLL(None, use_errno=True)
        for call in IO_URING_SETUP, OPENAT2:
            assert (libc.syscall(call, 0, 0, 0, 0), ctypes.get_errno()) == (-1, errno.ENOSYS)

        os.makedirs("made/bin"), os.chdir("made")
        os.symlink("/bin/sh", "bin/shell")
        commands = "echo $0 $1 $(pwd -P); rm -r ../runs/1; mv ../runs ../old"
        pathlib.Path("run").write_text(f"#!{os.getcwd()}/bin/shell -e\\n{commands}")
        os.chmod("run", 0o755)
        assert subprocess.check_output(["./run", "word"], text=True) == f"./run word {sys.argv[1]}/made\\n"
        assert os.listdir("../old") == ["2"]
        shutil.rmtree(sys.argv[1])
        assert not os.path.exists(sys.argv[1])
        take(1)
    """
    before, shared = state(project), Path(f"/dev/shm/vramscope-test-{os.getpid()}")
    with open(project / "best.pt") as reading, open(project / "log", "a") as appending:
        inherited = reading.fileno(), appending.fileno()
        answer = fit(
            script, "--gpu", "t4", arguments=[project, *map(str, inherited), shared], pass_fds=inherited
        )
    assert answer.status == 0, answer.stderr
    assert state(project) == before
    assert not shared.exists()


def test_a_folder_keeps_its_times_until_its_own_names_change(fit, project):
    script = """
        os.chdir(sys.argv[1])
        stamp = lambda name: (lambda it: (it.st_ino, it.st_mtime_ns, it.st_ctime_ns))(os.stat(name))
        folders = [".", "runs", "runs/1", "runs/2"]
        before = list(map(stamp, folders))
        open("runs/1/deep/metrics.json", "w").close()
        open("runs/2/model.pt", "a").close()
        assert os.listdir("runs/2") == ["model.pt"]
        assert list(map(stamp, folders)) == before
        assert os.path.getmtime("runs/1/deep") > 7

        os.chmod("runs/1", 0o700)
        assert sorted(os.listdir("runs/1")) == ["deep", "model.pt"]
        open("runs/1/model.pt", "a").close()
        assert os.path.getmtime("runs/1") == 7
        take(1)
    """
    for folder in "runs/1", "runs/1/deep":
        os.utime(project / folder, (7, 7))
    answer = fit(script, "--gpu", "t4", arguments=[project])
    assert answer.status == 0, answer.stderr


def test_a_file_and_its_copy_are_one_file_to_the_job(fit, project):
    script = """
        import fcntl, signal, sqlite3, subprocess, threading
        os.chdir(sys.argv[1])

        open("best.pt", "w").write("new")
        assert open("data/alias").read() == "new" and os.path.samefile("best.pt", "data/alias")
        os.remove("best.pt")
        open("third", "a").write("er")
        assert open("data/alias").read() == "newer"

        subprocess.run(["cp", "-a", "trials.db", "backup.db"], check=True)
        reader, writer = sqlite3.connect("file:trials.db?mode=ro", uri=True), sqlite3.connect("trials.db")
        assert reader.execute("select * from trials").fetchall() == []
        writer.execute("insert into trials values (1)"), writer.commit()
        assert reader.execute("select * from trials").fetchall() == [(1,)]

        def gets(descriptor, mode):
            try:
                return not fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                return False

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for name, changed in ("log", "log"), ("runs", "runs/new"):
            early = os.open(name, os.O_RDONLY)
            fcntl.flock(early, fcntl.LOCK_SH)
            open(changed, "w").close()
            late = os.open(name, os.O_RDONLY)
            assert not gets(late, fcntl.LOCK_EX) and gets(late, fcntl.LOCK_SH)
            assert not gets(early, fcntl.LOCK_EX)
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                fcntl.flock(early, fcntl.LOCK_EX)
                sys.exit("the lock did not wait")
            except KeyboardInterrupt:
                pass
            threading.Timer(0.05, os.close, [late]).start()
            fcntl.flock(early, fcntl.LOCK_EX)
            assert not gets(os.open(name, os.O_RDONLY), fcntl.LOCK_SH)
        take(1)
    """
    for name in "data/alias", "third":
        os.link(project / "best.pt", project / name)
    database = sqlite3.connect(project / "trials.db")
    database.execute("create table trials (loss)")
    database.close()
    before = state(project)
    answer = fit(script, "--gpu", "t4", arguments=[project], timeout=120)
    assert answer.status == 0, answer.stderr
    assert state(project) == before


def test_a_crash_leaves_no_core_dump(project):
    before = state(project)
    job = "ulimit -Sc $(ulimit -Hc); ulimit -c; kill -SEGV $$"
    done = subprocess.run([*FIT, "sh", "-c", job], cwd=project, capture_output=True, text=True)
    assert (done.stdout, state(project)) == ("0\n", before)


def test_a_copy_keeps_the_holes(fit, tmp_path):
    with open(tmp_path / "database", "wb") as file:
        file.seek(1 << 28), file.write(b"row"), file.truncate(1 << 29)
    script = """
        file = os.open("database", os.O_RDWR)
        print(os.pread(file, 4, 1 << 28), os.fstat(file).st_size >> 20, os.fstat(file).st_blocks < 1 << 14)
    """
    assert fit(script, "--gpu", "t4").stdout == "b'row\\x00' 512 True\n"


def test_output_is_added_to_the_users_log(tmp_path):
    log = tmp_path / "log"
    log.write_text("earlier\n")
    with open(log, "a") as output:
        subprocess.run([*FIT, "sh", "-c", "echo one; echo two > /dev/stdout"], stdout=output)
    assert log.read_text() == "earlier\none\ntwo\n"


def test_only_harmless_devices_open(fit, tmp_path):
    try:
        # This is a second /dev/kmsg, which root could read.
        os.mknod(tmp_path / "nvidia0", 0o20666, os.makedev(1, 11))
    except PermissionError:
        pytest.skip("only root can make a device")
    answer = fit("open('/dev/null', 'w'); print(os.openpty()); open('nvidia0')", "--gpu", "t4")
    assert "No such file or directory: 'nvidia0'" in answer.stderr


WRITER = """
    import tempfile
    take(1)
    tempfile.mkstemp()
    open(sys.argv[1], "w").write("garbage")
"""


def test_writes_can_be_denied_or_allowed(fit, project):
    best = project / "best.pt"
    answer = fit(WRITER, "--gpu", "t4", "--writes", "deny", arguments=[best])
    assert (answer.status, best.read_text()) == (2, "real best.pt")
    assert f"Permission denied: '{best}'" in answer.stderr
    assert "--writes allow" in answer.stderr
    answer = fit(
        WRITER,
        "--gpu",
        "t4",
        "--writes",
        "allow",
        arguments=[best],
        env=os.environ | {"TMPDIR": str(project)},
    )
    assert (answer.status, best.read_text()) == (0, "garbage")


ROTATION = "mkdir runs/3; echo new > runs/3/t; mv runs/3/t best.pt; echo 1 >> log; mv runs old; rm -r old/1"


def test_a_folder_with_a_mount_below_it_is_contained(project):
    mount = 'mount -t tmpfs none data && echo real > data/set && { "$@"; cat data/set; }'
    wrapper = [*needs(["unshare", "--map-root-user", "--mount"]), "sh", "-c", mount, "sh"]
    before, job = state(project), f"{ROTATION}; echo new > data/set; cat best.pt data/set"
    done = subprocess.run([*wrapper, *FIT, "sh", "-ec", job], cwd=project, capture_output=True, text=True)
    assert done.stdout.split() == ["new", "new", "real"], done.stderr
    assert state(project) == before


def test_a_plain_user_can_save_in_a_groups_folder():
    user = needs(["setpriv", "--reuid=4321", "--regid=4321", "--groups=4322"])
    with tempfile.TemporaryDirectory() as name:
        project = make_project(Path(name, "project"))
        subprocess.run(
            "chmod 777 . && chgrp -R 4322 project && chmod -R g+ws project", shell=True, cwd=name, check=True
        )
        (project / "data").chmod(0o755)
        if subprocess.run([*user, shutil.which("vramscope"), "--version"], capture_output=True).returncode:
            pytest.skip("only its owner can run this vramscope")
        before, job = state(project), f"{ROTATION}; touch data/new || ls old; chmod 0 old/3 old"
        environment = {"PATH": os.environ["PATH"], "TMPDIR": name}
        done = subprocess.run(
            [*user, *FIT, "sh", "-ec", job], cwd=project, env=environment, capture_output=True, text=True
        )
        assert done.stdout.split() == ["2", "3"], done.stderr
        assert state(project) == before
        assert os.listdir(name) == ["project"]


def test_a_checkpoint_does_not_go_to_ram(fit):
    script = """
        file = open("best.pt", "w")
        print(os.fstat(file.fileno()).st_dev)
    """
    with tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory:
        answer = fit(script, "--gpu", "t4", env=os.environ | {"TMPDIR": in_memory})
    assert int(answer.stdout) != os.stat("/dev/shm").st_dev


def test_signals_reach_only_the_jobs_processes(fit):
    script = """
        import signal, subprocess
        child = subprocess.Popen(["sleep", "600"])
        child.send_signal(signal.SIGSTOP)
        assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])
        child.send_signal(signal.SIGCONT)
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        os.kill(0, signal.SIGUSR1)
        assert child.wait() == -signal.SIGUSR1
        os.kill(int(sys.argv[1]), signal.SIGTERM)
    """
    with subprocess.Popen(["sleep", "600"], preexec_fn=os.setpgrp) as outsider:
        join_its_group = lambda: os.setpgid(0, outsider.pid)  # noqa: E731
        answer = fit(script, "--gpu", "t4", arguments=[str(outsider.pid)], preexec_fn=join_its_group)
        outsider.kill()
    assert outsider.returncode == -signal.SIGKILL
    assert "PermissionError" in answer.stderr


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGQUIT, signal.SIGKILL])
def test_no_process_and_no_file_outlives_fit(tmp_path, ending):
    job = "trap '' INT QUIT TERM; mkdir saved; setsid sleep 600 & echo started; wait"
    # The job and the scratch folder's cleaner inherit this pipe, so it closes when the last of them ends.
    ended, alive = os.pipe()
    with subprocess.Popen(
        [*FIT, "sh", "-c", job],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        pass_fds=[alive],
        # A suite that a shell runs in the background inherits these as ignored.
        preexec_fn=lambda: [
            signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGQUIT)
        ],
    ) as running:
        os.close(alive)
        assert running.stdout.readline() == b"started\n"
        running.send_signal(ending)
        assert running.wait() == (-ending if ending == signal.SIGKILL else 128 + ending)
    assert select.select([ended], [], [], 60)[0]
    os.close(ended)
    assert not list(tmp_path.iterdir())


def test_a_job_that_cannot_be_contained_does_not_run(fit):
    """The sandbox itself is a place where nothing may be traced."""
    answer = fit("print('ran')", "--gpu", "t4", launcher=[*FIT, sys.executable])
    assert (answer.status, answer.stdout) == (2, "")
    assert "the job was not started, since vramscope cannot contain it here" in answer.stderr
