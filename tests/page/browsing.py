"""Opens a report in headless Chromium, cut off from the network, and fails on any complaint."""

import contextlib
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[2]
UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@contextlib.contextmanager
def opened(browser, path, fragment="", **options):
    complaints = []
    with browser.new_context(offline=True, viewport={"width": 1400, "height": 1400}, **options) as context:
        page = context.new_page()
        page.set_default_timeout(20_000)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        page.on(
            "request",
            lambda request: request.url.partition("#")[0] == path.as_uri() or complaints.append(request.url),
        )
        # Text on a canvas is out of the document's reach.
        page.add_init_script(
            """window.drawn = [];
            const fillText = CanvasRenderingContext2D.prototype.fillText;
            CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) {
                drawn.push(text);
                fillText.call(this, text, ...rest);
            };"""
        )
        page.goto(path.as_uri() + fragment)
        try:
            page.wait_for_selector("body[data-ready]")
            yield page
        finally:
            assert complaints == []


def moment(page):
    return int(page.get_attribute("#plot", "aria-valuenow"))


def plain(text):
    """Text without the terminal's line breaks, or its backticks around code."""
    return " ".join(text.replace("`", "").split())


def text_of(locator):
    """What an element says, without the labels of its Copy buttons."""
    read = """element => {
        const buttons = [...element.querySelectorAll(".copy")];
        buttons.forEach(button => button.hidden = true);
        element.querySelectorAll(".copyable").forEach(code => code.style.display = "inline");
        const text = element.innerText;
        buttons.forEach(button => button.hidden = false);
        return text;
    }"""
    return plain(locator.evaluate(read))


def sizes(text):
    return [
        float(number) * UNITS[unit]
        for number, unit in re.findall(r"(?<![\d.])(?<!< )([\d.]+) (B|KiB|MiB|GiB)\b", text)
    ]


def synthesize(folder, *options):
    built = shutil.which("synthesize")
    example = [built] if built else ["cargo", "run", "--quiet", "--example", "synthesize", "--"]
    subprocess.run([*example, folder, *map(str, options)], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
