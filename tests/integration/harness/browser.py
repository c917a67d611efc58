"""Headless Chromium, on the console."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.integration.harness.programs import chromium

LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 740}
_PATIENCE_MS = 90_000


@contextmanager
def open_browser():
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium(), args=[only_loopback, "--no-proxy-server"])


class Console:
    """One person's tab. It notes every script error, blocked resource and call to another address."""

    def __init__(self, browser, url, **options):
        self.home, self.faults = url.partition("console/")[0], []
        self.page = page = browser.new_page(
            **{"ignore_https_errors": True, "viewport": LAPTOP, "locale": "en"} | options
        )
        page.set_default_timeout(_PATIENCE_MS)
        page.on("pageerror", lambda error: self.faults.append(error.stack))
        page.on(
            "console", lambda it: it.type == "error" and "Failed to load" not in it.text and self.faults.append(it.text)
        )
        page.on("request", lambda it: it.url.startswith(self.home) or self.faults.append(it.url))
        self.main, self.dialog = page.locator("main"), page.locator("dialog")
        page.goto(url)
        expect(page.locator("h1")).to_be_visible()

    def open(self, address):
        self.page.goto("about:blank")
        self.page.goto(f"{self.home}console/#{address}")
        expect(self.main).to_have_attribute("aria-busy", "false")

    def sees(self, *texts):
        for text in texts:
            expect(self.main).to_contain_text(text)

    def row(self, text):
        return self.main.get_by_role("row").filter(has_text=text)

    def follow(self, name, within=None):
        (within or self.page).get_by_role("link", name=name, exact=True).first.click()

    def act(self, name, within=None, reason=None):
        """Presses the button, and confirms."""
        (within or self.main).get_by_role("button", name=name, exact=True).click()
        if reason:
            self.dialog.get_by_role("textbox").fill(reason)
        self.dialog.get_by_role("button", name=name).click()

    def told(self, text):
        expect(self.page.get_by_role("status")).to_contain_text(text)

    def tab_to(self, name):
        for _ in range(200):
            self.page.keyboard.press("Tab")
            if self.page.evaluate("document.activeElement.textContent") == name:
                return self.page.keyboard.press("Enter")
        raise AssertionError(f"The keyboard does not reach {name}.")
