"""The HTML report, used as a person would use it."""

import os
import subprocess
import sys

import pytest
from browsing import moment, opened, sizes, synthesize
from playwright.sync_api import expect

MIB = 1 << 20
HOSTILE = "</script><!--<img src=x onerror=alert(1)>%%data%%"


def vramscope(*arguments, **keywords):
    return subprocess.run(["vramscope", *map(str, arguments)], capture_output=True, text=True, **keywords)


def test_findings_come_first_with_source_and_holder(page, trained):
    cards = page.locator(".finding").all_inner_texts()
    assert len(cards) == len(trained[1]["findings"]) >= 2
    for card, finding in zip(cards, trained[1]["findings"], strict=True):
        for text in [finding["summary"], finding["holder"], finding["locations"][0]["source"].strip()]:
            assert text is None or text in card
        assert ("vramscope fix" in card) == bool(finding["applicability"])
    sections = ["#findings", "#timeline-section", "#flame", "#lines"]
    tops = [page.locator(section).bounding_box()["y"] for section in sections]
    assert tops == sorted(tops)


def test_the_map_marks_stray_contexts_and_leads_to_their_gpu(page):
    strays = page.locator("#map .stray")
    assert [cell.get_attribute("title").split(":")[0] for cell in strays.all()] == [
        f"rank {rank} on GPU 0" for rank in (1, 2, 3)
    ]
    strays.first.click()
    expect(page.locator("#moment")).to_contain_text("GPU 0 at its peak")
    page.select_option("#grouping", "process")
    expect(page.locator("#legend tbody tr", has_text="rank 3")).to_contain_text("520 MiB")


def test_each_devices_peak_is_the_reports(page, trained):
    for tab, device in zip(page.locator("#devices button").all(), trained[1]["devices"], strict=True):
        tab.click()
        expect(tab).to_have_attribute("aria-pressed", "true")
        used = pytest.approx(device["peak"]["used_bytes"], abs=4 * MIB)
        assert sizes(page.inner_text("#moment"))[0] == used
        assert sum(sizes(page.inner_text("#legend tbody"))) == used
        assert sizes(page.locator(".frame").first.inner_text())[0] == used
        saved = [
            line["bytes"]
            for row in device["peak"]["rows"]
            for line in row["lines"]
            if line["role"] == "activation"
        ]
        shown = sizes(" ".join(page.locator("#legend tr", has_text="activations").all_inner_texts()))
        assert sum(shown) == pytest.approx(sum(saved), abs=MIB)
    drawn = page.evaluate("drawn")
    assert {"capacity 4096 MiB", "peak", "step 1"} <= set(drawn)


def test_the_mouse_hovers_chooses_and_zooms(page):
    peak, title, legend = moment(page), page.inner_text("#moment"), page.inner_text("#legend")
    box = page.locator(".u-over").bounding_box()
    left, right = (box["x"] + share * box["width"] for share in (0.3, 0.5))
    page.mouse.move(left, box["y"] + 50)
    expect(page.locator("#legend")).not_to_have_text(legend, use_inner_text=True)
    assert page.inner_text("#moment") == title
    page.mouse.click(left, box["y"] + 50)
    chosen = moment(page)
    assert chosen < peak
    assert sizes(page.inner_text("#moment"))[0] == sizes(page.inner_text("#legend thead"))[0]

    expect(page.locator("#unzoom")).to_be_disabled()
    page.mouse.down()
    page.mouse.move(right, box["y"] + 50, steps=4)
    page.mouse.up()
    expect(page.locator("#unzoom")).to_be_enabled()
    assert moment(page) == chosen
    page.click("#unzoom")
    expect(page.locator("#unzoom")).to_be_disabled()
    page.click("#to-peak")
    assert page.inner_text("#moment") == title


def test_the_keyboard_does_everything(page):
    peak = moment(page)
    page.focus("#plot")
    for key, expected in [("ArrowLeft", peak - 1), ("Home", 0), ("PageUp", 25), ("p", peak)]:
        page.keyboard.press(key)
        assert moment(page) == expected
    page.keyboard.press("+")
    expect(page.locator("#unzoom")).to_be_enabled()

    page.keyboard.press("/")
    page.keyboard.type("ADAM.py")
    expect(page.locator("#lines tbody tr", has_text="optimizer state")).to_contain_text("optimizer.step()")
    assert "parameters" not in page.inner_text("#lines")
    assert page.locator(".frame.dim").count() > 0

    frames = page.locator(".frame").count()
    for key in ["Tab", "Space"]:
        page.keyboard.press(key)
    assert page.locator(".frame").count() > frames
    for key in ["Tab", "ArrowDown", "ArrowDown", "ArrowRight", "Enter"]:
        page.keyboard.press(key)
    expect(page.locator("#frame")).to_contain_text("context and kernels")
    assert page.locator(".frame").count() == 3
    page.keyboard.press("Escape")
    assert page.locator(".frame").count() > frames


