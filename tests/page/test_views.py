"""What a reader relies on: the right moment, a view that stays put, and text that can be read."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from browsing import moment, opened, plain, sizes, text_of
from playwright.sync_api import expect

MIB = 1 << 20
FIRST_TENSORS_HIGH_UP = """() => {
    const canvas = document.querySelector("#plot canvas");
    const whole = canvas.getBoundingClientRect();
    const plot = document.querySelector(".u-over").getBoundingClientRect();
    const y = plot.y - whole.y + 0.4 * plot.height;
    const row = canvas.getContext("2d").getImageData(0, y, canvas.width, 1);
    const x = new Uint32Array(row.data.buffer).indexOf(0xffa779cc);
    return x >= 0 && [whole.x + x + 0.5, plot.y + 50];
}"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    run = ["vramscope", "run", "--output", "recording", "--json", "r.json", "--html", "r.html", "--"]
    job = [sys.executable, Path(__file__).with_name("shared_gpu.py")]
    subprocess.run(["vramscope-sim", "--gpus", "1", "--", *run, *job], cwd=folder, timeout=300)
    return folder / "r.html", json.loads((folder / "r.json").read_text())


@pytest.fixture
def failed(browser, shared):
    with opened(browser, shared[0], permissions=["clipboard-read", "clipboard-write"]) as page:
        yield page


def drag(page, start, end):
    page.locator("#plot").scroll_into_view_if_needed()
    box = page.locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + start * box["width"], box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], box["y"] + 50, steps=4)
    page.mouse.up()


def zoom_after(page, change):
    """The stretch in view once `change` has been made, in seconds, from the address."""
    page.evaluate("history.replaceState(null, '', '#')")
    change()
    expect(page).to_have_url(re.compile("zoom="))
    return [float(end) for end in re.search(r"zoom=([\d.]+)-([\d.]+)", page.url).groups()]


def test_a_spike_narrower_than_a_pixel_is_drawn_and_can_be_chosen(failed):
    failed.select_option("#spacing", "time")
    failed.locator("#plot").scroll_into_view_if_needed()
    failed.mouse.click(*failed.wait_for_function(FIRST_TENSORS_HIGH_UP).json_value())
    expect(failed.locator("#moment")).to_contain_text("at the job's peak")
    assert sizes(failed.inner_text("#lines tbody tr"))[0] == pytest.approx(11_900 * MIB, rel=0.01)


def test_the_first_view_and_an_ooms_button_show_the_failure(failed, shared):
    live = shared[1]["findings"][0]["figures"]["allocated_bytes"]
    for _ in range(2):
        expect(failed.locator("#moment")).to_contain_text("when main could not get 4000 MiB")
        assert sizes(failed.locator("#lines tbody tr", has_text="other tensors").inner_text())[
            0
        ] == pytest.approx(live, abs=6 * MIB)
        failed.click("#to-peak")
        expect(failed.locator("#moment")).not_to_contain_text("could not get")
        failed.click(".finding >> text=Show on GPU 0")


def test_neighbours_are_one_row_and_can_be_told_apart(failed):
    expect(failed.locator("#lines tbody tr", has_text="other processes")).to_contain_text("7 processes")
    expect(failed.locator("#map tbody tr", has_text="other processes")).to_contain_text("13.81 GiB")
    failed.select_option("#grouping", "process")
    assert [row.split("\t")[0] for row in failed.locator("#legend tbody tr").all_inner_texts()] == [
        "main",
        "other processes",
    ]
    names = {frame.get_attribute("aria-label") for frame in failed.locator(".frame", has_text="python").all()}
    assert len(names) == 7


def test_copy_takes_a_remedys_code_and_a_leak_has_its_cure_for_a_remedy(browser, trained):
    with opened(browser, trained[0], permissions=["clipboard-read", "clipboard-write"]) as page:
        page.click("#devices >> text=GPU 1")
        remedy = page.locator("#remedies .copyable", has_text="use_reentrant")
        expect(remedy.locator("code")).to_have_css("font-family", re.compile("monospace"))
        remedy.get_by_role("button", name="Copy").click()
        expect(remedy.get_by_role("button")).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()").startswith(
            "torch.utils.checkpoint.checkpoint("
        )
        page.click("#devices >> text=GPU 2")
        expect(page.locator("#remedies")).to_contain_text("It leaks")
        expect(page.locator("#remedies")).not_to_contain_text("half the batch")


def test_a_stray_contexts_cell_does_not_show_another_ranks_modules(page):
    page.locator("#map .stray").first.click()
    expect(page.locator("#capacity-title")).to_contain_text("no tensors of rank 1 on GPU 0")
    expect(page.locator("#modules")).to_be_hidden()


def test_search_knows_the_names_of_modules(page):
    page.fill("#search", "Sequential.*.down")
    assert sizes(page.inner_text("#matches"))[0] > 0
    assert "context" not in page.inner_text("#lines")


def test_the_flame_graphs_zoom_is_in_the_address_until_a_finding_is_shown(browser, page, trained):
    page.locator(".frame", has_text="context and kernels").last.click()
    expect(page).to_have_url(re.compile("frame="))
    with opened(browser, trained[0], "#" + page.url.partition("#")[2]) as sent:
        expect(sent.locator(".frame")).to_have_count(3)
        sent.locator(".finding >> text=Show on GPU").first.click()
        expect(sent).not_to_have_url(re.compile("frame="))
        assert sent.locator(".frame").count() > 3


