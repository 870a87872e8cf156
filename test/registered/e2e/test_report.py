"""The report in a real browser."""

import io
import os
import shutil

import numpy as np
import pytest
from PIL import Image
from selenium import webdriver

from support.command import result_of

pytestmark = pytest.mark.slow

NAME = "<img src=x onerror=alert(1)> & {{ 7 * 7 }}.csv"
LABELS = ("</td><script>document.title='ran'</script>", "<b>bold</b>", "plain")
QUIET = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)


@pytest.fixture
def browser(tmp_path, monkeypatch):
    binary, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (binary and driver) and not os.environ.get("CI"):
        pytest.skip("needs chromium and chromedriver")
    monkeypatch.setenv("SE_OFFLINE", "true")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for name in (
        *QUIET.split(),
        "window-size=1200,1700",
        f"user-data-dir={tmp_path / 'profile'}",
        *["no-sandbox"] * (os.geteuid() == 0),
    ):
        options.add_argument(f"--{name}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        opened.set_network_conditions(offline=True, latency=0, throughput=0)
        yield opened


def test_the_page_draws_offline_and_names_stay_text(browser, tmp_path):
    # The first of two ranks has the hot experts, in steps that are large enough for balancing to pay.
    rows = [
        f"{step},{label},{900 + 50 * layer + step}00,70000,6000,5000,4000,3000,2000,1000"
        for step in range(4)
        for layer, label in enumerate(LABELS)
    ]
    (tmp_path / NAME).write_text("\n".join(["step,layer,a,b,c,d,e,f,g,h", *rows]))
    result = result_of(
        "report", tmp_path / NAME, "--ranks", 2, "--redundant", 2, "--phase", "prefill", "-o", tmp_path / "report.html"
    )
    browser.get((tmp_path / "report.html").as_uri())

    def texts(selector):
        return [element.text for element in browser.find_elements("css selector", selector)]

    # On a busy host, the browser's own start page warns of slow fonts.
    assert [entry for entry in browser.get_log("browser") if not entry["message"].startswith("chrome://")] == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.title.endswith(NAME)
    assert NAME in texts("#source")[0]
    assert texts("#layers td:first-child") == list(LABELS[::-1])
    assert texts("script, b") == []
    assert texts("#experts td")[:4] == ["plain", "0", "4.19", "2"]
    assert texts("dd") == [f"{result[f'balancedness_{when}']:.3f}" for when in ("before", "after")]

    (crossings,) = texts("#crossings")
    assert all(part in crossings for part in (f"{result['crossings_after']:.2f} after", "a guess"))

    advice = result["comparison"]["layouts"][0]["advice"]
    assert texts("pre") == [advice["flags"]]
    assert texts(".verdict")[0].startswith("2 ranks, prefill: ")
    browser.find_element("css selector", "summary").click()
    assert sum(name.startswith("EPLB flat") for name in texts(".comparison td:first-child")) == 2

    pictures = browser.find_elements("css selector", "img")
    assert [picture.get_property("naturalWidth") > 0 for picture in pictures] == [True] * 5
    # A screenshot has only what is in the window.
    browser.execute_script("arguments[0].scrollIntoView()", pictures[2])
    by_rank = np.asarray(Image.open(io.BytesIO(pictures[2].screenshot_as_png)).convert("RGB"), np.int64)
    places = (np.array([0.15, 0.35, 0.6, 0.8]) * by_rank.shape[1]).astype(int)
    hot, cold, *after = by_rank[len(by_rank) // 2, places] @ [1, 0, -1]
    assert hot > 40 > -40 > cold
    assert max(map(abs, after)) < 20