def test_the_theme_follows_the_system_and_the_button(browser, trained):
    with opened(browser, trained[0], color_scheme="dark") as page:
        expect(page.locator("body")).to_have_css("background-color", "rgb(15, 19, 24)")
        page.click("#theme")
        expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")


def test_the_jobs_text_stays_text_and_its_secrets_stay_out(browser, tmp_path):
    script = tmp_path / "<svg onload=alert(2)>.py"
    script.write_text(
        f"""import torch
kept = {{{HOSTILE!r}: []}}
for step in range(200):
    kept[{HOSTILE!r}].append(torch.ones(1 << 18) * (31337 * 31337))  # \u202e
torch.empty(1 << 50)
"""
    )
    job = [sys.executable, script, HOSTILE, "--hub-token", "hunter2"]
    outputs = ["--output", tmp_path / "recording", "--html", tmp_path / "r.html"]
    done = vramscope("run", *outputs, "--", *job, env={**os.environ, "SOME_VARIABLE": "swordfish"})
    assert done.returncode == 1, done.stderr
    with opened(browser, tmp_path / "r.html") as page:
        assert f"{HOSTILE} --hub-token ***" in page.text_content("#job")
        for part in ["#findings", "#flame", "#lines"]:
            assert script.name in page.text_content(part)
            assert HOSTILE in page.text_content(part)
        assert page.locator("img, svg").count() == 0
        page.click("#to-failure")
        expect(page.locator("#moment")).to_contain_text("when main could not get")
        assert any("OOM" in text for text in page.evaluate("drawn"))
        shown = page.content()
    for secret in ["hunter2", "swordfish", str(31337 * 31337), "\u202e"]:
        assert secret not in shown
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto((tmp_path / "r.html").as_uri())
        assert HOSTILE in page.text_content("pre")


def test_many_nodes_are_folded_and_old_events_summarised(browser, tmp_path):
    synthesize(tmp_path / "job", "--nodes", 5, "--sites", 10, "--events", 400_000, "--leak", 29, "--cap", 16)
    done = vramscope("report", tmp_path / "job", "--html", tmp_path / "r.html")
    assert "40 ranks: 39 alike, rank 29 differs" in done.stdout
    with opened(browser, tmp_path / "r.html") as page:
        expect(page.locator("#ranks")).to_have_text("40 ranks: 39 alike, rank 29 differs")
        expect(page.locator("#moment")).to_contain_text("GPU 5 on node 3 at its peak")
        expect(page.locator("#map tbody tr")).to_have_count(9)
        assert page.get_attribute("#map .heavy", "title").startswith("rank 29 on GPU 5")
        page.click("text=Show 31 more")
        expect(page.locator("#map tbody tr")).to_have_count(40)

        page.focus("#plot")
        for key in ["Home", *["ArrowRight"] * 10]:
            page.keyboard.press(key)
        expect(page.locator("#moment")).to_contain_text("around")
        expect(page.locator("#lines")).to_contain_text("history.append")
        page.select_option("#node", "0")
        page.click("#devices >> text=GPU 0")
        expect(page.locator("#moment")).to_contain_text("GPU 0 on node 0")
        page.wait_for_function("() => drawn.includes('⚑ epoch 2')")
        assert "summary: the raw events are gone" in page.evaluate("drawn")


def test_explain_draws_snapshots_tables_and_nothing(browser, trained, tmp_path):
    recording = trained[0].parent / "recording"
    vramscope("export", recording, "--snapshot", tmp_path / "rank2.pickle", "--rank", 2, check=True)
    (tmp_path / "smi.csv").write_text(
        "index, name, memory.used [MiB], memory.total [MiB]\n0, A100, 900 MiB, 40960 MiB\n"
    )
    vramscope(
        "explain", tmp_path / "smi.csv", tmp_path / "rank2.pickle", "--html", tmp_path / "r.html", check=True
    )
    with opened(browser, tmp_path / "r.html") as page:
        expect(page.locator("#moment")).to_contain_text("GPU 2 at its peak")
        expect(page.locator("#lines")).to_contain_text("train.py:")
        expect(page.locator("#map")).to_contain_text("rank 2")
        page.click("#devices >> text=GPU 0")
        expect(page.locator("#moment")).to_have_text("GPU 0: 900 MiB of 40.00 GiB")
        expect(page.locator("#plot")).to_be_hidden()
    vramscope("explain", "-", "--html", tmp_path / "r.html", input="hello", check=True)
    with opened(browser, tmp_path / "r.html") as page:
        expect(page.locator("#findings")).to_contain_text("nothing was recognised")


def test_a_bad_destination_is_refused_before_the_job_starts(tmp_path):
    done = vramscope("run", "--html", "absent/r.html", "--", "touch", "started", cwd=tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "there is no folder absent" in done.stderr
