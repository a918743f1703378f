"""Text as people save or paste it gives the same verdict as clean text."""

import gzip
import html
import json
import lzma
import os
import re
import select
import subprocess
import textwrap

import pytest
from explaining import STRAYS, TRACEBACK, alarm, oom, prefixed, report, run, summary

LOG = prefixed("[rank1]: ", TRACEBACK + oom(live=6, own=6.75, others=[9]))
SAMPLES = {
    "log": LOG,
    "bare log": TRACEBACK + oom(),
    "smi": STRAYS,
    "summary": summary(1, 2, 900, 3000, 9000),
}


def zstd(data):
    """One frame of one uncompressed block."""
    return b"\x28\xb5\x2f\xfd\x00\x58" + (len(data) << 3 | 1).to_bytes(3, "little") + data


def cut(text, width):
    return "\n".join(line[at : at + width] for line in text.splitlines() for at in range(0, len(line), width))


def notebook(text, indent):
    source = ['if "CUDA out of memory" in str(error):\n', "    raise"]
    output = {"output_type": "stream", "name": "stderr", "text": text.splitlines(keepends=True)}
    return json.dumps({"cells": [{"source": source, "outputs": [output]}], "nbformat": 4}, indent=indent)


FORMS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no BOM": lambda text: text.encode("utf-16-be"),
    "Latin-1": lambda text: ("café\n" + text).encode("latin-1"),
    "colours": lambda text: re.sub(r"(\w+Error|\d+)", "\x1b[1;31m\\1\x1b[0m", text),
    "progress bar": lambda text: "\r 3%|▎  | 3/99 [00:01<00:30,  3it/s]\x1b[A" * 3 + text,
    "quoted": lambda text: prefixed("> > ", text),
    "HTML": lambda text: html.escape(prefixed("> ", text)),
    "indented": lambda text: prefixed("    ", text),
    "fenced": lambda text: f"I get this:\n```\n{text}```\nAny idea?",
    "single spaces": lambda text: re.sub(" +", " ", text),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "double spaced": lambda text: text.replace("\n", "\n\n"),
    "timestamps": lambda text: prefixed("2031-01-02T03:04:05.678Z stderr F ", text),
    "cut at 80": lambda text: cut(text, 80),
    "cut at 47": lambda text: cut(text, 47),
    "cut and quoted": lambda text: prefixed("> ", cut(text, 72)),
    "wrapped at words": lambda text: "\n".join(textwrap.fill(line, 72) for line in text.splitlines()),
    "notebook": lambda text: notebook(text, 1),
    "notebook on one line": lambda text: notebook(text, None),
    "JSON string": lambda text: json.dumps({"error": text}),
    "Docker's JSON": lambda text: "\n".join(
        json.dumps({"log": line, "stream": "stderr"}) for line in text.splitlines(keepends=True)
    ),
    "gzip": lambda text: gzip.compress(text[:99].encode()) + gzip.compress(text[99:].encode()),
    "zstd": lambda text: zstd(text.encode()),
    "UTF-16 in gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.fixture(scope="module", params=SAMPLES)
def sample(request):
    text = SAMPLES[request.param]
    assert alarm(text)["kind"] != "undetermined"
    return text, report(text)


@pytest.mark.parametrize("form", FORMS)
def test_the_report_is_that_of_the_clean_text(sample, form):
    text, clean = sample
    assert report(FORMS[form](text)) == clean


def test_a_notebooks_error_output_gives_the_cells_line():
    name, _, message = oom().partition(": ")
    traceback = [
        "Cell \x1b[0;32mIn[4], line 2\x1b[0m\n\x1b[0;32m----> 2\x1b[0m fit(model)\n",
        f"\x1b[0;31m{name}\x1b[0m: {message}",
    ]
    finding = alarm(
        json.dumps({"outputs": [{"ename": name, "evalue": message, "traceback": traceback}]}, indent=1)
    )
    assert [(at["file"], at["line"], at["source"]) for at in finding["locations"]] == [
        ("In[4]", 2, "fit(model)")
    ]


def test_control_characters_never_reach_the_terminal(tmp_path):
    hostile = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e\x08\x00"
    file = tmp_path / "a\x1b[2J.log"
    file.write_text(
        LOG.replace("net.py", f"n{hostile}et.py").replace("keys", hostile) + STRAYS.replace("bin", hostile)
    )
    shown = run(file, file).stdout.decode()
    assert "oom-other-processes" in shown
    assert all(character.isprintable() for character in shown.replace("\n", ""))


def test_a_compressed_log_that_was_cut_off_is_read_as_far_as_it_goes():
    found = report(gzip.compress((LOG + "bye\n" * 500).encode())[:-8])
    assert found["findings"][0]["kind"] == "oom-other-processes"
    assert "gzip data is truncated" in found["notices"][0]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (lzma.compress(LOG.encode()), "compressed with xz; unpack it first"),
        (gzip.compress(LOG.encode())[:20], "gzip data is truncated"),
        (b"\x28\xb5\x2f\xfd" + b"\xff" * 40, "zstd data is damaged"),
        (b"PK\x03\x04 and so on", "zip archive"),
    ],
    ids=range(4),
)
def test_what_cannot_be_read_is_refused_with_the_reason(data, reason):
    done = run("-", text=data)
    assert (done.returncode, done.stdout) == (2, b"")
    assert reason in done.stderr.decode()


def test_slow_input_shows_progress_on_a_terminal():
    screen, terminal = os.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": terminal}
    with subprocess.Popen(["vramscope", "explain", "-"], bufsize=0, env=environment, **pipes) as explain:
        while not select.select([screen], [], [], 0.05)[0]:
            explain.stdin.write(b"step\n" * 100)
        assert b"reading stdin" in os.read(screen, 4096)
        assert b"oom-other-processes" in explain.communicate(LOG.encode())[0]
    os.close(screen)
    os.close(terminal)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    for path, reason in [(tmp_path / "gone.log", "No such file"), (tmp_path, "it holds no log or snapshot")]:
        done = run(path)
        assert done.returncode == 2
        assert f"cannot read {path}: {reason}" in done.stderr.decode()
