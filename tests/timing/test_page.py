"""The timeline in a real browser: Chromium from PATH, driven by Playwright."""

import os
import shutil

import pytest
from small_models import image
from user_files import classifier

import tallow

NAME = '</script><img src=x onerror="document.title=1"><!--/*DATA*/'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# Where the middle of the first bar of a step is, in the window.
LOCATE = """(name) => {
    const bar = bars.find((bar) => bar.label === name), box = canvas.getBoundingClientRect();
    const lane = lanes.find((lane) => lane.rows[0].includes(bar));
    return [box.left + xOf((bar.begin + bar.end) / 2), box.top + lane.top + ROW / 2];
}"""
COLOUR = """([x, y]) => {
    const box = canvas.getBoundingClientRect();
    return `rgb(${pen.getImageData(x - box.left, y - box.top - 8, 1, 1).data.slice(0, 3).join(", ")})`;
}"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        (pytest.fail if os.environ.get("TALLOW_REQUIRE_BROWSER") else pytest.skip)("Chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET, timeout=300_000)


@pytest.fixture(scope="module")
def report():
    proto = classifier()
    proto.graph.node[0].name = NAME
    model, feeds = tallow.load(proto, threads=1), {"x": image(1, 128, 128)}
    model.run(feeds)
    with tallow.profile() as report:
        for _ in range(3):
            model.submit(feeds)
    return report


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(viewport={"width": 1200, "height": 900}), []
    page.set_default_timeout(300_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.endswith("report.html") or faults.append(request.url))
    yield page
    page.close()
    assert faults == []


def settle(page):
    page.evaluate("new Promise(requestAnimationFrame)")


def test_the_page_zooms_hovers_sorts_and_keeps_names_as_text(page, report, tmp_path):
    report.save_html(path := tmp_path / "report.html")
    page.goto(path.as_uri())
    assert page.evaluate("report.lanes") == ["host", "queue", "worker 0"]
    assert page.evaluate("report.arrows.length") == 3
    assert page.locator("img").count() == 0 and page.title() == "tallow: profile"

    def column(number):
        return page.locator(f"tbody td:nth-child({number})").all_text_contents()

    assert column(2) == [step.name for step in sorted(report.steps, key=lambda step: -step.seconds)]
    page.get_by_role("button", name="#").click()
    assert column(2) == [step.name for step in report.steps]
    page.get_by_role("button", name="#").click()
    assert column(2)[-1] == NAME
    page.fill("#filter", "onerror")
    assert column(2) == [NAME]

    page.click("tbody tr")
    settle(page)
    point = page.evaluate(LOCATE, NAME)
    assert page.evaluate(COLOUR, point) == page.locator("tbody .swatch").evaluate("s => s.style.background")
    page.mouse.move(*point)
    assert NAME in page.inner_text("#tip") and "GFLOP/s" in page.inner_text("#tip")

    size = page.evaluate("view.size")
    page.mouse.wheel(0, -400)
    page.wait_for_function(f"() => view.size < {size / 2}")
    assert page.evaluate(LOCATE, NAME) == pytest.approx(point, abs=3)
    page.mouse.down()
    page.mouse.move(point[0] - 100, point[1])
    page.mouse.up()
    assert page.evaluate(LOCATE, NAME)[0] == pytest.approx(point[0] - 100, abs=4)
    page.click("#reset")
    assert page.evaluate("view.size") == pytest.approx(report.wall * 1e9)


def test_a_notebook_gets_the_page_in_a_frame(page, report):
    page.set_content(report._repr_html_())
    rows = page.frame_locator("iframe").locator("tbody tr")
    rows.first.wait_for()
    assert rows.count() == len(report.steps) and page.locator("table").count() == 0


def test_an_empty_report_has_a_page(page, tmp_path):
    with tallow.profile() as empty:
        pass
    empty.save_html(path := tmp_path / "report.html")
    page.goto(path.as_uri())
    assert "No kernel ran" in page.inner_text("#findings")