def test_the_table_names_the_holder_of_most_bytes_and_fits_a_narrow_window(failed):
    holder = failed.locator("#lines tbody tr", has_text="other tensors").locator(".holder")
    expect(holder).to_have_text(re.compile(r"^several\[\*\].*\(600 MiB of it\)"))
    failed.set_viewport_size({"width": 800, "height": 900})
    for cell in (holder, failed.locator("#lines .source", has_text="torch.empty")):
        box = cell.bounding_box()
        assert box["width"] > 600
        assert box["height"] < 30
    failed.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    assert failed.locator("#lines").evaluate("table => table.scrollWidth <= table.clientWidth")


def test_the_address_brings_back_the_view(browser, page, trained):
    assert "#" not in page.url
    page.click("#devices >> text=GPU 1")
    expect(page.locator("#moment")).to_contain_text("GPU 1")
    page.select_option("#grouping", "process")
    drag(page, 0.2, 0.4)
    page.locator(".u-over").click(position={"x": 300, "y": 50})
    zoom = zoom_after(page, lambda: page.fill("#search", "tanh & #x"))
    expect(page).to_have_url(re.compile("search=tanh"))
    with opened(browser, trained[0], "#" + page.url.partition("#")[2]) as sent:
        for part in ("#moment", "#legend tbody", "#matches"):
            page.mouse.move(0, 0)
            expect(sent.locator(part)).to_have_text(page.inner_text(part), use_inner_text=True)
        assert (moment(sent), sent.input_value("#search")) == (moment(page), "tanh & #x")
        assert zoom_after(sent, lambda: sent.fill("#search", "")) == pytest.approx(zoom)
        sent.evaluate("location.hash = 'device=gpu:3&moment=999999&zoom=9-x&stack=<b>'")
        expect(sent.locator("#moment")).to_contain_text("GPU 3")
        expect(sent.locator("#unzoom")).to_be_disabled()


def test_zoom_outlasts_every_other_control(page):
    zoom = zoom_after(page, lambda: drag(page, 0.1, 0.3))
    for change in [
        lambda: page.select_option("#grouping", "process"),
        lambda: page.select_option("#spacing", "time"),
        lambda: page.select_option("#spacing", "activity"),
        lambda: page.click("#theme"),
        lambda: page.click("#devices >> text=GPU 2"),
    ]:
        assert zoom_after(page, change) == pytest.approx(zoom, abs=1e-4)
    page.click("#to-peak")
    page.click("#unzoom")
    start, end = zoom_after(page, lambda: drag(page, 0.1, 0.3))
    closer = zoom_after(page, lambda: page.locator("#plot").press("+"))
    assert start < closer[0] < closer[1] < end

    page.locator(".frame", has_text="context and kernels").last.click()
    page.click("#theme")
    expect(page.locator(".frame")).to_have_count(3)


def test_a_slash_replaces_the_old_search(page):
    page.fill("#search", "old")
    page.locator("#plot").press("/")
    page.keyboard.type("new")
    assert page.input_value("#search") == "new"


def test_the_flame_graph_has_no_wrappers_and_its_text_stays_in_the_window(page):
    page.check("#libraries")
    labels = [frame.get_attribute("aria-label") for frame in page.locator(".frame").all()]
    assert any("linear.py" in label or "adam.py" in label for label in labels)
    assert not any("call_impl" in label or " in wrapper" in label for label in labels)
    page.set_viewport_size({"width": 800, "height": 150})
    for frame in (page.locator(".frame").first, page.locator(".frame", has_text="train.py").last):
        frame.hover()
        expect(page.locator("#frame")).to_have_text(frame.get_attribute("aria-label"))
        expect(page.locator("#frame")).to_be_in_viewport(ratio=1)


def test_the_healthy_rank_is_not_the_one_that_differs(page):
    marked = page.locator("#map tbody th", has=page.get_by_label("differs")).all_inner_texts()
    assert [name.split(" ▲")[0] for name in marked] == ["rank 2"]
    expect(page.locator("#ranks")).to_contain_text("rank 0 shows no problem")


def test_the_view_by_module_and_the_remedies_are_the_reports(page, trained):
    page.click("#devices >> text=GPU 1")
    expect(page.locator("#capacity-title")).to_contain_text("rank 1 on GPU 1")
    (rank,) = [process for process in trained[1]["processes"] if process["rank"] == 1]
    (use,) = [use for use in rank["devices"] if use["device"] == "gpu:1"]
    outermost = page.locator("#modules > details > summary .share").all_inner_texts()
    assert sum(sizes(" ".join(outermost))) == pytest.approx(use["peak_allocated_bytes"], abs=4 * MIB)
    largest = use["peak_parts"][0]
    expect(page.locator("#modules")).to_contain_text(f"{largest['count']} \u00d7 {largest['shape']}")
    expect(page.locator("#capacity-section")).not_to_contain_text("projected")
    rows = [text_of(row) for row in page.locator("#remedies tbody tr", has=page.locator("td")).all()]
    assert len(rows) == len(use["remedies"]) > 0
    for row, remedy in zip(rows, use["remedies"], strict=True):
        assert plain(remedy["how"]) in row
        assert ("the results" in row) == remedy["changes_results"]
        if remedy["peak_allocated_bytes"]:
            assert sizes(row)[0] == pytest.approx(remedy["peak_allocated_bytes"], abs=MIB)
