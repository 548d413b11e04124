"""The page of `kernelgate show --html`, in headless Chromium."""

import pytest

from kernelgate._cli.main import main

from support.sample_receipts import HOSTILE, check, fail, hostile, multiplied, sample, save
from support.tools import tool

pytestmark = pytest.mark.slow

FLAGS = "gpu quic background-networking component-update sync"
# The least ratio of luminances between any visible text and what lies behind it.
CONTRAST = """() => {
  const light = (colour) => {
    const [r, g, b] = colour.match(/[\\d.]+/g).map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour.startsWith("rgba") ? behind(node.parentNode) : colour;
  };
  const texts = [...document.querySelectorAll("main *")].filter((node) => node.firstChild?.data?.trim());
  const ratios = texts.map((node) => light(getComputedStyle(node).color) / light(behind(node)));
  return Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)));
}"""


@pytest.fixture(scope="module")
def browser():
    path = tool("chromium")
    pytest.importorskip("playwright")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in FLAGS.split())]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def open_page(browser, tmp_path):
    """Each page must also ask for nothing but itself, and break none of its own policy."""
    pages, events = [], []

    def run(receipt, **options):
        file = tmp_path / "page.html"
        assert main(["show", save(receipt, tmp_path / "receipt.json"), "--html", str(file)]) == 0
        pages.append(page := browser.new_page(**options))
        page.on("request", lambda request: request.url == file.as_uri() or events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(error))
        page.goto(file.as_uri())
        return page

    yield run
    for page in pages:
        page.close()
    assert events == []


def fits_its_window(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_red_run_is_whole_without_javascript(open_page):
    run = multiplied(sample(), 10)
    fail(run["checks"][-3])
    page = open_page(run, java_script_enabled=False)
    assert page.locator("main").inner_text().startswith("FAIL\n\n10 kernels: 1 failed, 9 passed.")
    assert not page.get_by_role("searchbox").is_visible()
    first = page.locator(".matrix tbody tr").first
    assert first.inner_text().split() == ["kernel_9", "opencl", "pass", "pass", "fail", "pass", "pass", "184"]
    assert page.locator(".matrix tbody tr").count() == page.locator(".plot").count() == 10

    first.get_by_text("fail").click()
    picture = page.locator(":target .map")
    assert "4 of 32 wrong in y[4, 8]" in picture.inner_text()
    whole, wrong = picture.locator("svg").bounding_box(), picture.locator("path").bounding_box()
    corner = [whole[at] + whole[size] / 2 for at, size in (("x", "width"), ("y", "height"))]
    expected = [*corner, whole["width"] / 2, whole["height"] / 2]
    assert [wrong[key] for key in ("x", "y", "width", "height")] == pytest.approx(expected, abs=1)

    plot = page.locator(".plot").first
    tops = [plot.locator("path").nth(place).get_attribute("d") for place in range(3)]
    assert tops[0] == "M3 100v-36", "half of the allowance is half of the way up to its line"
    assert float(tops[1].partition("v-")[2]) > 72 == 100 - int(tops[2].split()[1].partition("H")[0])
    chip = page.locator(".chip", has_text="sm_120")
    assert "25%" in chip.inner_text()
    chip.locator("summary").click()
    assert chip.locator("tbody tr").last.is_visible()


def test_it_reads_on_a_phone_in_light_and_dark_and_names_stay_text(open_page):
    page = open_page(hostile(), viewport={"width": 360, "height": 740})
    assert page.evaluate("[window.broken, document.images.length, document.scripts.length]") == [None, 0, 1]
    assert HOSTILE.partition("\n")[0] in page.locator(".failure").inner_text()
    assert "{{ 7 * 7 }}" in page.locator(".failure").inner_text()
    assert "default-src 'none'" in page.locator("meta[http-equiv]").get_attribute("content")
    page.evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
    assert fits_its_window(page)
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert page.evaluate(CONTRAST) >= 4.5
    assert len(backgrounds) == 2
    signs = "[...document.querySelectorAll('.legend .mark')].map((each) => getComputedStyle(each, '::before').content)"
    assert len(set(page.evaluate(signs))) == 3


@pytest.mark.nightly
def test_a_green_run_of_1000_kernels_is_short_and_can_be_searched(open_page):
    run = sample()
    run["checks"] = [check(run, 3), check(run, 5)]
    page = open_page(multiplied(run, 1000))
    assert page.locator("h1").inner_text() == "PASS"
    assert page.evaluate("document.documentElement.scrollHeight") < 4000
    assert fits_its_window(page)
    page.locator("input").fill("KERNEL_987")
    shown = "[...document.querySelectorAll('[data-name]')].filter((each) => each.checkVisibility()).map((each) => each.dataset.name)"
    assert page.evaluate(shown) == ["kernel_987"] * 2
    plot = page.locator(".plot[data-name=kernel_987]")
    plot.locator("svg").hover(position={"x": 5, "y": 40})
    assert plot.locator("output").inner_text() == "0.00 at rows=1 n=24"
